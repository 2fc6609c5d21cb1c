//! Our own lock-free structures. `tests/loom.rs` compiles them over another `sync`.

mod atomic_slab;
mod combining_lock;
mod ring;
mod share;
mod sync;

pub(crate) use atomic_slab::AtomicSlab;
pub(crate) use combining_lock::CombiningLock;
pub(crate) use ring::{Cursor, Producer, Ring};
pub(crate) use share::{Share, Written};
