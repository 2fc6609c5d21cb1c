//! The multicast groups that a queue pair receives.

use std::collections::HashMap;

use ibcm_mad::{Gid, Lid};
use ibcm_sys::Mutex;

/// Keyed by GID alone, as in the drivers: detaching under an old LID would undo the new one.
pub(super) type Groups = Mutex<HashMap<Gid, Group>>;

#[derive(Default)]
pub(super) struct Group {
    /// The LID that the device has it under, if the device has it.
    pub attached: Option<Lid>,
    /// How many [`Attachment`](crate::Attachment)s keep it attached.
    pub guards: usize,
}
