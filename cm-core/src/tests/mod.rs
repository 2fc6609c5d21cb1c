//! The fixture of the endpoint's tests: two `Side`s, each an endpoint on a virtual clock that jumps
//! to its next deadline. A test passes each MAD on by hand, or loses it by not doing so.

mod allocations;
mod alternate;
mod attributes;
mod chaos;
mod exchanges;
mod paths;
mod recordings;
mod recovery;
mod table;

use std::iter::from_fn;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ibcm_mad::cm::{CmMad, Message, Request};
use ibcm_mad::port::MadAddress;
use ibcm_mad::{
    AddressVector, CommId, Gid, GlobalRoute, Guid, Lid, Mtu, Path, Pkey, Qpn, ServiceId, Timeout,
};

use crate::*;

const STATES: [State; 8] = [
    State::RequestSent,
    State::RequestReceived,
    State::ReplySent,
    State::ReplyReceived,
    State::Established,
    State::DisconnectSent,
    State::DisconnectReceived,
    State::TimeWait,
];

const CLIENT: u8 = 12;
const SERVER: u8 = 11;

fn time(exponent: u8) -> Duration {
    Timeout::from_exponent(exponent).duration()
}

/// The link between two hosts of the recordings' network.
fn link(from: u8, to: u8) -> Link {
    let [source, destination] = [from, to].map(|host| Gid::from(IpAddr::from([192, 0, 2, host])));
    let global = Some(GlobalRoute { gid: destination, ..GlobalRoute::default() });
    let vector = AddressVector { global, ..AddressVector::default() };
    Link {
        port: LocalPort {
            id: PortId(0),
            number: 1,
            node_guid: Guid(from.into()),
            ack_delay: Timeout::from_exponent(15),
        },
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
        data: AddressVector { service_level: 3, ..vector },
        pkey_index: 2,
        mads: MadAddress { vector, qpn: Qpn(1), pkey_index: 2 },
    }
}

/// The client's parameters. No two of the numbers are equal, nor equal to one of [`acceptance`], so
/// that a swap shows.
fn proposal() -> ReqParams {
    ReqParams {
        transport: ibcm_mad::cm::Transport::ReliableConnected,
        ece: Default::default(),
        psn: None,
        service_id: ServiceId(1),
        qpn: Qpn(0xc1),
        depths: ReadDepths { responder_resources: 8, initiator_depth: 9 },
        retry_count: 5,
        rnr_retry_count: 6,
        flow_control: false,
        srq: false,
        cm_timeout: Timeout::from_exponent(20),
        max_cm_retries: 15,
        alternate: None,
        private_data: [1; 92],
    }
}

fn acceptance() -> RepParams {
    RepParams {
        ece: Default::default(),
        qpn: Qpn(0x5e),
        rnr_retry_count: 4,
        flow_control: false,
        srq: false,
        private_data: [2; 196],
    }
}

/// An endpoint, and its latest connection.
struct Side {
    cm: Endpoint,
    now: Instant,
    link: Link,
    id: CommId,
}

fn counting(start: u32) -> CountingChoices {
    CountingChoices { comm_id: start, psn: start + 1, transaction_id: start + 2 }
}

fn pair() -> (Side, Side) {
    (Side::new(CLIENT, SERVER, counting(0x100)), Side::new(SERVER, CLIENT, counting(0x200)))
}

/// One side in `state`, and its peer, with nothing left to send or report.
fn side_in(state: State) -> (Side, Side) {
    let (mut client, mut server) = pair();
    let steps: [fn(&mut Side, &mut Side); 7] = [
        |client, _| client.connect(),
        |client, server| client.delivers_to(server, "REQ"),
        |_, server| server.accept(),
        |client, server| server.delivers_to(client, "REP"),
        |client, server| {
            client.confirm();
            client.delivers_to(server, "RTU");
        },
        |client, _| client.disconnect(),
        |client, server| client.delivers_to(server, "DREQ"),
    ];
    for step in steps {
        if client.state() != state && server.state() != state {
            step(&mut client, &mut server);
        }
    }
    if state == State::TimeWait {
        server.disconnect();
        server.delivers_to(&mut client, "DREP");
    }
    for side in [&mut client, &mut server] {
        side.output();
    }
    let sides = if client.state() == state { (client, server) } else { (server, client) };
    assert_eq!(sides.0.state(), state);
    sides
}

impl Side {
    fn new(host: u8, peer: u8, choices: impl Choices + 'static) -> Self {
        let cm = Endpoint::new(Box::new(choices));
        Self { cm, now: Instant::now(), link: link(host, peer), id: CommId(0) }
    }

    fn state(&self) -> State {
        self.cm.state(self.id)
    }

    /// Another link to the peer, from our second port. Its flow label is `number`.
    fn other_link(&self, number: u8) -> Link {
        let [from, to] = [self.link.path.source, self.link.path.destination].map(|gid| gid.0[15]);
        let mut other = link(from + 100, to + 100);
        other.port = LocalPort { id: PortId(1), number: 2, ..self.link.port };
        other.path.flow_label = number.into();
        other.path.packet_lifetime = Timeout::from_exponent(10);
        other.pkey_index = 4;
        other
    }

    fn alternate(&self) -> Option<Link> {
        self.cm.links(self.id).unwrap().1
    }

    fn connect(&mut self) {
        self.id = self.cm.connect(self.now, self.link, &proposal());
    }

    fn accept(&mut self) {
        self.cm.accept(self.now, self.id, &acceptance()).unwrap();
    }

    fn confirm(&mut self) {
        self.cm.send_rtu(self.now, self.id).unwrap();
    }

    fn disconnect(&mut self) {
        self.cm.disconnect(self.now, self.id).unwrap();
    }

    fn release(&mut self) {
        self.cm.release(self.now, self.id);
    }

    /// Jumps to the next deadline, and says how far that was.
    fn waits(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.now, self.cm.next_deadline().unwrap());
        self.cm.handle_timers(self.now);
        self.now - before
    }

    /// Takes the next MAD off the wire. Unless it is passed on, it is lost.
    #[track_caller]
    fn sends(&mut self, name: &str) -> CmMad {
        let Transmit { via, mad } = self.cm.poll_transmit().expect("nothing was sent");
        assert_eq!((via, label(&mad.message).as_str()), (self.link.via(), name));
        mad
    }

    /// Receives a MAD from the peer, and admits it if it is a new request.
    fn gets(&mut self, mad: &CmMad) {
        if let Some(incoming) = self.cm.receive(self.now, self.link.via(), &mad.encode()) {
            let link = self.link_for(incoming.request());
            self.id = self.cm.admit(incoming, link, None);
        }
    }

    fn link_for(&self, request: &Request) -> Link {
        Link { path: request.path_back(&request.primary), ..self.link }
    }

    #[track_caller]
    fn delivers_to(&mut self, peer: &mut Side, name: &str) {
        peer.gets(&self.sends(name));
    }

    /// Takes all of its MADs, then all of its events, and names them.
    fn output(&mut self) -> String {
        let mut names: Vec<_> =
            from_fn(|| self.cm.poll_transmit()).map(|sent| label(&sent.mad.message)).collect();
        names.extend(from_fn(|| self.cm.poll_event()).map(|(_, event)| match event {
            Event::Replied(_) => "Replied".to_owned(),
            Event::AlternateProposed(_) => "AlternateProposed".to_owned(),
            Event::Rejected(reject) => format!("Rejected {}", u16::from(reject.reason)),
            other => format!("{other:?}"),
        }));
        names.join(", ")
    }

    fn drops(&self) -> u64 {
        Dropped::ALL.iter().map(|&cause| self.cm.counters().dropped(cause)).sum()
    }

    fn run_out_timers(&mut self) {
        while self.cm.next_deadline().is_some() {
            self.waits();
        }
    }

    fn is_empty(&self) -> bool {
        self.cm.is_empty()
    }
}

fn label(message: &Message) -> String {
    match message {
        Message::Reject(reject) => format!("REJ {} {}", u16::from(reject.reason), reject.answered),
        Message::Mra(mra) => format!("MRA {}", mra.answered),
        other => other.name().to_owned(),
    }
}
