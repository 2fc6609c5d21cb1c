//! What must hold across a `fork`, on any device. A test binary calls one of these at a time.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::process::parent_id;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, process, ptr, thread};

use ibcm::{Connection, Datagram, ErrorKind, Listener, Stack};

use crate::{TIMEOUT, connect, eventually, options};

/// Runs `body` in a child, which then ends with no teardown, and gives its process ID.
fn fork(body: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child runs only `body`, and glibc's allocator works there.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            libc::alarm(TIMEOUT.as_secs() as u32);
            // The test runner's capture of the output stays in the parent.
            let tell =
                |panic: &std::panic::PanicHookInfo<'_>| _ = writeln!(io::stderr(), "{panic}");
            std::panic::set_hook(Box::new(tell));
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        child
    }
}

#[track_caller]
fn in_child(body: impl FnOnce()) {
    let (child, mut status) = (fork(body), 0);
    // SAFETY: it writes one int.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the child's wait status");
}

/// What each open descriptor is, but for files that somebody is just reading.
fn descriptors() -> HashMap<PathBuf, PathBuf> {
    let numbers = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let all = numbers.filter_map(|number| Some((number.clone(), fs::read_link(number).ok()?)));
    all.filter(|(_, file)| !file.starts_with("/proc") && !file.starts_with("/sys")).collect()
}

/// Sends a message each way.
#[track_caller]
pub fn exchange((near, far): &(Connection, Connection)) {
    for (from, to) in [(near, far), (far, near)] {
        from.send(b"still here").unwrap();
        assert_eq!(to.recv_timeout(TIMEOUT).unwrap().unwrap(), b"still here");
    }
}

fn listen_at(stack: &Stack, port: u16) -> ibcm::Result<Listener> {
    stack.listen_with(SocketAddr::new(IpAddr::from([0; 4]), port), &options())
}

/// Listens, connects to that, and sends.
pub fn use_anew(stack: &Stack) {
    exchange(&connect(stack, &listen_at(stack, 0).unwrap(), &options()));
}

/// Forks `times` while threads are busy with a stack. Each child finds that stack dead and its
/// descriptors closed, drops it all, and runs `afterwards`. The parent notices nothing.
pub fn children_inherit_nothing(open: impl Fn() -> Stack, times: usize, afterwards: impl Fn()) {
    let before = descriptors();
    let stack = open();
    let (listener, channel) = (listen_at(&stack, 0).unwrap(), stack.event_channel());
    let (address, id) = (listener.addresses()[0], channel.create_id().unwrap());
    let pair = connect(&stack, &listener, &options());
    // A child finds this one half changed, so it is not dropped there. Safe code could not either.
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
            eventually(|| parent_id() != parent);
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

/// Children use a pool in which another thread was busy at the fork.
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
