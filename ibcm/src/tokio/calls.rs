//! An async connection's sends, writes, reads and atomic operations, in the order of their first
//! polls. A call is posted at once if it can be. If not, it joins a backlog that the driver task
//! posts.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};

use ibcm_datapath::{Buffer, Completion, Pool, QueuePair};
use ibcm_sys::workers;
use tokio::sync::Notify;

use super::buffers::CallBuffers;
use super::driver::Driven;
use super::link::{AsyncProtocol, Link, Running};
use crate::Result;
use crate::connection::copying::{Inbox, Operation, Tag, load};
use crate::connection::{Handshake, Protocol, Shared, View};
use crate::tracker::Tracker;

const DEFAULT_SEND_DEPTH: u32 = 64;

pub(super) struct Calls {
    pub inbox: Inbox,
    pub tracker: Tracker<Result<Buffer>>,
    /// The calls that wait for room or memory. The driver posts them, so that a future which is not
    /// being polled holds up no other.
    backlog: BTreeMap<u64, Unposted>,
    buffers: CallBuffers,
    is_growing: bool,
    /// The call for which no more memory could be had, so that it waits for a buffer to return.
    starved: Option<u64>,
}

#[derive(Default)]
pub(super) struct Waiters {
    /// Wakes one receiver at a time, which wakes the next if it leaves a message.
    pub arrival: Notify,
    /// For those who wait for the calls of others.
    pub completion: Notify,
}

struct Unposted {
    operation: Operation,
    bytes: Vec<u8>,
    length: usize,
}

impl Calls {
    pub fn open(handshake: &mut Handshake) -> Result<Shared<Self>> {
        let (queues, inbox) = Inbox::open(handshake, DEFAULT_SEND_DEPTH)?;
        let (tracker, backlog, buffers, is_growing, starved) = Default::default();
        let this = Self { inbox, tracker, backlog, buffers, is_growing, starved };
        Ok(Shared::new(queues, this))
    }

    fn post_backlog(&mut self, link: &Running<Self>, queue_pair: &mut QueuePair<Tag>) {
        while let Some(first) = self.backlog.first_entry().filter(|_| queue_pair.send_room() > 0) {
            let Some(buffer) = self.buffers.take(first.get().length) else {
                let (number, length) = (*first.key(), first.get().length);
                return self.grow(link, number, length, queue_pair.send_room());
            };
            let (number, Unposted { operation, bytes, length }) = first.remove_entry();
            let post = || operation.post(queue_pair, load(buffer, &bytes, length)?, number);
            if let Err(error) = self.tracker.post(number, post) {
                self.tracker.end(number, Err(error));
            }
        }
    }

    /// Has a worker register more buffers, starting with one for the call with this number.
    fn grow(&mut self, link: &Running<Self>, number: u64, length: usize, room: usize) {
        if self.starved == Some(number) || std::mem::replace(&mut self.is_growing, true) {
            return;
        }
        let (count, size) = self.buffers.growth(length, self.backlog.len().min(room));
        let register = move |link: &Link<Self>| {
            Ok(link.connection.domain().pool(count, size)?.without_clearing())
        };
        let shared = link.clone();
        let job = Box::new(move || {
            let made = register(&shared);
            shared.queues.change(|calls| calls.grown(number, length, made));
            shared.bell().ring();
        });
        // The job cannot run on this thread, which has the lock that it needs.
        if workers::try_submit(job).is_err() {
            self.grown(number, length, register(link));
            link.bell().ring();
        }
    }

    fn grown(&mut self, number: u64, length: usize, made: Result<Pool>) {
        self.is_growing = false;
        match made {
            Ok(pool) => self.buffers.add(pool),
            Err(_) if self.buffers.has_size_for(length) => self.starved = Some(number),
            Err(error) if self.backlog.remove(&number).is_some() => {
                self.tracker.end(number, Err(error))
            }
            Err(_) => {}
        }
    }

    fn trim_if_idle(&mut self) {
        if self.tracker.is_empty() {
            self.buffers.trim();
        }
    }
}

impl Protocol for Calls {
    type Tag = Tag;

    fn absorb(&mut self, completion: Completion<Tag>) -> Result<()> {
        if let Some((number, buffer)) = self.inbox.absorb(completion) {
            self.tracker.complete(number, Ok(buffer));
        }
        Ok(())
    }
}

impl AsyncProtocol for Calls {
    type Waiters = Waiters;

    fn advance(link: &Running<Self>, view: View<'_, Self>, woken: &mut Vec<Waker>) -> Result<()> {
        let this = view.protocol;
        if view.can_send {
            this.post_backlog(link, view.queue_pair);
        }
        this.inbox.free_receives(view.queue_pair, view.is_sound);
        this.trim_if_idle();
        woken.append(&mut this.tracker.woken);
        if !this.inbox.is_empty() {
            link.waiters.arrival.notify_one();
        }
        link.waiters.completion.notify_waiters();
        Ok(())
    }

    fn wake_all(link: &Link<Self>) {
        let wakers = link.queues.change(|this| this.tracker.take_wakers());
        wakers.into_iter().for_each(Waker::wake);
        link.waiters.arrival.notify_waiters();
        link.waiters.completion.notify_waiters();
    }
}

/// A future's place among the calls. Dropping it withdraws a call that is not posted yet, and
/// leaves one that is to the queue.
struct PendingCall<'a>(&'a Running<Calls>, u64);

impl Drop for PendingCall<'_> {
    fn drop(&mut self) {
        let Self(link, number) = *self;
        let (_waker, was_in_the_way) = link.queues.change(|this| {
            let was_first = this.backlog.first_key_value().is_some_and(|(&at, _)| at == number);
            this.backlog.remove(&number);
            let waker = this.tracker.forget(number);
            this.trim_if_idle();
            // It may have had the buffer that another waits for.
            let next = this.backlog.first_key_value().map(|(&next, _)| next);
            (waker, next.is_some() && (was_first || next == this.starved))
        });
        if was_in_the_way {
            link.bell().ring();
        }
    }
}

/// Performs an operation that carries `bytes`, or one that fills `answer`.
pub(super) async fn perform(
    link: &Running<Calls>,
    operation: Operation,
    bytes: &[u8],
    answer: &mut [u8],
) -> Result<()> {
    operation.require_agreed(&link.connection.control)?;
    let Some(number) = link.attempt(|view| enter(link, view, operation, bytes, answer.len()))?
    else {
        unreachable!("a call is always entered")
    };
    let _pending = PendingCall(link, number);
    poll_fn(|context| {
        let ended = link.attempt(|view| {
            let outcome = view.protocol.tracker.take(number, Some(context.waker()));
            let Some(buffer) = outcome.transpose()? else { return Ok(None) };
            answer.copy_from_slice(&buffer[..answer.len()]);
            Ok(Some(()))
        });
        ended.transpose().map_or(Poll::Pending, Poll::Ready)
    })
    .await
}

/// Posts a call, or puts it in the backlog, and gives its number.
fn enter(
    link: &Running<Calls>,
    view: View<'_, Calls>,
    operation: Operation,
    bytes: &[u8],
    answer: usize,
) -> Result<Option<u64>> {
    let (this, length) = (view.protocol, bytes.len().max(answer));
    let number = this.tracker.begin();
    let is_next = view.can_send && this.backlog.is_empty() && view.queue_pair.send_room() > 0;
    if let Some(buffer) = is_next.then(|| this.buffers.take(length)).flatten() {
        let post = || operation.post(view.queue_pair, load(buffer, bytes, length)?, number);
        this.tracker.post(number, post).inspect_err(|_| _ = this.tracker.forget(number))?;
    } else {
        this.backlog.insert(number, Unposted { operation, bytes: bytes.to_vec(), length });
        if is_next {
            this.grow(link, number, length, 1);
        }
    }
    Ok(Some(number))
}
