//! What the posters of one queue pair share, and the work that one of them does for all.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::sync::Unparker;

use super::{Batch, Operation, QueuePair, Refused};
use crate::lock_free::Baton;
use crate::{Bell, Buffers, Completion, CompletionQueue, Kind, WcStatus};

pub(super) const NOBODY: usize = usize::MAX;

pub(super) struct Job<T> {
    pub seat: usize,
    pub operation: Operation,
    pub buffers: Buffers,
    pub tag: T,
}

/// One poster's completions. Its share of the queues bounds them.
pub(super) struct Seat<T> {
    pub inbox: ArrayQueue<Completion<T>>,
    pub sleeper: Unparker,
}

pub(super) struct Relay<T> {
    pub jobs: ArrayQueue<Job<T>>,
    pub seats: Box<[Seat<T>]>,
    pub bell: Bell,
    /// The seat that sleeps on the bell, for all.
    pub watcher: AtomicUsize,
    /// So that posts alone keep the baton's holder busy for no more than the queue's depth.
    pub poll_wanted: AtomicBool,
    pub baton: Baton<Queues<T>>,
}

pub(super) struct Queues<T> {
    pub queue_pair: QueuePair<T>,
    pub completions: CompletionQueue<T>,
    /// Who posted each outstanding send, and each receive. They complete in this order.
    pub posters: [VecDeque<(usize, Kind)>; 2],
}

impl<T> Relay<T> {
    /// Posts every job with one doorbell, and hands out completions. `worker` is the caller's seat.
    pub fn work(&self, queues: &mut Queues<T>, worker: usize) {
        let Queues { queue_pair, completions, posters: [senders, receivers] } = queues;
        let qpn = queue_pair.number();
        let refuse = |(seat, kind), buffers, tag| {
            let failed = Completion::new(tag, kind, qpn, buffers, Err(WcStatus::LocalOperation));
            self.deliver(seat, failed, worker);
        };
        while let Some(Job { seat, operation, buffers, tag }) = self.jobs.pop() {
            let (posted, order) = match operation {
                Operation::Receive => (queue_pair.post_recv(buffers, tag), &mut *receivers),
                _ => (stage(queue_pair, operation, buffers, tag), &mut *senders),
            };
            match posted {
                Ok(()) => order.push_back((seat, operation.kind())),
                Err(Refused { buffers, tag, .. }) => refuse((seat, operation.kind()), buffers, tag),
            }
        }
        if let Err(unsubmitted) = queue_pair.batch().submit() {
            let newest = senders.drain(senders.len() - unsubmitted.requests.len()..);
            newest
                .zip(unsubmitted.requests)
                .for_each(|(poster, (buffers, tag))| refuse(poster, buffers, tag));
        }
        if self.poll_wanted.swap(false, SeqCst) {
            for done in completions.poll() {
                let order = if done.kind.is_receive() { &mut *receivers } else { &mut *senders };
                let (seat, _) = order.pop_front().expect("every request has a poster");
                self.deliver(seat, done, worker);
            }
        }
    }

    fn deliver(&self, seat: usize, done: Completion<T>, worker: usize) {
        let _has_room_for_its_share = self.seats[seat].inbox.push(done);
        if seat != worker {
            fence(SeqCst);
            if self.watcher.load(SeqCst) == seat {
                self.bell.ring()
            } else {
                self.seats[seat].sleeper.unpark()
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
