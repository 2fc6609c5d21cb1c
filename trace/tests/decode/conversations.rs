//! Which MADs belong together, and what is said about them.

use std::time::Duration;

use ibcm_mad::CommId;
use ibcm_mad::cm::{Answered, CmMad, Message, Reject, RejectReason, SidrStatus, private_data};
use ibcm_trace::{Captured, Conversations, Endpoint};

use crate::files::*;

/// `REQ`, `REP`, `RTU`, `DREQ` and `DREP`.
fn connection() -> Vec<Captured> {
    mads("rping-ipv4.pcap")
}

fn change(captured: &mut Captured, edit: impl FnOnce(&mut Message)) {
    let mut mad = CmMad::parse(&captured.bytes).unwrap();
    edit(&mut mad.message);
    captured.bytes.copy_from_slice(&mad.encode());
}

#[track_caller]
fn assert_says(mads: Vec<Captured>, expected: &[&str]) {
    assert_eq!(group(&mads).len(), 1);
    let findings = findings(&mads);
    let matches = findings.iter().zip(expected).all(|(text, words)| text.contains(words));
    assert!(matches && findings.len() == expected.len(), "{findings:#?}");
}

#[test]
fn each_recorded_mishap_is_named() {
    assert_says(connection(), &[]);
    assert_says(mads("udaddy.pcap"), &[]);
    assert_says(mads("no-listener.pcap"), &["reason 8, invalid service ID; nothing listens"]);
    assert_says(mads("listener-dies.pcap"), &["slow refusal", "reason 28, consumer reject"]);
    assert_says(mads("udaddy-no-listener.pcap"), &["status 1, service ID not supported"]);
    assert_says(mads("lost-req.pcap"), &["resent: 192.0.2.12 resent REQ once in 4."]);
    assert_says(mads("slow-accept.pcap"), &["resent REQ once", "slow accept: 192.0.2.11 took"]);
    assert_says(mads("lost-rep.pcap"), &["resent REP once in 4.20 s: it or its RTU was lost"]);
    assert_says(mads("lost-rtu.pcap"), &["resent REP once in 4.20 s: the RTU of frame 3 was lost"]);
}

#[test]
fn a_flaw_of_the_capture_is_not_blamed_on_the_network() {
    assert_says(connection().into_iter().flat_map(|mad| [mad.clone(), mad]).collect(), &[]);
    let mut without_reply = connection();
    without_reply.remove(1);
    assert_says(without_reply, &["partial: the REP to this REQ is missing"]);
}

#[test]
fn interleaved_connections_are_kept_apart_even_without_addresses() {
    let bare = |mad| Captured { source: Endpoint::Unknown, destination: Endpoint::Unknown, ..mad };
    for mads in [mads("ucmatose.pcap"), mads("ucmatose.pcap").into_iter().map(bare).collect()] {
        let sizes: Vec<_> = group(&mads)
            .iter()
            .map(|it| (it.mads().count(), it.diagnose().findings().len()))
            .collect();
        assert_eq!(sizes, [(5, 0); 3]);
    }
}

#[test]
fn a_mad_with_one_wrong_number_stays_in_its_conversation_and_is_blamed() {
    let (sender, receiver, qpn) = (27, 31, 34);
    let faults = [(1, receiver), (2, sender), (2, receiver), (3, sender), (3, qpn), (4, receiver)];
    for (index, offset) in faults {
        let mut mads = connection();
        mads[index].bytes[offset] ^= 0x40;
        let frame = mads[index].frame;
        let [only] = &group(&mads)[..] else { panic!("{index} {offset}") };
        let blamed: Vec<_> =
            only.diagnose().findings().iter().map(|it| (it.kind, it.frame.frame)).collect();
        assert_eq!(blamed, [("mismatch", frame)]);
    }
}

#[test]
fn the_transaction_id_alone_is_enough_but_not_between_other_hosts() {
    let mut mads = connection()[..3].to_vec();
    mads[2].bytes[24..32].fill(7);
    assert_eq!(group(&mads).len(), 1);
    let mut mads = connection()[..3].to_vec();
    mads[2].source = Endpoint::Ip([192, 0, 2, 99].into());
    assert_eq!(group(&mads).len(), 2);
}

#[test]
fn a_capture_that_starts_or_stops_early_says_what_it_lacks() {
    for (end, name) in [(1, "REQ"), (2, "REP"), (4, "DREQ")] {
        assert_says(connection()[..end].to_vec(), &[&format!("unanswered: {name} went")]);
    }
    assert_says(connection()[3..].to_vec(), &["partial: what came before this DREQ"]);
}

#[test]
fn silence_after_a_request_in_our_own_class_version_is_not_blamed_on_the_network() {
    let mut request = connection()[..1].to_vec();
    request[0].bytes[2] = 0x42;
    assert_says(request, &["which Linux's CM never answers"]);
}

#[test]
fn a_refusal_is_no_problem_once_a_listener_answers_in_our_own_class_version() {
    let (first, mut second) = (mads("no-listener.pcap"), connection()[..3].to_vec());
    second.iter_mut().for_each(|mad| mad.bytes[2] = 0x42);
    let is_refused =
        |second: &[Captured]| findings(&[&first, second].concat())[0].contains("nothing listens");
    assert!(is_refused(&second[..2]), "it is another request");
    second[0].bytes[28..].copy_from_slice(&first[0].bytes[28..]);
    assert!(is_refused(&second[..1]), "nobody answers it");
    let mut given_up = second[2].clone();
    change(&mut given_up, |message| {
        let [sender, _] = message.comm_ids().map(Option::unwrap);
        *message =
            Message::Reject(Reject::new(sender, CommId(0), Answered::Other, RejectReason::Timeout));
    });
    assert!(is_refused(&[second[0].clone(), given_up]), "the client gives up");

    let (both, mut text) = ([first, second].concat(), String::new());
    group(&both)[0].diagnose().draw(&mut text, false);
    assert!(findings(&both).is_empty() && text.contains("continued as #2"), "{text}");
}

#[test]
fn a_second_lookup_stays_in_its_conversation_and_only_its_own_refusal_is_a_problem() {
    let asked_twice = |status| {
        let (first, mut second) =
            (mads("udaddy-no-listener.pcap"), mads("udaddy-no-listener.pcap"));
        second.iter_mut().for_each(|mad| (mad.bytes[2], mad.time) = (0x42, first[1].time));
        change(&mut second[1], |message| {
            let Message::SidrReply(reply) = message else { panic!() };
            reply.status = status;
        });
        [first, second].concat()
    };
    assert_says(asked_twice(SidrStatus::Success), &[]);
    assert_says(asked_twice(SidrStatus::Rejected), &["rejected the lookup with status 2"]);
    assert_says(asked_twice(SidrStatus::UnsupportedVersion), &["nothing listens", "status 5"]);
}

#[test]
fn a_rejection_is_explained_and_its_bytes_are_escaped() {
    let rejected = |reason, data: &[u8]| {
        let mut mads = mads("no-listener.pcap");
        mads[0].bytes[38..40].copy_from_slice(&4420u16.to_be_bytes());
        change(&mut mads[1], |message| {
            let Message::Reject(reject) = message else { panic!() };
            (reject.reason, reject.private_data) = (reason, private_data(data).unwrap());
        });
        mads
    };
    assert_says(rejected(RejectReason::StaleConnection, b""), &["stale: 192.0.2.11 rejected"]);
    let consumer = |data| rejected(RejectReason::Consumer, data);
    assert_says(consumer(&[0, 0, 3, 0]), &["NVMe-oF status 3, invalid queue ID"]);
    assert_says(consumer(b"too\r\nbusy"), &[r#"private data "too\r\nbusy""#]);
    assert_says(consumer(b"\x1b[2J"), &["private data 0x1b5b324a"]);
}

#[test]
fn each_sa_request_is_paired_with_its_answer() {
    let conversations = group(&mads("opensm-sa.txt"));
    assert!(conversations.iter().all(|it| it.mads().count() == 2));
    let findings: Vec<_> = conversations.iter().flat_map(|it| it.diagnose().findings()).collect();
    let frames: Vec<_> = findings.iter().map(|it| (it.kind, it.frame.frame)).collect();
    assert_eq!(frames, [8, 10, 14, 22, 40, 48, 58].map(|frame| ("sa_error", frame)));
    assert!(findings[0].text.starts_with("SA error 0x0300 for PathRecord: no records"));
}

#[test]
fn a_conversation_that_is_over_is_handed_out_once_no_resend_can_follow() {
    let mut conversations = Conversations::default();
    let later = |seconds| Captured {
        time: Duration::from_secs(seconds).into(),
        observation: Default::default(),
        ..connection()[3].clone()
    };
    for mad in connection().into_iter().chain([later(5)]) {
        assert_eq!(conversations.push(&mad).unwrap().number(), 1);
    }
    assert!(conversations.pop_finished().is_none());
    assert_eq!(conversations.push(&later(60)).unwrap().number(), 2);
    assert_eq!(conversations.pop_finished().unwrap().mads().count(), 6);
}

#[test]
fn a_flood_is_handed_out_as_it_comes_and_nothing_is_lost() {
    let (mut conversations, mut request, mut early) = (Conversations::default(), connection(), 0);
    let request = &mut request[0];
    request.observation = Default::default();
    for id in 0..40_000u32 {
        request.bytes[12..16].copy_from_slice(&id.to_be_bytes());
        request.bytes[24..28].copy_from_slice(&id.to_be_bytes());
        conversations.push(request);
        early += std::iter::from_fn(|| conversations.pop_finished()).count();
    }
    assert!(early > 0);
    assert_eq!(early + conversations.into_rest().count(), 40_000);
    let sizes: Vec<_> =
        group(&vec![request.clone(); 1100]).iter().map(|it| it.mads().count()).collect();
    assert_eq!(sizes, [1024, 76]);
}

#[test]
fn every_kind_of_answer_can_be_slow() {
    let delayed = |mut mads: Vec<Captured>, from: usize| {
        mads[from..].iter_mut().for_each(|mad| mad.time = mad.time + Duration::from_secs(3));
        mads
    };
    assert_says(delayed(connection(), 1), &["slow accept: 192.0.2.11 took 3.0"]);
    assert_says(delayed(connection(), 2), &["slow confirmation: 192.0.2.12 took 3.0"]);
    assert_says(delayed(connection(), 3), &[]);
    assert_says(delayed(connection(), 4), &["s to answer the DREQ"]);
    assert_says(delayed(mads("udaddy.pcap"), 1), &["slow accept"]);
    assert_says(
        delayed(mads("opensm-sa.txt")[..2].to_vec(), 1),
        &["slow answer: the responder took 3.0"],
    );
    // A LAP begins as a DREQ does, but for its QPN, and an APR as a DREP.
    let mut alternate = connection();
    for (mad, attribute) in alternate[3..].iter_mut().zip([0x19, 0x1a]) {
        mad.bytes[17] = attribute;
    }
    alternate[3].bytes.copy_within(32..35, 36);
    assert_says(delayed(alternate, 4), &["s to answer the LAP"]);
}

#[test]
fn a_table_of_several_segments_is_put_together() {
    let sa = mads("opensm-sa.txt");
    let at = sa.iter().position(|mad| mad.bytes[3] == 0x92 && mad.bytes[17] == 0x35).unwrap();
    let (request, answer) = (sa[at - 1].clone(), sa[at].clone());
    let with_lid = |lid: u8| [&answer.bytes[56..97], &[lid], &answer.bytes[98..120]].concat();
    let records: Vec<u8> = (1..=7).flat_map(with_lid).collect();
    let mut table = vec![request];
    for (number, data) in (1..).zip(records.chunks(200)) {
        let mut segment = answer.clone();
        let (flags, length) = [(3, 508), (1, 0), (5, 68)][number as usize - 1];
        segment.bytes[24..28].copy_from_slice(&[1, 1, flags, 0]);
        segment.bytes[28..36]
            .copy_from_slice([number, length].map(u32::to_be_bytes).as_flattened());
        // Only the stated length tells the last record from what follows it.
        segment.bytes[56..].fill(0x55);
        segment.bytes[56..][..data.len()].copy_from_slice(data);
        let mut ack = table[0].clone();
        ack.bytes[24..32].copy_from_slice(&[1, 2, 1, 0, 0, 0, 0, number as u8]);
        table.extend([segment, ack]);
    }
    table.pop();
    let [only] = &group(&table)[..] else { panic!("not one conversation") };
    let last: serde_json::Value = serde_json::from_str(&only.last_as_json().to_string()).unwrap();
    let lids: Vec<_> = last["fields"]["records"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| &it["destination_lid"])
        .collect();
    assert_eq!(lids, [1, 2, 3, 4, 5, 6, 7]);
    assert!(last["summary"].as_str().unwrap().contains("(LID 7, "));
    assert_eq!(ibcm_test_kit::replay::verdicts(&table), [ibcm_trace::replay::Verdict::Clean]);
    assert_says(table.clone(), &[]);
    table.remove(3);
    assert_says(table, &["partial: segment 2 of this table is missing"]);
}
