//! Windows that are still bound hold up nothing, and leave nothing behind.

use std::any::Any;
use std::thread;

use ibcm::datapath::{CompletionQueue, Kind, QueuePair};
use ibcm::{Access, Listener, QueueSizes, Stack};
use ibcm_tests::{TIMEOUT, both, listen, options};

use crate::harness::{BARE, RXE, eventually, is_entered};

/// rxe waits for an object that is still in use, and warns when it gives up.
const STALLS: &str = "WARNING: CPU";
/// This pattern also matches rxe's refusal to destroy an object.
const STALLS_OR_REFUSALS: &str = "WARNING: CPU|rxe_(dereg|destroy|dealloc)";

/// The device's objects, and these lines of the kernel's log.
fn traces(lines: &str) -> String {
    BARE.run(format!("rdma resource show rxe0; dmesg | sed -En '/{lines}/p'"))
}

/// The parts of a connection with a bound window and a loan, and its other end.
fn parts(stack: &Stack, listener: &Listener) -> (Vec<Box<dyn Any>>, impl Any + use<>) {
    let route = stack.route(listener.addresses()[0], &options()).unwrap();
    let (domain, sizes) = (route.domain().clone(), QueueSizes::default().loans(1));
    let mut completions = CompletionQueue::new(domain.device(), sizes.completions()).unwrap();
    let mut queue_pair = QueuePair::new(&domain, &mut completions, &sizes).unwrap();
    let (connection, peer) = both(
        || route.adopt(queue_pair.control()).unwrap().connect().unwrap(),
        || listener.accept_timeout(TIMEOUT).unwrap(),
    );
    let memory = domain.expose(64, Access::empty()).unwrap();
    let mut window = queue_pair.window(&memory).unwrap();
    let mut batch = queue_pair.batch();
    batch.lend(domain.buffer(64).unwrap(), Access::REMOTE_WRITE, ()).unwrap();
    batch.bind(&mut window, 0..64, Access::REMOTE_WRITE, ()).unwrap();
    batch.submit().unwrap();
    assert!(completions.wait(TIMEOUT).unwrap());
    let done = completions.poll().next().unwrap();
    assert_eq!((done.kind, done.status), (Kind::Bind, Ok(())));
    let parts: [Box<dyn Any>; 5] = [
        Box::new(connection),
        Box::new(queue_pair),
        Box::new(completions),
        Box::new(window),
        Box::new(memory),
    ];
    (parts.into(), peer)
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn parts_may_be_dropped_in_any_order() {
    BARE.enter(|| {
        let stack = Stack::on(RXE.name).unwrap();
        let (listener, _domain) = (listen(&stack, &options()), stack.domain(RXE.ip).unwrap());
        let before = traces(STALLS_OR_REFUSALS);
        for mut order in 0..5 * 4 * 3 * 2 {
            let (mut parts, _peer) = parts(&stack, &listener);
            for left in (1..=parts.len()).rev() {
                drop(parts.remove(order % left));
                order /= left;
            }
        }
        eventually("all is given back", || traces(STALLS_OR_REFUSALS) == before);
    });
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_killed_process_leaves_nothing() {
    if is_entered() {
        let stack = Stack::on(RXE.name).unwrap();
        let _parts = parts(&stack, &listen(&stack, &options()));
        println!("the windows are bound");
        return thread::sleep(TIMEOUT);
    }
    let before = traces(STALLS);
    let mut holder = BARE.start_test("");
    holder.wait_for("the windows are bound");
    assert_ne!(traces(STALLS), before);
    drop(holder);
    eventually("all is given back", || traces(STALLS) == before);
}
