//! A lookup of ours: what it asks, what is kept while it waits, and how it ends. `client` runs it.

use std::time::Duration;

use ibcm_mad::agent::{Versions, Via};
use ibcm_mad::cm::{SidrReply, SidrRequest};
use ibcm_mad::{Pkey, ServiceId};
use ibcm_sys::Timer;

/// What a SIDR_REQ asks for, and how it is resent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LookupParams {
    /// The service.
    pub service_id: ServiceId,
    /// The partition.
    pub pkey: Pkey,
    /// The bytes for the service's owner.
    pub private_data: [u8; 216],
    /// How long to await an answer to each try; held within 1 ms and about 2.4 hours.
    pub interval: Duration,
    /// How many tries may follow the first.
    pub resends: u8,
    /// The class versions to ask in.
    pub versions: Versions,
}

/// How a lookup of ours ended. Each that is not cancelled has exactly one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The peer replied, with any status.
    Answered(Box<SidrReply>),
    /// No try had a reply.
    TimedOut,
}

pub(crate) struct Outgoing {
    pub via: Via,
    pub class_version: u8,
    /// Whether it is to be sent again in our own class version, if the peer has no such service.
    pub has_second_version: bool,
    /// The refusal that made us ask in our own class version. It is reported unless the second
    /// request gets a real answer.
    pub first_refusal: Option<Box<SidrReply>>,
    pub transaction_id: u64,
    pub request: SidrRequest,
    pub interval: Duration,
    pub resends_left: u8,
    pub timer: Option<Timer>,
}
