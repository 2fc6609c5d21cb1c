//! Tests of GSO batches and of the arbiter, with no sockets and on a virtual clock.

use std::time::{Duration, Instant};

use etherparse::{IpHeaders, Ipv4Header, PacketBuilder, ip_number};
use ibcm_mad::Qpn;

use super::arbiter::Arbiter;
use super::batch::{Flow, GsoBatch, split};
use crate::icrc;
use crate::packet::{Header, Opcode, Operation, Syndrome};
use crate::transport::Route;

fn flow(traffic_class: u8) -> Flow {
    let [from, to] = ["192.0.2.1:50000", "192.0.2.2:4791"].map(|text| text.parse().unwrap());
    Flow { from, to, route: Route { address: to.ip(), traffic_class, hop_limit: 64 } }
}

fn header(operation: Operation) -> Header {
    Header::new(Opcode::only(operation), Qpn(77), 5)
}

fn push_packet(batch: &mut GsoBatch, flow: Flow, header: Header, data: usize) -> bool {
    let length = header.emit(data, batch.end()).0.len();
    batch.push(flow, length)
}

/// Whether each packet's ICRC is right under the IP header that the kernel will give it.
fn has_right_icrcs(batch: &mut GsoBatch) -> bool {
    let segment = batch.segment;
    batch.bytes().chunks(segment).zip(0..).all(|(packet, identification)| {
        let ip = Ipv4Header::new(0, 64, ip_number::UDP, [192, 0, 2, 1], [192, 0, 2, 2]).unwrap();
        let ip = IpHeaders::Ipv4(Ipv4Header { identification, ..ip }, Default::default());
        let mut whole = Vec::new();
        PacketBuilder::ip(ip).udp(50000, 4791).write(&mut whole, packet).unwrap();
        icrc::of_ip_packet(&whole) == packet.last_chunk().copied().map(u32::from_le_bytes)
    })
}

#[test]
fn a_batch_takes_what_one_call_can_and_gives_each_packet_the_icrc_for_its_index() {
    for (data, most) in [(4096, 15), (1024, 62), (256, 64)] {
        let mut batch = GsoBatch::new();
        while push_packet(&mut batch, flow(0), header(Operation::Send), data) {}
        assert_eq!(batch.packets, most);
        assert!(has_right_icrcs(&mut batch));
    }
}

#[test]
fn a_batch_has_one_route_and_one_length_but_for_a_shorter_last_packet() {
    let (mut batch, send) = (GsoBatch::new(), header(Operation::Send));
    let offers = [(0, 256), (0x68, 256), (0, 260), (0, 256), (0, 8), (0, 8)];
    let taken = offers.map(|(class, data)| push_packet(&mut batch, flow(class), send, data));
    assert_eq!(taken, [true, false, false, true, true, false]);
}

#[test]
fn an_ack_is_sent_behind_a_request_and_is_still_delivered_first() {
    let (mut batch, sent) =
        (GsoBatch::new(), [Operation::Acknowledge, Operation::Send].map(header));
    assert!(
        push_packet(&mut batch, flow(0), sent[0], 0)
            && push_packet(&mut batch, flow(0), sent[1], 64)
    );
    assert!(has_right_icrcs(&mut batch));
    let segment = batch.segment;
    let arrived = split(batch.bytes(), segment);
    let arrived = arrived.map(|(index, packet)| (index, Header::parse(packet).unwrap().0));
    assert_eq!(arrived.collect::<Vec<_>>(), [(1, sent[0]), (0, sent[1])]);
}

#[test]
fn a_nak_and_a_read_response_are_not_swapped() {
    let ack = header(Operation::Acknowledge);
    let nak = Header { syndrome: Syndrome::ACCESS_ERROR, ..ack };
    for (short, long) in [(nak, header(Operation::Send)), (ack, header(Operation::ReadResponse))] {
        let mut batch = GsoBatch::new();
        assert!(
            push_packet(&mut batch, flow(0), short, 0)
                && !push_packet(&mut batch, flow(0), long, 64)
        );
        batch.clear();
        assert!(
            push_packet(&mut batch, flow(0), long, 64)
                && push_packet(&mut batch, flow(0), short, 0)
        );
        let segment = batch.segment;
        assert!(split(batch.bytes(), segment).map(|(index, _)| index).eq([0, 1]));
    }
}

const MICROSECOND: Duration = Duration::from_micros(1);

/// Polls at a steady pace until callers drive, for a second at most. Says how long it took.
fn poll_steadily(arbiter: &mut Arbiter, now: &mut Instant, every: u32) -> Option<Duration> {
    let start = *now;
    while arbiter.standby().is_none() {
        *now += every * MICROSECOND;
        arbiter.on_poll(*now);
        if *now > start + Duration::from_secs(1) {
            return None;
        }
    }
    Some(*now - start)
}

/// What the thread does once callers have gone. Says how long they kept it from the socket.
fn stand_by(arbiter: &mut Arbiter, now: &mut Instant) -> Duration {
    let start = *now;
    while let Some(end) = arbiter.standby() {
        *now = end;
        arbiter.decide(end);
    }
    *now - start
}

#[test]
fn only_frequent_callers_drive_the_engine() {
    for (every, is_enough) in [(1, true), (100, true), (300, false), (5000, false)] {
        let mut now = Instant::now();
        assert_eq!(poll_steadily(&mut Arbiter::new(now), &mut now, every).is_some(), is_enough);
    }
}

#[test]
fn the_thread_takes_over_before_a_peer_times_out_and_then_stops_waking() {
    for more_polls in 0..300 {
        let mut now = Instant::now();
        let mut arbiter = Arbiter::new(now);
        poll_steadily(&mut arbiter, &mut now, 10);
        for _ in 0..more_polls {
            now += 10 * MICROSECOND;
            arbiter.on_poll(now);
        }
        assert!(stand_by(&mut arbiter, &mut now) <= 1500 * MICROSECOND);
    }
}

#[test]
fn callers_that_keep_leaving_wait_ever_longer() {
    let mut now = Instant::now();
    let mut arbiter = Arbiter::new(now);
    let waits = [(); 9].map(|()| {
        let wait = poll_steadily(&mut arbiter, &mut now, 10).unwrap();
        stand_by(&mut arbiter, &mut now);
        wait.as_millis()
    });
    assert_eq!(waits, [1, 2, 4, 8, 16, 32, 64, 64, 64]);
}

#[test]
fn an_ack_waits_only_for_a_caller_that_replied_promptly_last_time() {
    let mut now = Instant::now();
    let mut arbiter = Arbiter::new(now);
    poll_steadily(&mut arbiter, &mut now, 10);
    let waited = [Some(5), Some(5), Some(80), Some(5), None, Some(5), None].map(|reply_after| {
        arbiter.on_delivery(now);
        let waits = arbiter.expects_reply(now);
        assert!(!arbiter.expects_reply(now + 50 * MICROSECOND));
        if let Some(delay) = reply_after {
            arbiter.on_post(now + delay * MICROSECOND);
        }
        now += 100 * MICROSECOND;
        waits
    });
    assert_eq!(waited, [false, true, true, false, true, false, true]);
    arbiter.hand_to_thread(now);
    assert!(!arbiter.expects_reply(now - 100 * MICROSECOND));
}
