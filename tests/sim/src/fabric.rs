//! The virtual network's addresses and packets, and the parameters of each REQ and REP on it.
//!
//! A host is known by its number, which is the last byte of its GID. The simulation and the search
//! decide when a packet arrives.

use std::net::IpAddr;

use ibcm_cm_core::{Link, LocalPort, PortId, ReadDepths, RepParams, ReqParams, Transmit, Via};
use ibcm_mad::cm::{Ece, Message, Transport};
use ibcm_mad::port::MadAddress;
use ibcm_mad::{
    AddressVector, CommId, Gid, GlobalRoute, Guid, Lid, Mtu, Path, Pkey, Qpn, ServiceId, Timeout,
};

use crate::session::QpParams;

/// A MAD on its way from one host to another.
pub struct Packet {
    pub from: u8,
    pub to: u8,
    pub message: Message,
    pub bytes: Vec<u8>,
    /// How the sender's queue pair was set up. Only the checks see it.
    pub qp_params: Option<QpParams>,
}

impl Packet {
    pub fn new(from: u8, Transmit { via, mad }: Transmit, qp_params: Option<QpParams>) -> Self {
        let to = via.peer.vector.global.expect("every link here has a GID").gid.0[15];
        Self { from, to, bytes: mad.encode(), message: mad.message, qp_params }
    }

    pub fn is_sidr(&self) -> bool {
        matches!(self.message, Message::SidrRequest(_) | Message::SidrReply(_))
    }
}

/// The comm IDs of a message's sender and receiver. One that the message does not name is 0.
pub fn ends(message: &Message) -> (CommId, CommId) {
    match message {
        Message::Request(it) => (it.sender, CommId(0)),
        Message::Mra(it) => (it.sender, it.receiver),
        Message::Reject(it) => (it.sender, it.receiver),
        Message::Reply(it) => (it.sender, it.receiver),
        Message::Rtu(it) | Message::DisconnectReply(it) => (it.sender, it.receiver),
        Message::DisconnectRequest(it) => (it.sender, it.receiver),
        Message::LoadAlternatePath(it) => (it.sender, it.receiver),
        Message::AlternatePathResponse(it) => (it.sender, it.receiver),
        Message::SidrRequest(_) | Message::SidrReply(_) => (CommId(0), CommId(0)),
    }
}

fn gid(host: u8) -> Gid {
    Gid::from(IpAddr::from([192, 0, 2, host]))
}

/// The port and address by which any host exchanges MADs with `host`.
pub fn via(host: u8) -> Via {
    let global = Some(GlobalRoute { gid: gid(host), ..GlobalRoute::default() });
    let vector = AddressVector { global, ..AddressVector::default() };
    Via { port: PortId(0), peer: MadAddress { vector, qpn: Qpn(1), pkey_index: 0 } }
}

pub fn link(from: u8, to: u8, mtu: Mtu) -> Link {
    let Via { port, peer } = via(to);
    Link {
        port: LocalPort {
            id: port,
            number: 1,
            node_guid: Guid(0x100 + u64::from(from)),
            ack_delay: Timeout::from_exponent(15),
        },
        path: Path {
            source: gid(from),
            destination: gid(to),
            source_lid: Lid(0),
            destination_lid: Lid(0),
            pkey: Pkey::DEFAULT,
            flow_label: 0,
            hop_limit: 64,
            traffic_class: 0,
            service_level: 0,
            mtu,
            rate: 0,
            packet_lifetime: Timeout::from_exponent(16),
        },
        reverse: None,
        data: peer.vector,
        pkey_index: 0,
        mads: peer,
    }
}

/// The parameters of a REQ.
pub fn proposal(qpn: Qpn, depths: ReadDepths, max_cm_retries: u8) -> ReqParams {
    ReqParams {
        service_id: ServiceId(1),
        transport: Transport::ReliableConnected,
        ece: Ece::default(),
        qpn,
        psn: None,
        depths,
        retry_count: 5,
        rnr_retry_count: 6,
        flow_control: false,
        srq: false,
        cm_timeout: Timeout::from_exponent(20),
        max_cm_retries,
        alternate: None,
        private_data: [0; 92],
    }
}

/// The parameters of a REP.
pub fn acceptance(qpn: Qpn) -> RepParams {
    RepParams {
        ece: Ece::default(),
        qpn,
        rnr_retry_count: 4,
        flow_control: false,
        srq: false,
        private_data: [0; 196],
    }
}
