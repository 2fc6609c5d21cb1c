//! The recordings of Linux and OpenSM.

use std::path::Path;
use std::time::Duration;

use ibcm_mad::port::BesideKernelPort;
use ibcm_test_kit::replay::*;
use ibcm_trace::replay::Verdict;
use ibcm_trace::{Captured, Endpoint};

/// Each recording, with its number of conversations.
const PCAPS: [(&str, usize); 11] = [
    ("rping-ipv4", 1),
    ("ucmatose", 3),
    ("no-listener", 1),
    ("listener-dies", 1),
    ("slow-accept", 1),
    ("lost-req", 1),
    ("lost-rep", 1),
    ("lost-rtu", 1),
    ("nvme-discovery", 1),
    ("udaddy", 1),
    ("udaddy-no-listener", 1),
];

fn file(name: &str) -> Vec<Captured> {
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/traces").join(name))
}

pub fn pcap(name: &str) -> Vec<Captured> {
    file(&format!("{name}.pcap"))
}

/// The same MAD in a packet of its own.
fn resent(mad: &Captured, frame: u64, after: Duration) -> Captured {
    Captured { frame, time: mad.time + after, observation: Default::default(), ..mad.clone() }
}

fn assert_clean_after(change: impl Fn(Captured) -> Vec<Captured>) {
    for (name, conversations) in PCAPS {
        let mads: Vec<_> = pcap(name).into_iter().flat_map(&change).collect();
        assert_eq!(verdicts(&mads), vec![Verdict::Clean; conversations], "{name}");
    }
}

#[test]
fn linux_replays_clean_in_both_roles() {
    assert_clean_after(|mad| vec![mad]);
}

#[test]
fn conversations_beside_the_kernel_replay_clean() {
    assert_clean_after(|mut mad| {
        mad.bytes[2] = BesideKernelPort::CLASS_VERSION;
        vec![mad]
    });
}

#[test]
fn sides_are_told_apart_without_addresses() {
    let (source, destination) = (Endpoint::Unknown, Endpoint::Unknown);
    assert_clean_after(|mad| vec![Captured { source, destination, ..mad }]);
}

#[test]
fn a_frame_captured_twice_is_one_mad() {
    assert_clean_after(|mad| vec![mad.clone(), mad]);
}

#[test]
fn a_req_that_is_resent_long_after_its_rtu_differs() {
    let mut mads = pcap("rping-ipv4");
    mads.truncate(3);
    mads.push(resent(&mads[0], 99, Duration::from_secs(5)));
    assert_eq!(difference(&mads).map(|(frame, _)| frame), Some(99));
}

#[test]
fn the_same_ids_after_a_drep_are_another_connection() {
    let mads = pcap("rping-ipv4");
    let after =
        |seconds| mads.iter().map(move |mad| resent(mad, mad.frame, Duration::from_secs(seconds)));
    assert_eq!(verdicts(&after(0).chain(after(1)).collect::<Vec<_>>()), vec![Verdict::Clean; 2]);
}

#[test]
fn a_drep_whose_dreq_crossed_ours_unseen_is_partial() {
    let mut mads = pcap("rping-ipv4");
    let (request, reply) = (mads[3].clone(), &mut mads[4]);
    (reply.source, reply.destination) = (request.source, request.destination);
    reply.bytes[24..32].copy_from_slice(&request.bytes[24..32]);
    reply.bytes[15] ^= 0x40;
    assert!(matches!(verdicts(&mads)[..], [Verdict::Partial(_)]));
}

#[test]
fn a_wrong_qpn_or_comm_id_fails_at_its_frame() {
    let fields: usize = PCAPS.iter().map(|(name, _)| assert_corruptions_fail(&pcap(name))).sum();
    assert_eq!(fields, 9 * 8 + 1 + 3, "nine connections, and the resends of two");
}

#[test]
fn other_fields_that_are_no_choice_fail_at_their_frame() {
    for (name, at, offset, field) in [
        ("rping-ipv4", 0, 24 + 31, "qkey"),
        ("rping-ipv4", 1, 15, "transaction_id"),
        ("rping-ipv4", 4, 15, "transaction_id"),
        ("lost-req", 1, 24 + 46, "starting_psn"),
        ("slow-accept", 2, 31, "receiver_comm_id"),
        ("no-listener", 1, 31, "receiver_comm_id"),
        ("udaddy", 1, 27, "request_id"),
        ("udaddy", 1, 24 + 19, "service_id"),
    ] {
        let mut mads = pcap(name);
        mads[at].bytes[offset] ^= 1;
        assert_eq!(difference(&mads), Some((mads[at].frame, field.into())), "{name}");
    }
}

#[test]
fn a_trace_cut_anywhere_never_differs() {
    for (name, _) in PCAPS {
        let mads = pcap(name);
        for end in 0..=mads.len() {
            for start in 0..end {
                assert_eq!(difference(&mads[start..end]), None, "{name} {start}..{end}");
            }
        }
    }
}

#[test]
fn a_cut_conversation_is_partial() {
    let mads = pcap("rping-ipv4");
    let partial = |what: &str| [Verdict::Partial(what.into())];
    assert_eq!(verdicts(&mads[..1]), partial("the trace has no answer to its REQ"));
    assert_eq!(verdicts(&mads[..2]), partial("the trace has no answer to its REP"));
    assert_eq!(verdicts(&mads[..4]), partial("the trace has no answer to its DREQ"));
    assert_eq!(verdicts(&mads[3..]), partial("the trace begins at its DREQ"));
    let gap = [mads[0].clone(), mads[2].clone()];
    assert_eq!(
        verdicts(&gap),
        partial(&format!("the trace lacks the REP before frame {}", gap[1].frame))
    );
}

#[test]
fn the_drep_of_an_unknown_connection_is_compared() {
    let mut mads = pcap("rping-ipv4").split_off(3);
    mads[1].bytes[27] ^= 1;
    assert_eq!(difference(&mads), Some((mads[1].frame, "sender_comm_id".into())));
}

#[test]
fn more_resends_than_the_req_allows_differ() {
    let first = &pcap("lost-req")[0];
    let mads: Vec<_> =
        (1..=17).map(|frame| resent(first, frame, Duration::from_secs(5 * frame))).collect();
    assert_eq!(difference(&mads), Some((17, "message".into())));
}

#[test]
fn what_we_cannot_send_is_not_called_clean() {
    for (at, offset) in [(2, 100), (0, 2)] {
        let mut mads = pcap("rping-ipv4");
        mads[at].bytes[offset] ^= 1;
        assert!(matches!(verdicts(&mads)[0], Verdict::NotReplayed(_)), "{offset}");
        assert_eq!(difference(&mads), None);
    }
}

#[test]
fn opensm_replays_clean_but_for_requests_that_we_never_make() {
    let mut verdicts = verdicts(&file("opensm-sa.txt"));
    assert_eq!(verdicts.len(), 29);
    verdicts.retain(|verdict| *verdict != Verdict::Clean);
    let count = |words| {
        let says = |verdict: &&Verdict| matches!(verdict, Verdict::NotReplayed(why) if why.contains(words));
        verdicts.iter().filter(says).count()
    };
    assert_eq!(
        (count("traps 64 and 65"), count("0x0031"), verdicts.len()),
        (4, 4, 8),
        "{verdicts:#?}"
    );
}

#[test]
fn a_response_of_another_kind_than_its_request_fails() {
    let mut mads = file("opensm-sa.txt");
    mads[3].bytes[17] = 0x38;
    assert_eq!(difference(&mads), Some((mads[3].frame, "attribute".into())));
}

#[test]
fn subscriptions_to_our_traps_replay_clean() {
    let mut mads = file("opensm-sa.txt");
    mads.retain(|mad| mad.bytes[17] == 3);
    mads.iter_mut().for_each(|mad| mad.bytes[56 + 27] -= 2);
    assert_eq!(verdicts(&mads), vec![Verdict::Clean; 4]);
}

#[test]
fn no_changed_byte_loses_a_conversation_or_panics() {
    for mads in [pcap("slow-accept"), pcap("udaddy"), file("opensm-sa.txt")[..6].to_vec()] {
        for (at, offset) in (0..mads.len()).flat_map(|at| (2..165).map(move |offset| (at, offset)))
        {
            let mut wrong = mads.clone();
            wrong[at].bytes[offset] ^= 0xff;
            assert!(!verdicts(&wrong).is_empty());
        }
    }
}
