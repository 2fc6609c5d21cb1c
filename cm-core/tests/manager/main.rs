//! Two managers on a virtual clock, with the test in the place of their hosts.

mod connections;
mod listeners;
mod rules;
mod second_version;
mod situations;
mod steps;

use std::iter::from_fn;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use ibcm_cm_core::id::*;
use ibcm_cm_core::{CountingChoices, Link, LocalPort, PortId, Via};
use ibcm_mad::cm::{CmMad, IpHeader, Message, PortSpace, RejectReason};
use ibcm_mad::port::{GidEntry, GidKind, MadAddress};
use ibcm_mad::{AddressVector, Gid, Guid, Lid, Mtu, Path, Pkey, Psn, Qpn, Timeout};

const SERVICE: &str = "192.0.2.1:7000";

type Failure = &'static str;

fn at(text: &str) -> Address {
    text.parse::<SocketAddr>().unwrap().into()
}

fn binding(address: Address, port: Option<PortId>) -> Binding {
    Binding {
        address,
        service_id: address.service_id(PortSpace::Tcp),
        port,
        sharing: Sharing::default(),
    }
}

fn found(link: Link) -> FoundPaths {
    FoundPaths { link, records: [link.path.into()].into() }
}

fn params(qpn: u32, private_data: &[u8]) -> ConnParams {
    let mut params = ConnParams::default();
    (params.qpn, params.private_data) = (Qpn(qpn), private_data.to_vec());
    params
}

/// Every host has this one link. What is on it matters to the state machine's tests, not here.
fn link(mtu: Mtu) -> Link {
    let time = Timeout::from_exponent;
    let data = AddressVector::default();
    Link {
        port: LocalPort { id: PortId(0), number: 1, node_guid: Guid(1), ack_delay: time(15) },
        path: Path {
            source: Gid::default(),
            destination: Gid::default(),
            source_lid: Lid(0),
            destination_lid: Lid(0),
            pkey: Pkey::DEFAULT,
            flow_label: 0,
            hop_limit: 64,
            traffic_class: 0,
            service_level: 0,
            mtu,
            rate: 0,
            packet_lifetime: time(16),
        },
        reverse: None,
        data,
        pkey_index: 0,
        mads: MadAddress { vector: data, qpn: Qpn(1), pkey_index: 0 },
    }
}

fn resolution(peer: IpAddr) -> Resolution {
    let local = if peer.is_ipv4() { at("192.0.2.2:0") } else { at("[2001:db8::2]:0") };
    let source = GidEntry { index: 0, gid: Gid::default(), kind: GidKind::RoceV2, interface: None };
    let port = link(Mtu::Bytes4096).port;
    Resolution {
        port,
        local,
        source,
        destination: peer.into(),
        pkey: Pkey::DEFAULT,
        hop_limit: 64,
        resolver: "route",
    }
}

struct Host {
    cm: Manager<Failure>,
    channel: ChannelKey,
    now: Instant,
    mtu: Mtu,
    /// If set, the host refuses every request for this reason.
    objection: Option<RejectReason>,
    next_qpn: u32,
    /// The kind of the IDs that this host makes.
    kind: IdKind,
}

fn pair() -> (Host, Host) {
    (Host::new(), Host::new())
}

impl Host {
    fn new() -> Self {
        let mut cm = Manager::new(Box::new(CountingChoices::below_wrap(1)));
        // Early resends are off, so that each timer is an announced resend.
        cm.set_early_resends(false);
        let channel = cm.create_channel();
        Self {
            cm,
            channel,
            now: Instant::now(),
            mtu: Mtu::Bytes4096,
            objection: None,
            next_qpn: 0,
            kind: IdKind::default(),
        }
    }

    fn bound(&mut self, address: &str, port: Option<PortId>) -> IdKey {
        let id = self.cm.create_id(self.channel, self.kind);
        self.cm.bind(id, binding(at(address), port)).unwrap();
        id
    }

    fn listen(&mut self, address: &str, backlog: usize) -> IdKey {
        let id = self.bound(address, None);
        self.cm.listen(id, backlog).unwrap();
        id
    }

    fn resolved(&mut self, peer: &str, choose: impl FnOnce(&mut IdOptions)) -> IdKey {
        let peer: SocketAddr = peer.parse().unwrap();
        let id = self.bound("[::]:5000", None);
        choose(self.cm.options(id).unwrap());
        self.cm.resolve_address(id, peer.into()).unwrap();
        self.cm.address_resolved(id, Ok(resolution(peer.ip()).into()));
        self.cm.resolve_route(id).unwrap();
        self.cm.route_resolved(self.now, id, Ok(found(link(self.mtu))));
        let events = [self.event(), self.event()];
        assert_eq!(events, [(id, Event::AddressResolved), (id, Event::RouteResolved)]);
        id
    }

    fn connect(&mut self, peer: &str) -> IdKey {
        let id = self.resolved(peer, |_| {});
        self.next_qpn += 1;
        self.cm.connect(self.now, id, &params(self.next_qpn, b"")).unwrap();
        id
    }

    fn accept(&mut self, id: IdKey) -> Result<(), CallError> {
        self.next_qpn += 1;
        self.cm.accept(self.now, id, &params(self.next_qpn, b""))
    }

    fn waits(&mut self) {
        self.now = self.cm.next_deadline().unwrap();
        self.cm.handle_timers(self.now);
    }

    fn sent(&mut self) -> Vec<CmMad> {
        from_fn(|| self.cm.poll_transmit()).map(|sent| sent.mad).collect()
    }

    fn gets(&mut self, mad: &CmMad) {
        let mut arrival = Err(RejectReason::Unsupported);
        if let Message::Request(request) = &mad.message {
            let (header, _) = IpHeader::parse(&request.private_data).unwrap();
            let link = Link { path: request.path_back(&request.primary), ..link(self.mtu) };
            let local = SocketAddr::new(header.destination, request.service_id.port());
            let found = Arrival {
                link,
                alternate: None,
                ip: Some([local, header.source]),
                largest_mtu: self.mtu,
            };
            arrival = self.objection.map_or(Ok(found), Err);
        }
        let via = Via { port: PortId(0), peer: link(self.mtu).mads };
        self.cm.receive(self.now, via, CmMad::parse(&mad.encode()).ok().as_ref(), &arrival);
    }

    /// Delivers MADs both ways until there are none, and names them.
    fn talks(&mut self, peer: &mut Host) -> String {
        let mut names = Vec::new();
        loop {
            let (ours, theirs) = (self.sent(), peer.sent());
            if ours.is_empty() && theirs.is_empty() {
                return names.join(", ");
            }
            ours.iter().for_each(|mad| peer.gets(mad));
            theirs.iter().for_each(|mad| self.gets(mad));
            names.extend(ours.iter().chain(&theirs).map(|mad| match &mad.message {
                Message::Reject(reject) => format!("REJ {}", u16::from(reject.reason)),
                other => other.name().to_owned(),
            }));
        }
    }

    #[track_caller]
    fn event(&mut self) -> (IdKey, Event<Failure>) {
        self.cm.take_event(self.channel).expect("no event")
    }

    /// Takes all of its events, and names them.
    fn events(&mut self) -> String {
        let names = from_fn(|| self.cm.take_event(self.channel)).map(|(_, event)| match event {
            Event::ConnectRequest { .. } => "ConnectRequest".to_owned(),
            Event::ConnectResponse(_) => "ConnectResponse".to_owned(),
            Event::Rejected(rejection) => format!("Rejected {}", u16::from(rejection.reason)),
            other => format!("{other:?}"),
        });
        names.collect::<Vec<_>>().join(", ")
    }
}

/// A request that the server has read, with the two IDs.
fn requested() -> (Host, IdKey, Host, IdKey) {
    let (mut client, mut server) = pair();
    server.listen(SERVICE, 0);
    let ours = client.connect(SERVICE);
    assert_eq!(client.talks(&mut server), "REQ");
    let (theirs, _) = server.event();
    (client, ours, server, theirs)
}

fn accepted() -> (Host, IdKey, Host, IdKey) {
    let (mut client, ours, mut server, theirs) = requested();
    server.accept(theirs).unwrap();
    assert_eq!([server.talks(&mut client), client.events()], ["REP", "ConnectResponse"]);
    (client, ours, server, theirs)
}

fn connected() -> (Host, IdKey, Host, IdKey) {
    let (mut client, ours, mut server, theirs) = accepted();
    client.cm.establish(client.now, ours).unwrap();
    assert_eq!(
        [client.talks(&mut server), client.events(), server.events()],
        ["RTU", "", "Established"]
    );
    (client, ours, server, theirs)
}
