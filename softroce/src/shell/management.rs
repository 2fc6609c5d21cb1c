//! QP1, which carries MADs as UD packets.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;

use ibcm_mad::port::{Envelope, MAD_SIZE, MadAddress, MadPort};
use ibcm_mad::{AddressVector, GlobalRoute, Pkey, Qpn};

use super::SoftDevice;
use super::cable::Cargo;
use super::datagram::Arrival;
use crate::Counters;
use crate::packet::{Header, LARGEST_PACKET, Opcode, Operation};
use crate::transport::{DEFAULT_HOP_LIMIT, Route, invalid};

const QKEY: u32 = 0x8001_0000;

/// The MAD in a packet that came for QP1, if it has one.
pub fn unwrap(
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

impl MadPort for SoftDevice {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        let route = Route::new(&mad.peer.vector, self.address())?;
        if mad.bytes.len() > MAD_SIZE || mad.peer.pkey_index != 0 {
            return Err(invalid(format!("a MAD has at most {MAD_SIZE} bytes, and P_Key index 0")));
        }
        let sequence = self.mads_sent.fetch_add(1, Relaxed);
        let header = Header {
            qkey: QKEY,
            source: Qpn::GENERAL_SERVICES,
            ..Header::new(Opcode::only(Operation::Datagram), mad.peer.qpn, sequence)
        };
        let mut buffer = [0; LARGEST_PACKET];
        let (packet, start) = header.emit(MAD_SIZE, &mut buffer);
        packet[start..][..mad.bytes.len()].copy_from_slice(&mad.bytes);
        self.engine.with(|state, now| {
            // A disconnect must not overtake an ACK that waits for a reply.
            self.engine.transmit(state, now);
            state.outlet.emit(&route, packet, Cargo::Mad)
        })
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        Ok(self.engine.mads.pop())
    }
}

impl AsFd for SoftDevice {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.engine.mads.bell.as_fd()
    }
}
