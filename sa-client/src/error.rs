//! Why a query fails. `receive` makes these errors from the SA's status, and `send` from what is
//! known at a deadline. Each message tells the user what to check.

use ibcm_mad::sa::Status;
use ibcm_mad::{Gid, Pkey};

/// Why the SA gave no answer that can be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SaError {
    /// The port knew of no subnet manager when the deadline came.
    #[error("the port has no subnet manager; check its cable, and that one such as opensm runs")]
    NoSm,
    /// The deadline came first.
    #[error("the subnet manager did not answer in time; check with `sminfo` that it runs")]
    TimedOut,
    /// Our own port would not send the query, for this reason.
    #[error("this host's port refuses to send to the subnet administrator: {0}")]
    NotSent(String),
    /// The SA was busy or out of resources until the deadline.
    #[error("the subnet administrator is busy or out of resources; try again later")]
    NoResources,
    /// The SA knows no such port, or hides it because it shares no partition at all with ours.
    #[error("no port in sight has the GID {0}; check the address, and that the port is active")]
    UnknownGid(Gid),
    /// The port cannot be reached in this partition.
    #[error(
        "no path to {destination} in partition {pkey}; both ports must be in it, at least one as a full member"
    )]
    NoPath {
        /// The port.
        destination: Gid,
        /// The partition.
        pkey: Pkey,
    },
    /// Any other status.
    #[error("the subnet administrator refused the query ({0}); its log may say why")]
    Refused(Status),
    /// [`Settings::max_waiting`](crate::Settings::max_waiting) was reached.
    #[error("{0} queries already await the subnet administrator; start fewer at once")]
    QueueFull(usize),
    /// The client was shut down.
    #[error("the client of the subnet administrator has shut down; open the device again")]
    ShutDown,
}
