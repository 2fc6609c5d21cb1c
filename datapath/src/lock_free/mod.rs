//! The lock-free structures that let one thread post while another polls.
//!
//! `Ring` holds requests that complete in order, and `AtomicSlab` those that do not.
//! `CombiningLock` lets threads share a queue, and `Share` lets them share a buffer.
//! `tests/loom.rs` compiles these files on their own, with loom's types in place of `sync`.

mod atomic_slab;
mod combining_lock;
mod ring;
mod share;
mod sync;

pub(crate) use atomic_slab::AtomicSlab;
pub(crate) use combining_lock::CombiningLock;
pub(crate) use ring::{Cursor, Producer, Ring};
pub(crate) use share::{Share, Written};

/// A ring that never has a value, and is never dropped.
pub(crate) fn empty_ring<R, V>() -> std::ptr::NonNull<Ring<R, V>> {
    use crossbeam_utils::CachePadded;
    use sync::atomic::AtomicPtr;
    // A ring is only pointers, so its layout is the same whatever they point to.
    static EMPTY: Ring<(), ()> = Ring {
        published: CachePadded::new(AtomicPtr::new(std::ptr::null_mut())),
        retired: CachePadded::new(AtomicPtr::new(std::ptr::null_mut())),
        nodes: std::ptr::slice_from_raw_parts_mut(std::ptr::null_mut(), 0),
    };
    std::ptr::NonNull::from(&EMPTY).cast()
}
