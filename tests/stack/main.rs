//! Whole stacks on soft devices, through the public API.

mod connecting;
mod ids;
mod messages;
mod streams;
mod wrap;
