//! What the `Poster`s of one queue pair share, and the work that one of them does for all.
//!
//! Each poster pushes its requests to one queue of submissions. Whichever thread gets the combining
//! lock posts them all, polls, and puts each completion in the inbox of its poster.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::sync::Unparker;

use super::{Batch, Operation, QueuePair, Refused};
use crate::lock_free::CombiningLock;
use crate::{Bell, Buffers, Completion, CompletionQueue, Kind, WcStatus};

pub(super) const NO_POSTER: usize = usize::MAX;

pub(super) struct Submission<T> {
    /// Which poster it came from.
    pub index: usize,
    pub operation: Operation,
    pub buffers: Buffers,
    pub tag: T,
}

/// One poster's completions, and the way to wake it. The inbox cannot overflow, as it is as large
/// as the poster's share of the queues.
pub(super) struct PosterState<T> {
    pub inbox: ArrayQueue<Completion<T>>,
    pub unparker: Unparker,
}

pub(super) struct Combiner<T> {
    pub submissions: ArrayQueue<Submission<T>>,
    pub posters: Box<[PosterState<T>]>,
    pub bell: Bell,
    /// The index of the poster that sleeps on the completion channel for all, or `NO_POSTER`.
    pub channel_waiter: AtomicUsize,
    /// Whether the lock's holder should poll. It polls only on request, so that the posts of other
    /// threads can keep it busy for no more than the queue's depth.
    pub poll_wanted: AtomicBool,
    pub queues: CombiningLock<Queues<T>>,
}

pub(super) struct Queues<T> {
    pub queue_pair: QueuePair<T>,
    pub completions: CompletionQueue<T>,
    /// Who posted each outstanding send, and each receive. They complete in this order.
    pub posted_by: [VecDeque<(usize, Kind)>; 2],
}

impl<T> Combiner<T> {
    /// Posts every submission with one doorbell, and hands out completions. `worker` is the index
    /// of the calling poster.
    pub fn work(&self, queues: &mut Queues<T>, worker: usize) {
        let Queues { queue_pair, completions, posted_by: [senders, receivers] } = queues;
        let qpn = queue_pair.number();
        let refuse = |(index, kind), buffers, tag| {
            let failed = Completion::new(tag, kind, qpn, buffers, Err(WcStatus::LocalOperation));
            self.deliver(index, failed, worker);
        };
        while let Some(Submission { index, operation, buffers, tag }) = self.submissions.pop() {
            let (posted, order) = match operation {
                Operation::Receive => (queue_pair.post_recv(buffers, tag), &mut *receivers),
                _ => (stage(queue_pair, operation, buffers, tag), &mut *senders),
            };
            match posted {
                Ok(()) => order.push_back((index, operation.kind())),
                Err(Refused { buffers, tag, .. }) => {
                    refuse((index, operation.kind()), buffers, tag)
                }
            }
        }
        if let Err(unsubmitted) = queue_pair.batch().submit() {
            let newest = senders.drain(senders.len() - unsubmitted.requests.len()..);
            for (poster, (buffers, tag)) in newest.zip(unsubmitted.requests) {
                refuse(poster, buffers, tag);
            }
        }
        if self.poll_wanted.swap(false, SeqCst) {
            for done in completions.poll() {
                let order = if done.kind.is_receive() { &mut *receivers } else { &mut *senders };
                let (index, _) = order.pop_front().expect("every request has a poster");
                self.deliver(index, done, worker);
            }
        }
    }

    fn deliver(&self, index: usize, done: Completion<T>, worker: usize) {
        // The inbox has room for its poster's whole share.
        let _ = self.posters[index].inbox.push(done);
        if index != worker {
            // This pairs with the fence in `Poster::sleep`: either that thread sees the completion,
            // or this one sees that it waits on the channel.
            fence(SeqCst);
            if self.channel_waiter.load(SeqCst) == index {
                self.bell.ring()
            } else {
                self.posters[index].unparker.unpark()
            }
        }
    }
}

/// Adds to the next batch, without its doorbell.
fn stage<T>(
    queue_pair: &mut QueuePair<T>,
    operation: Operation,
    mut buffers: Buffers,
    tag: T,
) -> Result<(), Refused<T>> {
    let mut batch = std::mem::ManuallyDrop::new(Batch(&mut queue_pair.sends));
    let mut operand = || buffers.pop().expect("the poster has checked that there is one");
    match operation {
        Operation::FetchAdd(at, addend) => _ = batch.fetch_add(operand(), at, addend, tag)?,
        Operation::CompareSwap { at, expected, new } => {
            _ = batch.compare_swap(operand(), at, expected, new, tag)?
        }
        Operation::Send | Operation::Receive => _ = batch.send(buffers, tag)?,
        Operation::SendWithImmediate(value) => _ = batch.send(buffers, tag)?.immediate(value),
        Operation::SendAndInvalidate(key) => _ = batch.send_and_invalidate(buffers, key, tag)?,
        Operation::Write(to) => _ = batch.write(buffers, to, tag)?,
        Operation::WriteWithImmediate(to, value) => {
            _ = batch.write(buffers, to, tag)?.immediate(value)
        }
        Operation::Read(from) => _ = batch.read(buffers, from, tag)?,
    }
    Ok(())
}
