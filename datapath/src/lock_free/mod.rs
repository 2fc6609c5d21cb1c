//! Our own lock-free structures. `tests/loom.rs` compiles them over another `sync`.

mod baton;
mod pigeonholes;
mod ring;
mod sync;

pub(crate) use baton::Baton;
pub(crate) use pigeonholes::Pigeonholes;
pub(crate) use ring::{Consumer, Producer, ring};
