//! What a device reports apart from completions (`ibv_async_event`), and what it says of a port.

use ibcm_mad::{Mtu, Qpn};

use super::Handle;

/// An asynchronous event (`ibv_async_event`): what a device says of a queue pair apart from
/// completions.
#[doc(alias = "ibv_async_event")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AsyncEvent {
    /// COMM_EST. After each of the others the queue pair is in ERR.
    #[error("the peer's first packet has arrived")]
    FirstPacket,
    /// QP_FATAL.
    #[error("the device has put the queue pair in its error state")]
    Fatal,
    /// QP_REQ_ERR.
    #[error("the queue pair has failed: the peer made an invalid request")]
    InvalidRequest,
    /// QP_ACCESS_ERR.
    #[error("the queue pair has failed: the peer reached for memory that it has no right to")]
    AccessViolation,
    /// CQ_ERR, on its completion queue.
    #[error("the device has put the completion queue in its error state")]
    CqError,
}

/// Any asynchronous event that we act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceEvent {
    /// It is about the queue pair with this number.
    QueuePair(Qpn, AsyncEvent),
    /// CQ_ERR: this completion queue takes no more completions. It may be destroyed by now.
    CqError(Handle),
    /// It is about the port with this number. Every context of the device gets it.
    Port(u8, PortEvent),
    /// DEVICE_FATAL: nothing that was made on the device works any more.
    Fatal,
}

/// What has changed at a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortEvent {
    /// PORT_ACTIVE.
    Active,
    /// PORT_ERR.
    Error,
    /// LID_CHANGE.
    LidChange,
    /// PKEY_CHANGE.
    PkeyChange,
    /// GID_CHANGE.
    GidChange,
    /// SM_CHANGE.
    SmChange,
    /// CLIENT_REREGISTER: the subnet manager has forgotten the port's groups and subscriptions.
    ClientReregister,
}

/// What `ibv_query_port` says, and sysfs does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortAttributes {
    /// Whether its link is Ethernet, where a completion's LID and service level mean nothing.
    pub is_ethernet: bool,
    /// `active_mtu`.
    pub mtu: Mtu,
    /// `IBV_QPF_GRH_REQUIRED`: it refuses an address that has no global route.
    pub needs_grh: bool,
}
