//! Checks of what must hold across a `fork`, on any device.
//!
//! `tests/fork` runs them on soft devices, and `tests/roce/forks.rs` on rxe. They fork and inspect
//! the whole process, so a test binary must run only one at a time.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, process, ptr, thread};

use ibcm::{Datagram, ErrorKind, Listener, Options, Stack};

use crate::{TIMEOUT, connect, eventually, exchange};

/// Runs `body` in a child, which then ends with no teardown, and gives its process ID.
fn fork(body: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child runs only `body`, and glibc's allocator works there.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            libc::alarm(TIMEOUT.as_secs() as u32);
            // The parent would never see output that the test runner captures in the child, so a
            // panic writes straight to standard error.
            let tell =
                |panic: &std::panic::PanicHookInfo<'_>| _ = writeln!(io::stderr(), "{panic}");
            std::panic::set_hook(Box::new(tell));
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        child
    }
}

/// Runs `body` in a child, waits for it, and asserts that it succeeded.
#[track_caller]
fn in_child(body: impl FnOnce()) {
    let (child, mut status) = (fork(body), 0);
    // SAFETY: it writes one int.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the child's wait status");
}

/// Maps each open descriptor to its target. Files in `/proc` and `/sys` are left out, because they
/// are open only while they are read.
fn descriptors() -> HashMap<PathBuf, PathBuf> {
    let numbers = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let all = numbers.filter_map(|number| Some((number.clone(), fs::read_link(number).ok()?)));
    all.filter(|(_, file)| !file.starts_with("/proc") && !file.starts_with("/sys")).collect()
}

/// With no resends, the count of MADs shows when the handshakes are over.
fn options() -> Options {
    crate::options().early_resends(false)
}

fn listen_at(stack: &Stack, port: u16) -> ibcm::Result<Listener> {
    stack.listen_with(SocketAddr::new(IpAddr::from([0; 4]), port), &options())
}

/// Checks that a stack works: it listens, connects to itself, and sends a message each way.
pub fn use_anew(stack: &Stack) {
    exchange(&connect(stack, &listen_at(stack, 0).unwrap(), &options()));
}

/// Forks `times` times while other threads use a stack. Each child checks that calls on the
/// inherited stack fail and that its descriptors are closed, drops it, and runs `afterwards`. The
/// parent then checks that its own connections are undisturbed.
pub fn children_inherit_nothing(open: impl Fn() -> Stack, times: usize, afterwards: impl Fn()) {
    let before = descriptors();
    let stack = open();
    let (listener, channel) = (listen_at(&stack, 0).unwrap(), stack.event_channel());
    let (address, id) = (listener.addresses()[0], channel.create_id().unwrap());
    let pair = connect(&stack, &listener, &options());
    // Another thread is using this connection at the fork, so the child does not drop it. Safe code
    // could not drop it either, because it is borrowed.
    let busy = connect(&stack, &listener, &options());
    let socket = Datagram::bind(&stack, address.with_port(0)).unwrap();
    channel.descriptor().unwrap();
    let all = (stack, listener, channel, id, pair, socket);
    let (stack, listener, channel, id, pair, socket) = &all;
    // The RTUs may still be on their way.
    eventually(|| stack.counters().mads.received >= 6);
    let (ours, counters) = (descriptors(), stack.counters());
    assert!(ours.len() > before.len());

    let child = || {
        let failures = [
            busy.0.send(b"from the child").err(),
            busy.1.recv().err(),
            listener.accept().err(),
            channel.next_event().err(),
            channel.create_id().err(),
            id.resolve_address(address, TIMEOUT).err(),
            socket.recv_from(&mut [0]).err(),
            socket.send_to(b"from the child", address).err(),
            stack.connect(address).err(),
            listen_at(stack, 0).err(),
        ];
        for (place, failure) in failures.into_iter().enumerate() {
            let error = failure.unwrap_or_else(|| panic!("call {place} has succeeded"));
            assert_eq!(error.kind(), ErrorKind::Stopped, "call {place}: {error}");
            assert!(error.to_string().contains("inherited through fork"), "{error}");
        }
        assert!(stack.is_inherited() && !busy.0.is_open());
        let mut kept = descriptors();
        kept.retain(|number, file| ours.get(number) == Some(file) && !before.contains_key(number));
        assert_eq!(kept, HashMap::new());
        busy.0.disconnect();
        stack.shut_down();
        // SAFETY: the threads that borrow it are not in this process, which never drops it again.
        // They changed only the stack's shared state, which a child leaves alone.
        drop(unsafe { ptr::read(&all) });
        afterwards();
    };
    let chores: [&(dyn Fn() + Sync); 3] = [
        &|| exchange(&busy),
        &|| channel.create_id().unwrap().bind(address.with_port(0)).unwrap(),
        &|| _ = stack.counters(),
    ];
    let (is_over, started) = (AtomicBool::new(false), Barrier::new(chores.len() + 1));
    let outcome = thread::scope(|scope| {
        for chore in chores {
            scope.spawn(|| {
                started.wait();
                while !is_over.load(Relaxed) {
                    chore();
                    thread::yield_now();
                }
            });
        }
        started.wait();
        let outcome = catch_unwind(AssertUnwindSafe(|| (0..times).for_each(|_| in_child(child))));
        is_over.store(true, Relaxed);
        outcome
    });
    outcome.unwrap();

    exchange(pair);
    exchange(&busy);
    assert_eq!(format!("{:?}", stack.counters()), format!("{counters:?}"), "a MAD has moved");
    exchange(&connect(stack, listener, &options()));
}

/// A process listens, forks and exits. Its child then listens on the same port, and connects.
pub fn a_daemon_takes_over(open: impl Fn() -> Stack) {
    let (mut report, mut reporter) = io::pipe().unwrap();
    in_child(move || {
        let (inherited, parent) = (listen_at(&open(), 0).unwrap(), process::id());
        fork(|| {
            // Until the parent has been reaped, one of its threads may still have the device open.
            eventually(|| !PathBuf::from(format!("/proc/{parent}")).exists());
            let (stack, port) = (open(), inherited.local_address().port());
            // A broker takes a moment to notice the exit.
            eventually(|| listen_at(&stack, port).is_ok());
            exchange(&connect(&stack, &listen_at(&stack, port).unwrap(), &options()));
            drop(stack);
            reporter.write_all(b"served").unwrap();
        });
        std::mem::forget(inherited);
    });
    let mut said = String::new();
    report.read_to_string(&mut said).unwrap();
    assert_eq!(said, "served");
}

/// Forks while another thread uses a buffer pool. In the child, dropping a buffer must not block,
/// and taking one must fail.
pub fn a_busy_pool_holds_no_child_up(stack: &Stack) {
    let pool = stack.domain(stack.addresses()[0]).unwrap().pool(4, 64).unwrap();
    let is_over = AtomicBool::new(false);
    let forks = || {
        for _ in 0..100 {
            let own = pool.take().unwrap();
            in_child(|| {
                drop(own);
                assert!(pool.take().unwrap_err().to_string().contains("fork"));
            });
        }
    };
    let outcome = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                drop(pool.take());
            }
        });
        let outcome = catch_unwind(AssertUnwindSafe(forks));
        is_over.store(true, Relaxed);
        outcome
    });
    outcome.unwrap();
}
