//! A peer's lookup, and our answer to it. `Lookups::receive` returns an `Incoming`, and its caller
//! passes that and an `Answer` to the calls in `server`.

use ibcm_mad::Qpn;
use ibcm_mad::agent::{Origin, Via};
use ibcm_mad::cm::{SidrRequest, SidrStatus};

/// Names a peer's lookup. A request ID is unique only on the host that chose it, so the key
/// includes the sender (Linux: `cm_insert_remote_sidr`).
pub(crate) type PeerKey = (Origin, u32);

/// A peer's new lookup, of which nothing is kept unless it is admitted.
#[derive(Debug)]
#[must_use = "the peer asks again until it is admitted or refused"]
pub struct Incoming {
    pub(crate) via: Via,
    pub(crate) class_version: u8,
    pub(crate) transaction_id: u64,
    pub(crate) request: SidrRequest,
}

impl Incoming {
    /// The SIDR_REQ.
    pub fn request(&self) -> &SidrRequest {
        &self.request
    }

    pub(crate) fn key(&self) -> PeerKey {
        (self.via.origin(), self.request.request_id)
    }

    /// Whether it is a resend. The key alone does not tell,
    /// as Linux gives a finished lookup's request ID to the next.
    pub(crate) fn repeats(&self, earlier: &Self) -> bool {
        (self.class_version, self.transaction_id) == (earlier.class_version, earlier.transaction_id)
            && self.request == earlier.request
    }
}

/// What goes into a SIDR_REP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The outcome.
    pub status: SidrStatus,
    /// The queue pair to which the requester should send.
    pub qpn: Qpn,
    /// The Q_Key that the requester's datagrams must carry.
    pub qkey: u32,
    /// The bytes for the requester.
    pub private_data: [u8; 136],
}

impl Answer {
    pub(crate) fn with_status(status: SidrStatus) -> Self {
        Self { status, qpn: Qpn(0), qkey: 0, private_data: [0; 136] }
    }
}

/// An answer that nobody awaits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the lookup awaits no answer: it has had one, or its peer has moved on")]
pub struct NotPending;
