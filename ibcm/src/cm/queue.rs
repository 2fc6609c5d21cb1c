//! The owner of one event queue in the runtime. An event channel has one, and so does each
//! synchronous ID.

use ibcm_cm_core::id::ChannelKey;

use crate::Stack;

/// Dropping it leaves its IDs as they are, with nobody to read their events.
pub(crate) struct EventQueue {
    pub stack: Stack,
    pub key: ChannelKey,
}

impl EventQueue {
    pub fn new(stack: &Stack) -> Self {
        Self { stack: stack.clone(), key: stack.runtime().lock().ids.create_channel() }
    }
}

impl Drop for EventQueue {
    fn drop(&mut self) {
        // A child of `fork` has another runtime, where the key is another channel's.
        if !self.stack.is_inherited() {
            let readers = self.stack.runtime().lock().ids.destroy_channel(self.key);
            drop(readers);
        }
    }
}
