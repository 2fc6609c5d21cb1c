//! Whole stacks on soft devices. They run twice: alone, and as clients of brokers.

mod allocations;
mod asynchronous;
mod asynchronous_datagrams;
mod asynchronous_queues;
mod asynchronous_streams;
mod beside_kernel;
mod connecting;
mod crowding;
mod datagrams;
mod dead_peers;
mod event_loops;
mod faults;
mod flooding;
mod ids;
mod isolation;
mod messages;
mod pipelining;
mod pools;
mod remedies;
mod rules;
mod situations;
mod stale;
mod storage;
mod stream_like_tcp;
mod streams;
mod wrap;

/// The shared helpers tell the two suites apart by the program's name.
#[test]
fn the_suite_has_the_form_of_host_that_it_is_for() {
    assert_eq!(ibcm_tests::is_brokered_suite(), crate::IS_BROKERED);
}
