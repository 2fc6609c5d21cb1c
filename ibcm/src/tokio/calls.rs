//! A connection's sends, writes, reads and atomic operations, in the order of their first polls.

use std::collections::{BTreeMap, HashMap};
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

const DEFAULT_SEND_DEPTH: u32 = 64;

pub(super) struct Calls {
    pub inbox: Inbox,
    /// Has an entry for each call whose future lives.
    calls: HashMap<u64, Call>,
    /// Those that wait for room or memory. The driver posts them, so that a future which is not
    /// being polled holds up no other.
    backlog: BTreeMap<u64, Unposted>,
    last_number: u64,
    woken: Vec<Waker>,
    buffers: CallBuffers,
    is_growing: bool,
    /// The call for which no more memory could be had, so that it waits for a buffer to return.
    starved: Option<u64>,
}

#[derive(Default)]
struct Call {
    waker: Option<Waker>,
    outcome: Option<Result<Buffer>>,
}

struct Unposted {
    operation: Operation,
    bytes: Vec<u8>,
    length: usize,
}

impl Calls {
    pub fn open(handshake: &mut Handshake) -> Result<Shared<Self>> {
        let (queues, inbox) = Inbox::open(handshake, DEFAULT_SEND_DEPTH)?;
        let (calls, backlog, last_number, woken, buffers, is_growing, starved) = Default::default();
        let this = Self { inbox, calls, backlog, last_number, woken, buffers, is_growing, starved };
        Ok(Shared::new(queues, this))
    }

    fn end(&mut self, number: u64, outcome: Result<Buffer>) {
        if let Some(call) = self.calls.get_mut(&number) {
            call.outcome = Some(outcome);
            self.woken.extend(call.waker.take());
        }
    }

    fn post_backlog(&mut self, link: &Running<Self>, queue_pair: &mut QueuePair<Tag>) {
        while let Some(first) = self.backlog.first_entry().filter(|_| queue_pair.send_room() > 0) {
            let Some(buffer) = self.buffers.take(first.get().length) else {
                let (number, length) = (*first.key(), first.get().length);
                return self.grow(link, number, length, queue_pair.send_room());
            };
            let (number, Unposted { operation, bytes, length }) = first.remove_entry();
            load(buffer, &bytes, length)
                .and_then(|buffer| operation.post(queue_pair, buffer, number))
                .unwrap_or_else(|error| self.end(number, Err(error)));
        }
    }

    /// Has the pool register memory, for the call with this number first of all.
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
            shared.connection.queues.change(|calls| calls.grown(number, length, made));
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
            Err(error) if self.backlog.remove(&number).is_some() => self.end(number, Err(error)),
            Err(_) => {}
        }
    }

    fn trim_if_idle(&mut self) {
        if self.calls.is_empty() {
            self.buffers.trim();
        }
    }
}

impl Protocol for Calls {
    type Tag = Tag;

    fn absorb(&mut self, completion: Completion<Tag>) -> Result<()> {
        if let Some((number, buffer)) = self.inbox.absorb(completion) {
            self.end(number, Ok(buffer));
        }
        Ok(())
    }
}

impl AsyncProtocol for Calls {
    /// Wakes one receiver at a time, which wakes the next if it leaves a message.
    type Waiters = Notify;

    fn advance(link: &Running<Self>, view: View<'_, Self>, woken: &mut Vec<Waker>) -> Result<()> {
        let this = view.protocol;
        if view.can_send {
            this.post_backlog(link, view.queue_pair);
        }
        this.inbox.free_receives(view.queue_pair, view.is_sound);
        this.trim_if_idle();
        woken.append(&mut this.woken);
        if !this.inbox.is_empty() {
            link.waiters.notify_one();
        }
        Ok(())
    }

    fn wake_all(link: &Link<Self>) {
        let wakers: Vec<Waker> = link.connection.queues.change(|this| {
            let waiting = this.calls.values_mut().filter_map(|call| call.waker.take());
            waiting.chain(this.woken.drain(..)).collect()
        });
        wakers.into_iter().for_each(Waker::wake);
        link.waiters.notify_waiters();
    }
}

/// A future's place among the calls. Dropping it withdraws a call that is not posted yet, and
/// leaves one that is to the queue.
struct PendingCall<'a>(&'a Running<Calls>, u64);

impl Drop for PendingCall<'_> {
    fn drop(&mut self) {
        let Self(link, number) = *self;
        let (_waker, was_in_the_way) = link.connection.queues.change(|this| {
            let was_first = this.backlog.first_key_value().is_some_and(|(&at, _)| at == number);
            this.backlog.remove(&number);
            let waker = this.calls.remove(&number).and_then(|call| call.waker);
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
            let call = view.protocol.calls.entry(number).or_default();
            let Some(buffer) = call.outcome.take().transpose()? else {
                call.waker = Some(context.waker().clone());
                return Ok(None);
            };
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
    this.last_number += 1;
    let number = this.last_number;
    let is_next = view.can_send && this.backlog.is_empty() && view.queue_pair.send_room() > 0;
    if let Some(buffer) = is_next.then(|| this.buffers.take(length)).flatten() {
        operation.post(view.queue_pair, load(buffer, bytes, length)?, number)?;
        this.calls.insert(number, Call::default());
    } else {
        this.calls.insert(number, Call::default());
        this.backlog.insert(number, Unposted { operation, bytes: bytes.to_vec(), length });
        if is_next {
            this.grow(link, number, length, 1);
        }
    }
    Ok(Some(number))
}
