//! QP1, the general services queue pair, which carries MADs as UD packets. The engine passes it
//! each packet for that number, and queues the resulting MAD for the MAD port.

use ibcm_mad::port::{Envelope, MAD_SIZE, MadAddress};
use ibcm_mad::{AddressVector, GlobalRoute, Pkey};

use super::socket::Arrival;
use crate::Counters;
use crate::packet::{Header, Opcode, Operation};
use crate::transport::DEFAULT_HOP_LIMIT;

/// The fixed Q_Key of QP1, which rxe's `check_keys` knows as `GSI_QKEY`.
pub const QKEY: u32 = 0x8001_0000;

/// The MAD in a packet that came for QP1, if it has one.
pub fn parse_mad(
    arrival: &Arrival,
    header: &Header,
    data: &[u8],
    counters: &mut Counters,
) -> Option<Envelope> {
    if header.opcode != Opcode::only(Operation::Datagram) || data.len() != MAD_SIZE {
        counters.dropped_malformed += 1;
    } else if header.qkey != QKEY || !header.pkey.same_partition(Pkey::DEFAULT) {
        counters.dropped_wrong_key += 1;
    } else {
        let global = GlobalRoute {
            gid: arrival.from.ip().into(),
            hop_limit: DEFAULT_HOP_LIMIT,
            traffic_class: arrival.traffic_class,
            ..GlobalRoute::default()
        };
        let vector = AddressVector { global: Some(global), ..AddressVector::default() };
        let peer = MadAddress { vector, qpn: header.source, pkey_index: 0 };
        return Some(Envelope { peer, bytes: data.to_vec() });
    }
    None
}
