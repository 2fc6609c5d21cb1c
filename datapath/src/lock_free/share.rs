//! Counted references to a buffer that has been split or frozen, which any thread may drop.
//!
//! The parts of a split buffer are written independently. The shares collect how far, so that the
//! pool clears enough for the next user.

use super::sync::Arc;
use super::sync::atomic::AtomicU32;
use super::sync::atomic::Ordering::Relaxed;

/// Memory that must know how far it was written, so that it can be cleared for its next user.
pub(crate) trait Written {
    /// Notes that its first `count` bytes may have been written.
    fn note_written(&mut self, count: u32);
}

/// Keeps the whole buffer alive. When the last share is dropped, the buffer learns how far any of
/// them wrote.
pub(crate) struct Share<W: Written>(Arc<Whole<W>>);

struct Whole<W: Written> {
    memory: W,
    written: AtomicU32,
}

impl<W: Written> Share<W> {
    pub fn new(memory: W) -> Self {
        Self(Arc::new(Whole { memory, written: AtomicU32::new(0) }))
    }

    #[inline]
    pub fn whole(&self) -> &W {
        &self.0.memory
    }

    /// Gives up a share through which bytes before `end` may have been written.
    pub fn release(self, end: u32) {
        // Dropping the share orders this before the whole's drop.
        self.0.written.fetch_max(end, Relaxed);
    }
}

impl<W: Written> Clone for Share<W> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<W: Written> Drop for Whole<W> {
    fn drop(&mut self) {
        self.memory.note_written(self.written.load(Relaxed));
    }
}
