//! Whole stacks on soft devices, through the public API.

mod allocations;
mod beside_kernel;
mod connecting;
mod crowding;
mod datagrams;
mod flooding;
mod ids;
mod messages;
mod rules;
mod storage;
mod streams;
mod wrap;
