//! Posting and polling allocate nothing. A global allocator counts the test thread's allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use super::datagrams::{DatagramFixture, datagram_fixture, destination};
use crate::HEADER_ROOM;
use crate::backend::{WorkCompletion, completion_flag};

thread_local! {
    static WATCHED: Cell<*const super::Mock> = const { Cell::new(std::ptr::null()) };
    static COUNT: Cell<usize> = const { Cell::new(0) };
}

/// Counts what a thread allocates outside the mock that it watches.
struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: a mock that is watched is never freed.
        if unsafe { WATCHED.get().as_ref() }.is_some_and(|mock| !mock.0.is_locked()) {
            COUNT.set(COUNT.get() + 1);
        }
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn datagrams_are_posted_and_polled_without_allocating() {
    static KEPT: std::sync::OnceLock<std::sync::Arc<super::Mock>> = std::sync::OnceLock::new();
    let DatagramFixture { mock, pool, mut completions, mut queue_pair } = datagram_fixture(false);
    let to = destination(pool.domain());
    WATCHED.set(&**KEPT.get_or_init(|| mock.clone()));
    for _ in 0..20 {
        queue_pair.post_recv(pool.take().unwrap(), 0).unwrap();
        queue_pair.send(pool.take().unwrap(), &to, Some(1), 1).unwrap();
        mock.state().finish_sends();
        let work = WorkCompletion { flags: completion_flag::GLOBAL_HEADER, ..Default::default() };
        mock.state().deliver(&[0x60; HEADER_ROOM], work);
        assert_eq!(completions.poll().count(), 2);
    }
    assert_eq!(COUNT.get(), 0);
    std::hint::black_box(Box::new(0));
    assert_eq!(COUNT.get(), 1, "the count sees an allocation");
}

#[test]
fn parts_and_frozen_buffers_are_posted_and_polled_without_allocating() {
    static KEPT: std::sync::OnceLock<std::sync::Arc<super::Mock>> = std::sync::OnceLock::new();
    let super::Fixture { mock, pool, mut completions, mut queue_pair, .. } = super::fixture(4);
    let mut buffer = pool.take().unwrap();
    let (frozen, mut part) = (buffer.split_off(8).unwrap().freeze(), Some(buffer));
    WATCHED.set(&**KEPT.get_or_init(|| mock.clone()));
    for _ in 0..20 {
        let mut batch = queue_pair.batch();
        batch.send_frozen((), &frozen.slice(1..).unwrap(), 0).unwrap();
        batch.send(part.take().unwrap(), 1).unwrap();
        batch.submit().unwrap();
        mock.state().finish_sends();
        part = completions.poll().last().unwrap().take_buffer();
    }
    assert_eq!(COUNT.get(), 0);
}
