//! Replay of recordings, whole, cut and corrupted, and of exchanges that no recording has.

#[path = "../common/mod.rs"]
mod common;
mod recordings;
mod staged;
