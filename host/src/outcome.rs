//! The types that `subnet` and `ipoib` share: the members of a group, and finished queries.

use std::sync::Arc;

use ibcm_cm_core::id::{Address, IdKey, Resolution};
use ibcm_mad::Pkey;
use ibcm_mad::sa::PathRecord;
use ibcm_mcast::Group;

use crate::Result;

/// Who is in a group.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Member {
    Id(IdKey, Address),
    Interface(Pkey, std::net::IpAddr),
}

/// An answer for an ID, or for the host itself.
pub(crate) enum Outcome {
    Paths(IdKey, Result<Arc<[PathRecord]>>),
    Group(IdKey, Address, Result<Group>),
    Resolved(IdKey, Result<Resolution>),
    /// The subnet administrator has said which node has a LID, or will not.
    Node,
}
