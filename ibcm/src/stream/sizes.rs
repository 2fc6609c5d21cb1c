//! The sizes of a stream's protocol. They are not negotiated, so both ends must have the same.

/// The most data in one send.
pub(super) const CHUNK: usize = 32 * 1024;
/// The credits that each end starts with.
pub(super) const WINDOW: u32 = 16;
pub(super) const CREDITS_AT_ONCE: u32 = WINDOW / 4;
/// The messages that can be unread at once: a window of data and of credits, and the two flags.
pub(super) const DEPTH: u32 = WINDOW + WINDOW / CREDITS_AT_ONCE + 2;
