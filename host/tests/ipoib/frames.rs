//! Unusual and malformed frames.

use etherparse::checksum::Sum16BitWords;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;

// Offsets in a frame of neighbour discovery.
const SOURCE: usize = 12;
const DESTINATION: usize = 28;
const ICMP: usize = 44;
const FLAGS: usize = 48;
const TARGET: usize = 52;
const OPTION: usize = 68;

fn patched(frame: &[u8], at: usize, bytes: &[u8]) -> Vec<u8> {
    let mut frame = frame.to_vec();
    frame[at..at + bytes.len()].copy_from_slice(bytes);
    frame
}

/// Corrects the frame's length and checksum, so that only the intended fault is left.
fn sealed(frame: &[u8]) -> Vec<u8> {
    let length = ((frame.len() - ICMP) as u16).to_be_bytes();
    let frame = patched(&patched(frame, 8, &length), ICMP + 2, &[0, 0]);
    let sum = Sum16BitWords::new().add_2bytes(length).add_2bytes([0, 58]);
    patched(&frame, ICMP + 2, &sum.add_slice(&frame[SOURCE..]).ones_complement().to_ne_bytes())
}

fn good_frames() -> Vec<Vec<u8>> {
    let announcements = FAMILIES.map(|ip| Host::new(1, ip(1)).announcement.1);
    [exchange(v4), exchange(v6), announcements].concat()
}

fn owner() -> Host {
    let mut host = Host::new(2, v6(2));
    host.table.add_address(host.now, v4(2));
    host.sent();
    host
}

#[test]
fn an_arp_probe_is_answered_and_teaches_nothing() {
    let mut host = owner();
    host.receive(&patched(&exchange(v4)[0], 32, &[0; 4]));
    let reply = patched(&exchange(v4)[1], 56, &[0; 4]);
    assert_eq!(host.sent(), [(To::Sender(WAY_BACK, link(1).qpn), reply)]);
    assert!(host.resolve([0; 4].into(), 0).is_pending());
}

#[test]
fn a_probe_for_duplicates_is_answered_to_all_nodes() {
    let mut host = owner();
    host.receive(&sealed(&patched(&exchange(v6)[0][..OPTION], SOURCE, &[0; 16])));
    assert_eq!(host.sent(), [host.announcement.clone()]);
    assert_eq!(host.announcement.1[FLAGS], 0x20, "overriding, not solicited");
}

#[test]
fn a_solicitation_without_a_link_address_is_answered_at_its_senders_queue_pair() {
    let ([request, reply], mut host) = (exchange(v6), owner());
    host.receive(&sealed(&patched(&request[..OPTION], DESTINATION, &request[TARGET..OPTION])));
    assert_eq!(host.sent(), [(To::Sender(WAY_BACK, SENDING_QPN), reply)]);
    assert!(host.resolve(v6(1), 0).is_pending());
}

#[test]
fn an_advertisement_that_does_not_override_fills_only_a_gap() {
    let without_override =
        |port| sealed(&patched(&Host::new(port, v6(1)).announcement.1, FLAGS, &[0]));
    let mut host = owner();
    assert!(host.resolve(v6(1), 0).is_pending());
    [3, 4].into_iter().for_each(|port| host.receive(&without_override(port)));
    assert_eq!(host.resolve(v6(1), 0), Poll::Ready(link(3)));
}

#[test]
fn unknown_options_and_padding_are_skipped() {
    let ([request, _], mut host) = (exchange(v6), owner());
    let nonce = [14, 1, 1, 2, 3, 4, 5, 6];
    host.receive(&sealed(&[&request[..OPTION], &nonce, &request[OPTION..]].concat()));
    host.receive(&[&request[..], &[0; 4]].concat());
    host.receive(&[&exchange(v4)[0][..], &[0; 4]].concat());
    let back: Vec<_> = host.sent().into_iter().map(|(to, _)| to).collect();
    assert_eq!(back, [To::Sender(WAY_BACK, link(1).qpn); 3]);
}

#[test]
fn other_traffic_and_our_own_frames_are_neither_answered_nor_counted() {
    let ([request, _], mut host) = (exchange(v6), owner());
    host.receive(&[0x08, 0, 0, 0, 0x45]);
    host.receive(&patched(&request, 10, &[17, 1]));
    host.receive(&sealed(&patched(&request, ICMP, &[128])));
    for ip in FAMILIES {
        host.receive(&Host::new(2, ip(2)).announcement.1);
        host.receive(&Host::new(2, ip(7)).request_for(ip(2)));
    }
    assert_eq!((host.sent(), host.table.dropped()), (vec![], 0));
}

#[test]
fn each_broken_rule_is_a_counted_drop() {
    let ([arp, _], [request, reply]) = (exchange(v4), exchange(v6));
    let with = |at, bytes: &[u8]| sealed(&patched(&request, at, bytes));
    let probe = patched(&request[..OPTION], SOURCE, &[0; 16]);
    for (fault, frame) in [
        ("Ethernet's ARP", patched(&arp, 5, &[1])),
        ("ARP's address length", patched(&arp, 8, &[6])),
        ("a management queue pair", patched(&arp, 13, &[0, 0, 1])),
        ("a group's queue pair", patched(&arp, 13, &[0xff; 3])),
        ("a group's GID", patched(&arp, 16, &[0xff])),
        ("a multicast ARP sender", patched(&arp, 32, &[224])),
        ("hop limit", with(11, &[254])),
        ("checksum", patched(&request, ICMP + 2, &[request[ICMP + 2] ^ 1])),
        ("code", with(ICMP + 1, &[1])),
        ("a multicast source", with(SOURCE, &[0xff])),
        ("a multicast target", with(TARGET, &[0xff])),
        ("no target", sealed(&request[..TARGET + 8])),
        ("an empty option", with(OPTION, &[14, 0])),
        ("an option past the end", with(OPTION + 1, &[4])),
        ("a stray byte", sealed(&[&request[..], &[1]].concat())),
        ("Ethernet's option", sealed(&patched(&request[..OPTION + 8], OPTION + 1, &[1]))),
        ("a probe with a link address", with(SOURCE, &[0; 16])),
        ("a unicast probe", sealed(&patched(&probe, DESTINATION, &request[TARGET..OPTION]))),
        ("a solicited multicast", sealed(&patched(&reply, DESTINATION, &[0xff]))),
    ] {
        let mut host = owner();
        host.receive(&frame);
        assert_eq!((host.sent(), host.table.dropped()), (vec![], 1), "{fault}");
    }
}

#[test]
fn each_truncation_of_a_good_frame_is_counted() {
    for frame in good_frames() {
        let mut host = owner();
        (0..frame.len()).for_each(|length| host.receive(&frame[..length]));
        assert_eq!(host.sent(), []);
        host.receive(&frame);
        assert_eq!(host.table.dropped(), frame.len() as u64);
    }
}

fn damaged_frame() -> impl Strategy<Value = Vec<u8>> {
    let edits = vec(any::<(Index, u8)>(), 0..4);
    (select(good_frames()), edits, vec(any::<u8>(), 0..9)).prop_map(|(mut frame, edits, tail)| {
        edits.into_iter().for_each(|(at, byte)| *at.get_mut(&mut frame) = byte);
        frame.extend(tail);
        if frame[0] == 0x86 { sealed(&frame) } else { frame }
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4096, failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_frame_panics_or_draws_a_malformed_answer(
        frame in prop_oneof![1 => vec(any::<u8>(), 0..128), 4 => damaged_frame()],
    ) {
        let (mut host, mut observer) = (owner(), Host::new(9, v4(9)));
        host.receive(&frame);
        let sent = host.sent();
        prop_assert!(sent.len() as u64 + host.table.dropped() <= 1);
        sent.iter().for_each(|(_, answer)| observer.receive(answer));
        prop_assert_eq!(observer.table.dropped(), 0);
    }
}
