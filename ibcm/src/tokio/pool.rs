//! Keeps slow calls off the executor. They run on the process's workers (`ibcm_sys::workers`), and
//! so do slow drops. Each function here starts work and returns a `Job`, the future of its result.

use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, Waker};

use ibcm_sys::{Mutex, workers};
use tokio::sync::oneshot;

use crate::{Error, ErrorKind, Result};

type Outcome<T> = Result<DropOnWorker<T>>;

/// Sends a job's result. One that nobody wants is dropped here, as a later job may need its port.
fn deliver<T: Send + 'static>(to: oneshot::Sender<Outcome<T>>, outcome: Result<T>) {
    if let Err(Ok(unwanted)) = to.send(outcome.map(DropOnWorker::new)) {
        drop(unwanted.into_inner());
    }
}

/// Has `work` done, whether or not the job is awaited.
pub(super) fn run<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Job<T> {
    let (sender, receiver) = oneshot::channel();
    workers::submit(move || deliver(sender, work()));
    Job(receiver)
}

/// Has `work` take a port, in order with all other work that takes or frees one. So a port can be
/// bound right after a drop.
pub(super) fn bind<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Job<T> {
    let (sender, receiver) = oneshot::channel();
    workers::submit_in_order(move || {
        if let Err(Ok(unwanted)) =
            sender.send(work().map(|bound| DropOnWorker { value: Some(bound), frees_port: true }))
        {
            drop(unwanted.into_inner());
        }
    });
    Job(receiver)
}

/// Has tokio's blocking pool do work in which the system waits: for a name server, or for a
/// neighbour's link address. That must not hold up the workers.
pub(super) fn wait_for<T: Send + 'static>(
    runtime: &tokio::runtime::Handle,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Job<T> {
    let (sender, receiver) = oneshot::channel();
    runtime.spawn_blocking(move || deliver(sender, work()));
    Job(receiver)
}

/// Has the workers poll one of the stack's futures, whose polls may be slow. Dropping the job drops
/// it.
pub(super) fn spawn<T: Send + 'static>(
    future: impl Future<Output = Result<T>> + Send + 'static,
) -> Job<T> {
    let (mut sender, receiver) = oneshot::channel();
    detach(async move {
        let mut future = pin!(future);
        let unless_dropped = poll_fn(|context| match sender.poll_closed(context) {
            Poll::Ready(()) => Poll::Ready(None),
            Poll::Pending => future.as_mut().poll(context).map(Some),
        });
        if let Some(outcome) = unless_dropped.await {
            deliver(sender, outcome);
        }
    });
    Job(receiver)
}

/// Has the workers poll a future to its end, whether or not the job is awaited.
pub(super) fn spawn_to_end<T: Send + 'static>(
    future: impl Future<Output = Result<T>> + Send + 'static,
) -> Job<T> {
    let (sender, receiver) = oneshot::channel();
    detach(async move { deliver(sender, future.await) });
    Job(receiver)
}

fn detach(future: impl Future<Output = ()> + Send + 'static) {
    Arc::new(Task { future: Mutex::new(Some(Box::pin(future))), is_queued: false.into() }).wake();
}

struct Task {
    future: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    is_queued: AtomicBool,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        if self.is_queued.swap(true, SeqCst) {
            return;
        }
        workers::submit(move || {
            let (mut slot, waker) = (self.future.lock(), Waker::from(self.clone()));
            self.is_queued.store(false, SeqCst);
            // It is out of its slot meanwhile, so that a panic drops it.
            if let Some(mut future) = slot.take()
                && future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending()
            {
                *slot = Some(future);
            }
        });
    }
}

pub(super) fn panicked() -> Error {
    Error::new(ErrorKind::Other, "a call on ibcm's pool has panicked")
}

/// The job that the callers of one method wait for, in turn.
pub(super) type Slot<T> = tokio::sync::Mutex<Option<Job<T>>>;

/// Awaits the job in a slot, where it stays if the future is dropped.
pub(super) async fn finish<T: Send + 'static>(slot: &mut Option<Job<T>>) -> Option<Outcome<T>> {
    let outcome = slot.as_mut()?.await;
    *slot = None;
    Some(outcome)
}

/// What a worker is making. If nobody takes it, a worker drops it.
pub(super) struct Job<T: Send + 'static>(oneshot::Receiver<Outcome<T>>);

impl<T: Send + 'static> Future for Job<T> {
    type Output = Outcome<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0)
            .poll(context)
            .map(|outcome| outcome.unwrap_or_else(|_| Err(panicked())))
    }
}

/// A value whose drop is slow, and so is left to one of ibcm's workers: a queue pair, a window,
/// registered memory or a stack.
#[derive(Debug)]
pub struct DropOnWorker<T: Send + 'static> {
    value: Option<T>,
    frees_port: bool,
}

impl<T: Send + 'static> DropOnWorker<T> {
    /// Wraps a value.
    pub fn new(value: T) -> Self {
        Self { value: Some(value), frees_port: false }
    }

    /// Unwraps it, so that it is dropped where you drop it.
    pub fn into_inner(mut self) -> T {
        self.value.take().expect("only this call and the drop take it")
    }

    pub(super) fn map<U: Send + 'static>(self, change: impl FnOnce(T) -> U) -> DropOnWorker<U> {
        DropOnWorker::new(change(self.into_inner()))
    }
}

impl<T: Send + 'static> DerefMut for DropOnWorker<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("it is taken only at the end")
    }
}

impl<T: Send + 'static> Deref for DropOnWorker<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it is taken only at the end")
    }
}

impl<T: Send + 'static> Drop for DropOnWorker<T> {
    fn drop(&mut self) {
        match self.value.take() {
            Some(value) if self.frees_port => workers::submit_in_order(move || drop(value)),
            Some(value) => workers::submit(move || drop(value)),
            None => {}
        }
    }
}
