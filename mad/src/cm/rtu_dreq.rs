//! The messages that end a handshake or a connection, RTU, DREQ and DREP: their values and wire
//! layouts. Linux builds them in `cm_format_rtu`, `cm_format_dreq` and `cm_format_drep`.

use zerocopy::big_endian::U32;

use crate::bits::U24;
use crate::{CommId, Qpn};

/// The body of RTU and of DREP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rtu {
    /// The sender's comm ID.
    pub sender: CommId,
    /// The receiver's comm ID.
    pub receiver: CommId,
    /// The user's bytes.
    pub private_data: [u8; 224],
}

layout! {
    pub(super) struct RtuLayout {
        sender: U32,
        receiver: U32,
        private_data: [u8; 224],
    }
}

impl Rtu {
    /// An RTU or DREP without private data.
    pub fn new(sender: CommId, receiver: CommId) -> Self {
        Self { sender, receiver, private_data: [0; 224] }
    }

    #[inline(always)]
    pub(super) fn parse(wire: &RtuLayout) -> Self {
        Self {
            sender: CommId(wire.sender.get()),
            receiver: CommId(wire.receiver.get()),
            private_data: wire.private_data,
        }
    }

    #[inline(always)]
    pub(super) fn encode(&self) -> RtuLayout {
        RtuLayout {
            sender: self.sender.0.into(),
            receiver: self.receiver.0.into(),
            private_data: self.private_data,
        }
    }
}

/// DREQ: the end of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DisconnectRequest {
    /// The sender's comm ID.
    pub sender: CommId,
    /// The receiver's comm ID.
    pub receiver: CommId,
    /// The *receiver's* queue pair; with any other number the message is ignored.
    pub receiver_qpn: Qpn,
    /// The user's bytes.
    pub private_data: [u8; 220],
}

layout! {
    pub(super) struct DisconnectRequestLayout {
        sender: U32,
        receiver: U32,
        receiver_qpn: U24,
        reserved: u8,
        private_data: [u8; 220],
    }
}

impl DisconnectRequest {
    #[inline(always)]
    pub(super) fn parse(wire: &DisconnectRequestLayout) -> Self {
        Self {
            sender: CommId(wire.sender.get()),
            receiver: CommId(wire.receiver.get()),
            receiver_qpn: Qpn(wire.receiver_qpn.get()),
            private_data: wire.private_data,
        }
    }

    #[inline(always)]
    pub(super) fn encode(&self) -> DisconnectRequestLayout {
        DisconnectRequestLayout {
            sender: self.sender.0.into(),
            receiver: self.receiver.0.into(),
            receiver_qpn: self.receiver_qpn.0.into(),
            reserved: 0,
            private_data: self.private_data,
        }
    }
}
