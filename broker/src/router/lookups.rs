//! Remembers the SIDR_REQs that each client was given, so that it can answer only those.
//!
//! A SIDR exchange has no connection record, so `incoming` notes each request here and `outgoing`
//! checks each SIDR_REP against it.

use std::collections::HashMap;
use std::time::Duration;

use ibcm_cm_core::{Origin, Via};

use crate::Slot;

/// How long a SIDR_REQ may be answered. It is longer than a requester keeps retrying.
const LIFETIME: Duration = Duration::from_secs(70);
const GENERATION_SIZE: usize = 16_384;

/// When each lookup was given, and its class version.
type Generation = HashMap<(Slot, Origin, u32), (Duration, u8)>;

/// The current and the previous generation of requests, which bounds the memory. The answer to an
/// older request is dropped, and the requester's next retry is noted afresh.
#[derive(Default)]
pub(super) struct GivenLookups([Generation; 2]);

impl GivenLookups {
    pub fn insert(
        &mut self,
        now: Duration,
        owner: Slot,
        via: &Via,
        request_id: u32,
        class_version: u8,
    ) {
        let [newer, older] = &mut self.0;
        if newer.len() == GENERATION_SIZE {
            std::mem::swap(newer, older);
            newer.clear();
        }
        newer.insert((owner, via.origin(), request_id), (now, class_version));
    }

    /// The class version of a lookup that the client has been given.
    pub fn find(&self, now: Duration, owner: Slot, via: &Via, request_id: u32) -> Option<u8> {
        via.origins().find_map(|origin| {
            let mut all = self.0.iter().filter_map(|given| given.get(&(owner, origin, request_id)));
            all.find(|(given, _)| now < *given + LIFETIME).map(|&(_, class_version)| class_version)
        })
    }

    /// Drops a slot's requests, before the slot passes to a new client.
    pub fn forget(&mut self, owner: Slot) {
        self.0.iter_mut().for_each(|given| given.retain(|&(slot, ..), _| slot != owner));
    }
}
