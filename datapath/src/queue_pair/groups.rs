//! The multicast groups that a UD queue pair is attached to. `QpControl` holds the table, and
//! `attachment.rs` changes it.

use std::collections::HashMap;

use ibcm_mad::{Gid, Lid};
use ibcm_sys::Mutex;

/// The groups by GID. The drivers also go by GID alone, so detaching under an old LID would undo an
/// attachment under a new one.
pub(super) type Groups = Mutex<HashMap<Gid, Group>>;

#[derive(Default)]
pub(super) struct Group {
    /// The LID that the device has it under, if the device has it.
    pub attached: Option<Lid>,
    /// How many [`Attachment`](crate::Attachment)s keep it attached.
    pub guards: usize,
}
