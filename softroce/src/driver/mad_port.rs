//! Implements `MadPort` for the soft device, which is how the connection manager sends and receives
//! MADs. A MAD travels as a UD packet from QP1; `qp1` parses those that arrive.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;

use ibcm_mad::Qpn;
use ibcm_mad::port::{Envelope, MAD_SIZE, MadPort};

use super::SoftDevice;
use super::faults::PacketKind;
use super::qp1::QKEY;
use crate::error::invalid;
use crate::packet::{Header, MAX_PACKET, Opcode, Operation};
use crate::transport::Route;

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
        let mut buffer = [0; MAX_PACKET];
        let (packet, start) = header.emit(MAD_SIZE, &mut buffer);
        packet[start..][..mad.bytes.len()].copy_from_slice(&mad.bytes);
        let is_cm = packet[start + 1] == ibcm_mad::cm::CLASS;
        let attribute = is_cm.then(|| u16::from_be_bytes([packet[start + 16], packet[start + 17]]));
        self.engine.with(|state, now| {
            // First send any ACK that is being held back, so that a DREQ cannot overtake it.
            self.engine.transmit(state, now);
            state.send_port.emit(&route, packet, PacketKind::Mad(attribute))
        })
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        Ok(self.engine.mads.pop())
    }
}

impl AsFd for SoftDevice {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.engine.mads.wakeup.as_fd()
    }
}
