//! The arguments of `SaClient`'s calls, and the answers and events that it gives back. `requests`
//! turns the arguments into MADs.

use std::sync::Arc;

use ibcm_mad::sa::{MemberMask, MemberRecord, Notice, PathRecord};
use ibcm_mad::{Gid, Pkey, ServiceId};

/// A request for the reversible paths between two ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathQuery {
    /// Our GID.
    pub source: Gid,
    /// The other port's GID.
    pub destination: Gid,
    /// The partition.
    pub pkey: Pkey,
    /// The service. It counts only with
    /// [`Settings::key_by_service`](crate::Settings::key_by_service).
    pub service_id: ServiceId,
    /// The class of service.
    pub class: Class,
    /// Whether to ask for every path, and not just the best.
    pub all: bool,
}

/// A class of service. 0 of either kind asks for nothing in particular. Linux's
/// `cma_query_ib_route` chooses the kind by the address family in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Class {
    /// A QoS class of 12 bits, as for IPv4. It is left out unless the SA says that it has QoS.
    Qos(u16),
    /// A traffic class, as for IPv6 and AF_IB.
    Traffic(u8),
}

/// A request about a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemberCall {
    /// What to do.
    pub method: MemberMethod,
    /// The group and member.
    pub record: MemberRecord,
    /// The fields of the record that count.
    pub mask: MemberMask,
}

/// What to do with an MCMemberRecord.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemberMethod {
    /// Look it up.
    Get,
    /// Join, and create the group if need be.
    Set,
    /// Leave.
    Delete,
}

/// What a waiter gets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// At least one path, the most preferred first.
    Paths(Arc<[PathRecord]>),
    /// The SA's version of the record.
    Member(MemberRecord),
    /// The GUID of the node that has the LID.
    Node(ibcm_mad::Guid),
}

/// Something that happened in the subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The subnet manager or our LID has changed, or the port has come back up. Memberships of
    /// multicast groups may be gone. Several unread changes merge into one event, which is never
    /// dropped.
    SmChanged,
    /// The SA has reported this, perhaps not for the first time.
    Notice(Notice),
}
