//! The types that describe a broker and what its clients hold, as `ibcmctl` prints them.
//!
//! They cross the socket, so the order of their fields and variants is part of the protocol.

use std::time::Duration;

use ibcm_cm_core::State;
use ibcm_cm_core::id::Address;
use ibcm_mad::{CommId, Gid, Qpn, ServiceId};
use serde::{Deserialize, Serialize};

/// A broker and all that its clients hold.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The broker.
    pub broker: About,
    /// Listeners first, then connections, then groups.
    pub rows: Vec<Row>,
}

/// What a broker says to anyone who reaches its socket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct About {
    /// Its process ID, in its own namespace.
    pub pid: u32,
    /// Whether it leaves the CM class of any port to the kernel.
    pub beside_kernel: bool,
    /// The ports that it serves.
    pub ports: Vec<ServedPort>,
}

/// One port of a broker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ServedPort {
    /// The broker's number for it.
    pub id: ibcm_cm_core::PortId,
    /// As `--device` takes it.
    pub name: String,
}

/// One thing that a client holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Row {
    /// The client.
    pub process: Process,
    /// The port's name, unless it listens on all.
    pub port: Option<String>,
    /// How long it has been held.
    pub age: Duration,
    /// The listener, connection or membership.
    pub held: Held,
}

/// A client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Process {
    /// Its ID, or 0 if the broker's PID namespace does not have it.
    pub pid: u32,
    /// Its user.
    pub uid: u32,
    /// Its command name. The client chooses this text, so escape it before printing.
    pub name: String,
    /// Whether the broker can reach it.
    pub presence: Presence,
}

/// Whether the broker can reach a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Presence {
    /// It is connected.
    Present,
    /// It lives, but has not come back since the broker restarted.
    Absent,
    /// It has gone, and the broker is closing its connections.
    Gone,
}

/// A listener, connection or membership.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Held {
    /// A listener, for connections or datagrams.
    Listener {
        /// Its address.
        local: Address,
        /// Its port space and port.
        service_id: ServiceId,
    },
    /// A connection, from its request on.
    Connection {
        /// Our end.
        local: Address,
        /// The peer's end.
        peer: Address,
        /// How far it has come.
        state: State,
        /// Our queue pair and the peer's, once announced.
        qpns: [Option<Qpn>; 2],
        /// Our comm ID and the peer's. Only the owner's user and root are shown them.
        comm_ids: [Option<CommId>; 2],
        /// How many of its messages we have sent again.
        retries: u32,
    },
    /// A membership of a multicast group.
    Group {
        /// The member's address.
        local: Address,
        /// The group's address.
        group: Address,
        /// Its MGID, once joined.
        gid: Option<Gid>,
        /// Whether the member only sends.
        send_only: bool,
    },
}
