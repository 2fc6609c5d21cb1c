//! Trains, and who drives the engine, with no sockets and on a virtual clock.

use std::time::{Duration, Instant};

use etherparse::{IpHeaders, Ipv4Header, PacketBuilder, ip_number};
use ibcm_mad::Qpn;

use super::attendance::Attendance;
use super::train::{Track, Train, uncouple};
use crate::icrc;
use crate::packet::{Header, Opcode, Operation, Syndrome};
use crate::transport::Route;

fn track(traffic_class: u8) -> Track {
    let [from, to] = ["192.0.2.1:50000", "192.0.2.2:4791"].map(|text| text.parse().unwrap());
    Track { from, to, route: Route { address: to.ip(), traffic_class, hop_limit: 64 } }
}

fn header(operation: Operation) -> Header {
    Header::new(Opcode::only(operation), Qpn(77), 5)
}

fn couple(train: &mut Train, track: Track, header: Header, data: usize) -> bool {
    let length = header.emit(data, train.end()).0.len();
    train.couple(track, length)
}

/// Whether each packet's ICRC is right under the IP header that the kernel will give it.
fn is_sealed_for_its_places(train: &mut Train) -> bool {
    let segment = train.segment;
    train.bytes().chunks(segment).zip(0..).all(|(packet, identification)| {
        let ip = Ipv4Header::new(0, 64, ip_number::UDP, [192, 0, 2, 1], [192, 0, 2, 2]).unwrap();
        let ip = IpHeaders::Ipv4(Ipv4Header { identification, ..ip }, Default::default());
        let mut whole = Vec::new();
        PacketBuilder::ip(ip).udp(50000, 4791).write(&mut whole, packet).unwrap();
        icrc::of_ip_packet(&whole) == packet.last_chunk().copied().map(u32::from_le_bytes)
    })
}

#[test]
fn a_train_takes_what_one_call_can_and_seals_each_packet_for_its_place() {
    for (data, most) in [(4096, 15), (1024, 62), (256, 64)] {
        let mut train = Train::new();
        while couple(&mut train, track(0), header(Operation::Send), data) {}
        assert_eq!(train.packets, most);
        assert!(is_sealed_for_its_places(&mut train));
    }
}

#[test]
fn a_train_has_one_route_and_one_length_but_for_a_shorter_last_packet() {
    let (mut train, send) = (Train::new(), header(Operation::Send));
    let offers = [(0, 256), (0x68, 256), (0, 260), (0, 256), (0, 8), (0, 8)];
    let taken = offers.map(|(class, data)| couple(&mut train, track(class), send, data));
    assert_eq!(taken, [true, false, false, true, true, false]);
}

#[test]
fn an_ack_rides_behind_a_request_and_is_still_delivered_first() {
    let (mut train, sent) = (Train::new(), [Operation::Acknowledge, Operation::Send].map(header));
    assert!(couple(&mut train, track(0), sent[0], 0) && couple(&mut train, track(0), sent[1], 64));
    assert!(is_sealed_for_its_places(&mut train));
    let segment = train.segment;
    let arrived = uncouple(train.bytes(), segment);
    let arrived = arrived.map(|(place, packet)| (place, Header::parse(packet).unwrap().0));
    assert_eq!(arrived.collect::<Vec<_>>(), [(1, sent[0]), (0, sent[1])]);
}

#[test]
fn a_nak_and_a_read_response_keep_their_places() {
    let ack = header(Operation::Acknowledge);
    let nak = Header { syndrome: Syndrome::ACCESS_ERROR, ..ack };
    for (short, long) in [(nak, header(Operation::Send)), (ack, header(Operation::ReadResponse))] {
        let mut train = Train::new();
        assert!(couple(&mut train, track(0), short, 0) && !couple(&mut train, track(0), long, 64));
        train.clear();
        assert!(couple(&mut train, track(0), long, 64) && couple(&mut train, track(0), short, 0));
        let segment = train.segment;
        assert!(uncouple(train.bytes(), segment).map(|(place, _)| place).eq([0, 1]));
    }
}

const MICROSECOND: Duration = Duration::from_micros(1);

/// Visits at a steady pace until callers are in charge, for a second at most. Says how long it took.
fn visit(attendance: &mut Attendance, now: &mut Instant, every: u32) -> Option<Duration> {
    let start = *now;
    while attendance.standby().is_none() {
        *now += every * MICROSECOND;
        attendance.visited(*now);
        if *now > start + Duration::from_secs(1) {
            return None;
        }
    }
    Some(*now - start)
}

/// What the thread does once callers have gone. Says how long they kept it from the socket.
fn stand_by(attendance: &mut Attendance, now: &mut Instant) -> Duration {
    let start = *now;
    while let Some(end) = attendance.standby() {
        *now = end;
        attendance.review(end);
    }
    *now - start
}

#[test]
fn only_frequent_callers_are_put_in_charge() {
    for (every, is_enough) in [(1, true), (100, true), (300, false), (5000, false)] {
        let mut now = Instant::now();
        assert_eq!(visit(&mut Attendance::new(now), &mut now, every).is_some(), is_enough);
    }
}

#[test]
fn the_thread_takes_over_before_a_peer_times_out_and_then_stops_waking() {
    for more_visits in 0..300 {
        let mut now = Instant::now();
        let mut attendance = Attendance::new(now);
        visit(&mut attendance, &mut now, 10);
        for _ in 0..more_visits {
            now += 10 * MICROSECOND;
            attendance.visited(now);
        }
        assert!(stand_by(&mut attendance, &mut now) <= 1500 * MICROSECOND);
    }
}

#[test]
fn callers_that_keep_leaving_wait_ever_longer() {
    let mut now = Instant::now();
    let mut attendance = Attendance::new(now);
    let waits = [(); 9].map(|()| {
        let wait = visit(&mut attendance, &mut now, 10).unwrap();
        stand_by(&mut attendance, &mut now);
        wait.as_millis()
    });
    assert_eq!(waits, [1, 2, 4, 8, 16, 32, 64, 64, 64]);
}

#[test]
fn an_ack_waits_only_for_a_caller_that_replied_promptly_last_time() {
    let mut now = Instant::now();
    let mut attendance = Attendance::new(now);
    visit(&mut attendance, &mut now, 10);
    let waited = [Some(5), Some(5), Some(80), Some(5), None, Some(5), None].map(|reply_after| {
        attendance.handed_over(now);
        let waits = attendance.expects_reply(now);
        assert!(!attendance.expects_reply(now + 50 * MICROSECOND));
        reply_after.inspect(|&delay| attendance.posted(now + delay * MICROSECOND));
        now += 100 * MICROSECOND;
        waits
    });
    assert_eq!(waited, [false, true, true, false, true, false, true]);
    attendance.dismiss(now);
    assert!(!attendance.expects_reply(now - 100 * MICROSECOND));
}
