//! How many threads a stack has. It is a program of its own, so that no other test adds any.

use std::fs;

use ibcm::Options;
use ibcm_tests::{TIMEOUT, connect, eventually, listen, options, soft};

/// How many threads have this name.
fn named(name: &str) -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let names = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok());
    names.filter(|own| own.trim() == name).count()
}

#[test]
fn an_idle_stack_has_one_thread_beside_its_soft_devices_and_a_busy_one_four_workers_at_most() {
    let before = ibcm_tests::usage::threads();
    let (client, server) = (soft(), soft());
    let options: Options = options().keepalive(TIMEOUT).pool(2);
    let listener = listen(&server, &options);
    let pairs: Vec<_> = (0..100).map(|_| connect(&client, &listener, &options)).collect();
    let (closing, idle) = pairs.split_at(50);
    for (near, _) in closing {
        near.disconnect();
        assert!(named("ibcm-worker") <= 4);
    }
    assert!(
        closing.iter().all(|(near, far)| near.wait_closed(TIMEOUT) && far.wait_closed(TIMEOUT))
    );

    // Two stacks, and the thread of each one's soft device.
    eventually(|| ibcm_tests::usage::threads() == before + 4);
    assert_eq!((named("ibcm"), named("ibcm-worker")), (2, 0));
    assert!(idle.iter().all(|(near, far)| near.is_open() && far.is_open()));
    drop((pairs, listener, client, server));
    eventually(|| ibcm_tests::usage::threads() == before);
}
