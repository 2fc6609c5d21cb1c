//! Why a join fails, and which failures are worth another try. Most come from an `SaError`.

use ibcm_mad::Pkey;
use ibcm_mad::sa::Status;
use ibcm_sa_client::SaError;

use crate::GroupAddress;

/// Why a group cannot be joined.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GroupError {
    /// The address names no group.
    #[error("{0} is not a multicast address; use one in 224.0.0.0/4 or ff00::/8")]
    NotMulticast(GroupAddress),
    /// The group is IPv6 and the port uses RoCE v2. Linux refuses that too
    /// (`cma_iboe_join_multicast`).
    #[error("RoCE v2 has no IPv6 groups; use an IPv4 group, or RoCE v1")]
    Ipv6OnRoceV2,
    /// The partition has no broadcast group, from which every other group takes its settings.
    #[error(
        "partition {0} has no IPoIB broadcast group; give it the `ipoib` flag in the subnet manager's partitions.conf"
    )]
    NoBroadcastGroup(Pkey),
    /// The SA was out of resources, or busy, until the deadline.
    #[error(
        "the subnet administrator has no room for another group, or is too busy; leave some groups, or try again later"
    )]
    NoRoom,
    /// The SA refused, or would have.
    #[error(
        "the subnet administrator refused the join ({0}); most likely the group has another Q_Key, partition, MTU or rate, so join it as its other members do"
    )]
    Refused(Status),
    /// Any other failure of the SA.
    #[error(transparent)]
    Subnet(#[from] SaError),
}

impl GroupError {
    /// What the SA says to a join whose parameters are not the group's.
    pub(crate) const PARAMS_MISMATCH: Self = Self::Refused(Status::InvalidRequest);

    pub(crate) fn of_join(error: SaError) -> Self {
        match error {
            SaError::NoResources | SaError::Refused(Status::NoResources) => Self::NoRoom,
            SaError::Refused(status) => Self::Refused(status),
            other => Self::Subnet(other),
        }
    }

    /// Whether asking the same SA again would change nothing.
    pub(crate) fn is_final(&self) -> bool {
        matches!(
            self,
            Self::Refused(_)
                | Self::NoBroadcastGroup(_)
                | Self::Subnet(SaError::Refused(_) | SaError::ShutDown)
        )
    }
}
