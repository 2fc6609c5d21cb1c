//! The types of a join: the `Join` that a caller passes to `Memberships::join`, and the `Group`
//! that it gets back.

use std::fmt;
use std::net::IpAddr;

use ibcm_mad::cm::PortSpace;
use ibcm_mad::sa::{JoinState, MemberRecord};
use ibcm_mad::{AddressVector, Gid, GlobalRoute, Lid, Mtu, Pkey};

/// A group's name. An unspecified IP address or a zero GID has the SA make a new group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GroupAddress {
    /// An address that is mapped to an MGID.
    Ip(IpAddr),
    /// The MGID itself.
    Gid(Gid),
}

impl GroupAddress {
    /// Whether it leaves the choice of MGID to the SA.
    pub fn is_wildcard(self) -> bool {
        match self {
            Self::Ip(ip) => ip.to_canonical().is_unspecified(),
            Self::Gid(gid) => gid.is_zero(),
        }
    }
}

impl fmt::Display for GroupAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Gid(gid) => gid.fmt(f),
        }
    }
}

/// What it takes to send to a group and to receive from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Group {
    /// The MGID.
    pub gid: Gid,
    /// The MLID.
    pub lid: Lid,
    /// The Q_Key of its datagrams.
    pub qkey: u32,
    /// The largest payload of a datagram.
    pub mtu: Mtu,
    /// Where to send. It always has a global route.
    pub address: AddressVector,
}

impl Group {
    pub(crate) fn of(record: &MemberRecord) -> Self {
        let MemberRecord { group: gid, lid, qkey, mtu, service_level, rate, .. } = *record;
        let MemberRecord { hop_limit, traffic_class, flow_label, .. } = *record;
        let global = Some(GlobalRoute { gid, gid_index: 0, hop_limit, traffic_class, flow_label });
        let address = AddressVector { lid, service_level, path_bits: 0, rate, global };
        Self { gid, lid, qkey, mtu, address }
    }
}

/// One user's request to be in a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Join {
    /// The group.
    pub address: GroupAddress,
    /// The port space, which decides how an IP address is mapped to an MGID.
    pub space: PortSpace,
    /// The partition.
    pub pkey: Pkey,
    /// Whether the user only sends. If the SA knows no such members, the port joins in full.
    pub send_only: bool,
    /// The Q_Key. `None` means the broadcast group's.
    pub qkey: Option<u32>,
}

impl Join {
    pub(crate) fn state(&self) -> JoinState {
        if self.send_only { JoinState::SEND_ONLY_FULL } else { JoinState::FULL }
    }
}

/// The key of a group in the table of memberships.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum GroupKey {
    Named(Gid),
    /// A wildcard join that the SA has yet to answer.
    Unnamed(u64),
}
