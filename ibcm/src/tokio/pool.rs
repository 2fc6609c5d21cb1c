//! The threads that keep slow calls off the executor.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use crossbeam_channel::{Receiver, Sender, unbounded};
use ibcm_sys::{Mutex, PerProcess};
use tokio::sync::oneshot;

use crate::{Error, ErrorKind, Result};

type Work = Box<dyn FnOnce() + Send>;

/// Work that waits for one thing must not hold up work that does not.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    /// Calls to the device and the broker.
    Verbs,
    /// Taking and freeing ports, in order, so that one can be bound right after a drop.
    Ports,
    /// Calls in which the system waits: for a name server, or for a neighbour's link address.
    Lookups,
}

const THREADS: [(&str, usize); 3] = [("ibcm-verbs", 4), ("ibcm-ports", 1), ("ibcm-lookups", 3)];

struct Queue {
    sender: Sender<Work>,
    receiver: Receiver<Work>,
    threads: Mutex<usize>,
}

fn queues() -> &'static [Queue; 3] {
    static QUEUES: PerProcess<[Queue; 3]> = PerProcess::new();
    QUEUES.get_or_init(|| {
        THREADS.map(|_| {
            let (sender, receiver) = unbounded();
            Queue { sender, receiver, threads: Mutex::new(0) }
        })
    })
}

/// Starts the threads that this process does not have yet.
pub(super) fn start() -> Result<()> {
    for (queue, (name, count)) in queues().iter().zip(THREADS) {
        let mut threads = queue.threads.lock();
        while *threads < count {
            ibcm_sys::spawn(name, || {
                queue.receiver.iter().for_each(|work| _ = catch_unwind(AssertUnwindSafe(work)));
            })?;
            *threads += 1;
        }
    }
    Ok(())
}

impl Lane {
    /// Has `work` done, with nobody waiting for it.
    pub fn submit(self, work: impl FnOnce() + Send + 'static) {
        let _the_receiver_is_static = queues()[self as usize].sender.send(Box::new(work));
    }

    /// Has `work` done, whether or not the job is awaited.
    pub fn run<T: Send + 'static>(
        self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Job<T> {
        let (sender, receiver) = oneshot::channel();
        // The first job of a child of `fork` may be about something inherited.
        match start() {
            Ok(()) => self.submit(move || {
                // Here, and not behind the jobs that have come since: one may want its port.
                if let Err(Ok(unwanted)) = sender.send(work().map(|made| self.keep(made))) {
                    drop(unwanted.into_inner());
                }
            }),
            Err(error) => _ = sender.send(Err(error)),
        }
        Job(receiver)
    }

    /// Wraps something whose drop is slow.
    pub fn keep<T: Send + 'static>(self, value: T) -> Kept<T> {
        Kept(Some(value), self)
    }
}

/// What the pool is making. If nobody takes it, the pool drops it.
pub(super) struct Job<T: Send + 'static>(oneshot::Receiver<Result<Kept<T>>>);

impl<T: Send + 'static> Future for Job<T> {
    type Output = Result<Kept<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let panicked = |_| Err(Error::new(ErrorKind::Other, "a call on ibcm's pool has panicked"));
        Pin::new(&mut self.0).poll(context).map(|outcome| outcome.unwrap_or_else(panicked))
    }
}

/// A value that is dropped on the pool.
pub(super) struct Kept<T: Send + 'static>(Option<T>, Lane);

impl<T: Send + 'static> Kept<T> {
    /// For the pool's own threads, and for values whose drop is quick.
    pub fn into_inner(mut self) -> T {
        self.0.take().expect("only this call and the drop take it")
    }

    pub fn map<U: Send + 'static>(self, change: impl FnOnce(T) -> U) -> Kept<U> {
        self.1.keep(change(self.into_inner()))
    }
}

impl<T: Send + 'static> Deref for Kept<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only at the end")
    }
}

impl<T: Send + 'static> Drop for Kept<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            self.1.submit(move || drop(value));
        }
    }
}
