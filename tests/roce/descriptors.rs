//! Running out of descriptors fails one connect, and leaks nothing.

use std::fs::{self, File};
use std::time::Duration;
use std::{iter, thread};

use ibcm::{ErrorKind, Stack};
use ibcm_tests::options;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::{BARE, LINUX, RXE, eventually};
use crate::rping;

/// Our descriptors, and the device's objects of each kind.
fn in_use() -> (usize, String) {
    (fs::read_dir("/proc/self/fd").unwrap().count(), BARE.run("rdma resource show rxe0"))
}

fn take_all_but(spare: usize) -> Vec<File> {
    let limit = Rlimit { current: Some(128), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
    let mut ballast: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
    ballast.truncate(ballast.len() - spare);
    ballast
}

/// Tries with no descriptor to spare, then with one, and so on. Each descriptor that the attempt
/// opens therefore fails once.
fn starve<T>(attempt: impl Fn() -> ibcm::Result<T>) -> T {
    let before = in_use();
    for spare in 0..64 {
        let ballast = take_all_but(spare);
        let outcome = attempt();
        drop(ballast);
        match outcome {
            Ok(success) => {
                assert!(spare > 0, "it needed no descriptor");
                return success;
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::OutOfResources, "{spare} spare: {error}");
                assert!(error.to_string().contains("ulimit -n"), "{spare} spare: {error}");
            }
        }
        eventually("all is given back", || in_use() == before);
    }
    panic!("it never succeeded");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_running_stack_loses_only_that_connect() {
    BARE.enter(|| {
        let stack = Stack::on(RXE.name).unwrap();
        let [(_first, first), (_second, second)] = [(); 2].map(|()| rping::server(LINUX.v4, 64));
        let earlier = stack.connect_with(first, &options()).unwrap();
        let later = starve(|| stack.connect_with(second, &options()));
        rping::ping(&earlier, 64);
        rping::ping(&later, 64);
    });
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_first_connect_can_be_tried_again() {
    BARE.enter(|| {
        let (_server, address) = rping::server(LINUX.v4, 64);
        rping::ping(&starve(|| Stack::on(RXE.name)?.connect_with(address, &options())), 64);
    });
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_disconnect_needs_none() {
    BARE.enter(|| {
        let (mut server, address) = rping::server(LINUX.v4, 64);
        let connection = Stack::on(RXE.name).unwrap().connect_with(address, &options()).unwrap();
        rping::ping(&connection, 64);
        // For a second the stack trusts a next hop without looking it up.
        thread::sleep(Duration::from_secs(2));
        let _ballast = take_all_but(0);
        connection.close().unwrap();
        server.wait_for("server DISCONNECT EVENT");
    });
}
