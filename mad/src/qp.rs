//! The attributes that move a queue pair from state to state, as `ibv_modify_qp` takes them.
//!
//! The CM computes them and the data path applies them. They are here so that neither depends on
//! the other.

use crate::{AddressVector, Mtu, Psn, Qpn, RnrTimer, Timeout};

wire_enum! {
    /// The state of a queue pair, numbered as in libibverbs.
    QpState(u32) {
        Reset = 0 => "RESET",
        Init = 1 => "INIT",
        ReadyToReceive = 2 => "RTR",
        ReadyToSend = 3 => "RTS",
        SendQueueDrained = 4 => "SQD",
        SendQueueError = 5 => "SQE",
        Error = 6 => "ERR",
    }
}

wire_enum! {
    /// How ready a queue pair is to move to its alternate path, numbered as in libibverbs.
    Migration(u32) {
        Migrated = 0 => "migrated",
        Rearm = 1 => "rearm",
        Armed = 2 => "armed",
    }
}

/// The path to which a queue pair moves when its primary fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AlternatePath {
    /// Where the peer is.
    pub address: AddressVector,
    /// The device's port, from 1.
    pub port: u8,
    /// The entry of that port's P_Key table.
    pub pkey_index: u16,
    /// How long to await an ACK on this path.
    pub ack_timeout: Timeout,
}

bitflags::bitflags! {
    /// What may be done to memory, or through a queue pair, with the bits of libibverbs.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// Our own device may write, as a receive or an RDMA read does.
        const LOCAL_WRITE = 1;
        /// The peer may write.
        const REMOTE_WRITE = 1 << 1;
        /// The peer may read.
        const REMOTE_READ = 1 << 2;
        /// The peer may use atomic operations.
        const REMOTE_ATOMIC = 1 << 3;
        /// Memory windows may be bound to it.
        const BIND_WINDOW = 1 << 4;
    }
}

// These flags are left out of `Access::all()`, since programs pass that to devices that lack them.
impl Access {
    /// The peer may flush its writes to where all can see them, if the device has RDMA FLUSH.
    pub const FLUSH_GLOBAL: Self = Self::from_bits_retain(1 << 8);
    /// The peer may flush its writes to persistent memory, if the device has RDMA FLUSH.
    pub const FLUSH_PERSISTENT: Self = Self::from_bits_retain(1 << 9);
    /// The device may reorder its writes to a region. Only a completion then says that they are
    /// done.
    pub const RELAXED_ORDERING: Self = Self::from_bits_retain(1 << 20);
}

/// Attributes of a queue pair. A transition sets the ones that are present.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpAttributes {
    /// The state.
    pub state: Option<QpState>,
    /// INIT: the device's port, from 1.
    pub port: Option<u8>,
    /// INIT: the entry of the port's P_Key table.
    pub pkey_index: Option<u16>,
    /// INIT: what the peer may do.
    pub access: Option<Access>,
    /// INIT, for datagrams: the key that they must carry.
    pub qkey: Option<u32>,
    /// RTR: where the peer is.
    pub address: Option<AddressVector>,
    /// RTR: the largest payload of a packet.
    pub mtu: Option<Mtu>,
    /// RTR: the peer's queue pair.
    pub peer_qpn: Option<Qpn>,
    /// RTR: the PSN of the first request that we expect (`rq_psn`).
    pub receive_psn: Option<Psn>,
    /// RTR: how many reads and atomics the peer may have outstanding (`max_dest_rd_atomic`).
    pub responder_resources: Option<u8>,
    /// RTR: the pause that we ask for when no receive is posted (`min_rnr_timer`).
    pub rnr_timer: Option<RnrTimer>,
    /// RTS: the PSN of our first request (`sq_psn`).
    pub send_psn: Option<Psn>,
    /// RTS: how many reads and atomics we may have outstanding (`max_rd_atomic`).
    pub initiator_depth: Option<u8>,
    /// RTS: how long to await an ACK; exponent 0 means for ever.
    pub ack_timeout: Option<Timeout>,
    /// RTS: resends after a missing ACK, 0 to 7.
    pub retry_count: Option<u8>,
    /// RTS: resends to a peer with no receive posted, 0 to 6, or 7 for no limit.
    pub rnr_retry_count: Option<u8>,
    /// RTR and RTS, optional: the path to fall back on.
    pub alternate: Option<AlternatePath>,
    /// RTS, optional: `Rearm` readies the alternate, and `Migrated` moves to it.
    pub migration: Option<Migration>,
}

impl QpAttributes {
    /// What moves a datagram queue pair to INIT, RTR or RTS.
    pub fn for_datagrams(state: QpState, port: u8, pkey_index: u16, qkey: u32) -> Self {
        let bare = Self::for_state(state);
        match state {
            QpState::Init => {
                Self { port: Some(port), pkey_index: Some(pkey_index), qkey: Some(qkey), ..bare }
            }
            QpState::ReadyToSend => Self { send_psn: Some(Psn(0)), ..bare },
            _ => bare,
        }
    }

    /// A move to `state` that sets nothing else.
    pub fn for_state(state: QpState) -> Self {
        Self { state: Some(state), ..Self::default() }
    }
}
