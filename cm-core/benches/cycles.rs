//! `cycles [OPEN [CYCLES]]`: with OPEN connections established, takes others through connect,
//! disconnect and time-wait at both ends. It prints the rate, and the memory of an open connection.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use ibcm_cm_core::*;
use ibcm_mad::cm::Transport;
use ibcm_mad::port::MadAddress;
use ibcm_mad::*;

/// Of virtual time, between cycles. Over 500 connections are then in time-wait at each end.
const PACE: Duration = Duration::from_millis(1);
const WARM_UP: u32 = 20_000;

fn link(from: u8, to: u8) -> Link {
    let [source, destination] = [from, to].map(|host| Gid::from(IpAddr::from([192, 0, 2, host])));
    let global = Some(GlobalRoute { gid: destination, ..GlobalRoute::default() });
    let vector = AddressVector { global, ..AddressVector::default() };
    let (node_guid, ack_delay) = (Guid(from.into()), Timeout::from_exponent(15));
    Link {
        port: LocalPort { id: PortId(0), number: 1, node_guid, ack_delay },
        path: Path {
            source,
            destination,
            source_lid: Lid(0),
            destination_lid: Lid(0),
            pkey: Pkey::DEFAULT,
            flow_label: 0,
            hop_limit: 64,
            traffic_class: 0,
            service_level: 0,
            mtu: Mtu::Bytes1024,
            rate: 0,
            packet_lifetime: Timeout::from_exponent(16),
        },
        reverse: None,
        data: vector,
        pkey_index: 0,
        mads: MadAddress { vector, qpn: Qpn(1), pkey_index: 0 },
    }
}

struct End {
    cm: Endpoint,
    link: Link,
}

impl End {
    fn new(host: u8, peer: u8) -> Self {
        let cm = Endpoint::new(Box::new(RandomChoices::from_seed([host; 32])));
        Self { cm, link: link(host, peer) }
    }

    /// Takes the peer's one MAD, by way of its bytes.
    fn receive_from(&mut self, now: Instant, peer: &mut Self) -> Option<Incoming> {
        let Some(Transmit { mad, .. }) = &peer.cm.poll_transmit() else { panic!("a MAD is due") };
        let bytes = mad.to_bytes();
        self.cm.receive(now, Via { port: PortId(0), peer: self.link.mads }, &bytes)
    }

    fn expect(&mut self, is_due: fn(&Event) -> bool) {
        assert!(self.cm.poll_event().is_some_and(|(_, event)| is_due(&event)));
    }

    fn end_time_waits(&mut self, now: Instant) {
        self.cm.handle_timers(now);
        while let Some((id, event)) = self.cm.poll_event() {
            assert!(matches!(event, Event::TimeWaitOver));
            self.cm.release(now, id);
        }
    }
}

struct Pair {
    client: End,
    server: End,
    now: Instant,
    proposal: ReqParams,
    acceptance: RepParams,
}

impl Pair {
    fn new() -> Self {
        let proposal = ReqParams {
            service_id: ServiceId(1),
            transport: Transport::ReliableConnected,
            ece: Default::default(),
            qpn: Qpn(0),
            psn: None,
            depths: ReadDepths { responder_resources: 16, initiator_depth: 16 },
            retry_count: 7,
            rnr_retry_count: 7,
            flow_control: true,
            srq: false,
            cm_timeout: Timeout::from_exponent(20),
            max_cm_retries: 15,
            alternate: None,
            private_data: [1; 92],
        };
        let acceptance = RepParams {
            ece: Default::default(),
            qpn: Qpn(0),
            rnr_retry_count: 7,
            flow_control: true,
            srq: false,
            private_data: [2; 196],
        };
        let (client, server) = (End::new(1, 2), End::new(2, 1));
        Self { client, server, now: Instant::now(), proposal, acceptance }
    }

    fn connect(&mut self, qpn: u32) -> (CommId, CommId) {
        let Self { client, server, now, proposal, acceptance } = self;
        (proposal.qpn, acceptance.qpn) = (Qpn(qpn), Qpn(qpn));
        let ours = client.cm.connect_with(
            *now,
            &mut client.link,
            proposal,
            ResendPolicy::Early,
            ibcm_mad::cm::CLASS_VERSION,
        );
        let incoming = server.receive_from(*now, client).expect("it is a new request");
        let theirs = server.cm.admit(incoming, server.link, None);
        server.cm.accept_with(*now, theirs, acceptance, ResendPolicy::Early).unwrap();
        client.receive_from(*now, server);
        client.expect(|event| matches!(event, Event::Replied(_)));
        client.cm.send_rtu(*now, ours).unwrap();
        server.receive_from(*now, client);
        server.expect(|event| matches!(event, Event::Established));
        (ours, theirs)
    }

    fn cycle(&mut self, number: u32) {
        // The upper half of the QPNs, which the open connections leave free.
        let (ours, theirs) = self.connect(1 << 23 | (number % (1 << 23)));
        let Self { client, server, now, .. } = self;
        client.cm.disconnect(*now, ours).unwrap();
        server.receive_from(*now, client);
        server.expect(|event| matches!(event, Event::DisconnectRequested));
        server.cm.disconnect(*now, theirs).unwrap();
        client.receive_from(*now, server);
        client.expect(|event| matches!(event, Event::Disconnected));
        *now += PACE;
        client.end_time_waits(*now);
        server.end_time_waits(*now);
    }

    /// Callgrind finds it by name.
    #[inline(never)]
    fn measured_cycles(&mut self, count: u32) {
        (0..count).for_each(|number| self.cycle(number));
    }
}

/// It includes the tables' empty places, and what the allocator adds.
fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    1024.0 * line.trim_end_matches("kB").trim().parse::<f64>().unwrap()
}

fn main() {
    // `cargo bench` adds a flag of its own.
    let words = std::env::args().skip(1).filter(|word| word != "--bench");
    let mut numbers = words.map(|word| word.parse::<u32>().expect("usage: cycles [OPEN [CYCLES]]"));
    let (open, cycles) = (numbers.next().unwrap_or(1000), numbers.next().unwrap_or(2_000_000));
    let (mut pair, before) = (Pair::new(), resident_bytes());
    (0..open).for_each(|qpn| _ = pair.connect(qpn));
    let bytes = (resident_bytes() - before) / f64::from(2 * open.max(1));

    (0..WARM_UP).for_each(|number| pair.cycle(number));
    let start = Instant::now();
    pair.measured_cycles(cycles);
    let per_second = f64::from(cycles) / start.elapsed().as_secs_f64();
    for end in [&mut pair.client, &mut pair.server] {
        end.end_time_waits(pair.now + Duration::from_secs(60));
        assert_eq!((end.cm.connection_count(), end.cm.counters().resent), (open as usize, 0));
    }
    println!(r#"{{"per_second": {per_second:.0}, "bytes": {bytes:.0}}}"#);
}
