//! Replay of recordings, whole, cut and corrupted, and of exchanges that no recording has.

mod recordings;
mod staged;
