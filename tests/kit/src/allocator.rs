//! An allocator that counts each thread's allocations, for tests that a path allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

/// A test program that calls [`allocations`] makes this its `#[global_allocator]`.
pub struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// How often this thread has allocated so far. It panics unless [`Counting`] is the global
/// allocator, because the count would stay at 0 and every test would pass.
pub fn allocations() -> usize {
    let count = ALLOCATIONS.get();
    drop(std::hint::black_box(Box::new(0_u8)));
    assert_eq!(ALLOCATIONS.replace(count), count + 1, "`Counting` is not the global allocator");
    count
}
