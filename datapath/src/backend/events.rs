//! A device's asynchronous events (`ibv_async_event`), and the port attributes that only the driver
//! knows.
//!
//! A back end translates the events that ibcm acts on into these types, and drops the others.

use ibcm_mad::{Mtu, Qpn};

use super::Handle;

/// An asynchronous event (`ibv_async_event`) of a queue pair. After any but `FirstPacket`, the
/// queue pair is in ERR.
#[doc(alias = "ibv_async_event")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AsyncEvent {
    /// COMM_EST: the queue pair has received a packet in RTR.
    #[doc(alias = "IBV_EVENT_COMM_EST")]
    #[error("the peer's first packet has arrived")]
    FirstPacket,
    /// QP_FATAL.
    #[doc(alias = "IBV_EVENT_QP_FATAL")]
    #[error("the device has put the queue pair in its error state")]
    Fatal,
    /// QP_REQ_ERR.
    #[doc(alias = "IBV_EVENT_QP_REQ_ERR")]
    #[error("the queue pair has failed: the peer made an invalid request")]
    InvalidRequest,
    /// QP_ACCESS_ERR.
    #[doc(alias = "IBV_EVENT_QP_ACCESS_ERR")]
    #[error("the queue pair has failed: the peer reached for memory that it has no right to")]
    AccessViolation,
    /// CQ_ERR, on its completion queue.
    #[doc(alias = "IBV_EVENT_CQ_ERR")]
    #[error("the device has put the completion queue in its error state")]
    CqError,
}

/// Any asynchronous event that we act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceEvent {
    /// An event of the queue pair with this number.
    QueuePair(Qpn, AsyncEvent),
    /// CQ_ERR: this completion queue takes no more completions. It may be destroyed by now.
    CqError(Handle),
    /// An event of the port with this number. Every context of the device gets it.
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
