//! What a completion queue knows of each of its queue pairs, and how a request ID finds it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crossbeam_queue::SegQueue;
use ibcm_mad::Qpn;

use super::{Bell, Completion, Failure, Kind};
use crate::ring::Consumer;
use crate::seam::{WorkCompletion, completed, completion_flag, status};
use crate::{Buffers, QpControl};

/// A request that the device may be working on.
pub(crate) struct Slot<T> {
    /// `None` for a request of our own, whose end is not reported.
    pub tag: Option<T>,
    pub buffers: Buffers,
    pub kind: Kind,
    pub length: u32,
}

/// The top half of a request ID; the bottom half is its sequence number.
/// From the top: 11 bits of generation, 20 of route index, and 1 for the receive queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Lane(u32);

impl Lane {
    pub const ROUTES: usize = 1 << 20;

    /// The lane of a route's send queue.
    pub fn new(index: usize, generation: u32) -> Self {
        Self(generation << 21 | (index as u32) << 1)
    }

    #[inline]
    pub fn of(id: u64) -> Self {
        Self((id >> 32) as u32)
    }

    #[inline]
    pub fn id(self, sequence: u32) -> u64 {
        u64::from(self.0) << 32 | u64::from(sequence)
    }

    #[inline]
    pub fn receiving(self) -> Self {
        Self(self.0 | 1)
    }

    #[inline]
    pub fn index(self) -> usize {
        (self.0 >> 1) as usize % Self::ROUTES
    }

    #[inline]
    fn queue(self) -> usize {
        self.0 as usize & 1
    }
}

/// One queue pair, as its completion queue sees it.
pub(crate) struct Route<T> {
    pub lane: Lane,
    pub qpn: Qpn,
    /// The entries of the completion queue that it can fill.
    pub entries: u32,
    /// The send queue, then the receive queue.
    pub queues: [Consumer<Slot<T>>; 2],
    /// Tells the queue pair that the device has moved it to ERR.
    pub failed: Arc<AtomicBool>,
}

impl<T> Route<T> {
    /// Whether the request with this ID is outstanding here.
    #[inline]
    pub fn awaits(&self, id: u64) -> bool {
        let lane = Lane::of(id);
        lane.receiving() == self.lane.receiving() && self.queues[lane.queue()].holds(id as u32)
    }

    /// Whether the request with this ID is the oldest of its queue.
    #[inline]
    pub fn is_next(&self, id: u64) -> bool {
        self.queues[Lane::of(id).queue()].next_sequence() == id as u32
    }

    pub fn is_empty(&self) -> bool {
        self.queues.iter().all(Consumer::is_empty)
    }

    /// Ends the oldest request of the queue that `work` came from. If that is an earlier one than
    /// `work` names, it was unsignalled, and has worked: a failure is always reported.
    ///
    /// # Safety
    ///
    /// The device reported `work`, and `awaits` holds for it.
    #[inline]
    pub unsafe fn complete(&mut self, work: &WorkCompletion) -> Option<Completion<T>> {
        let named = self.is_next(work.id);
        // SAFETY: the device took this request, so it is not retracted, and has finished with it.
        let slot = unsafe { self.queues[Lane::of(work.id).queue()].pop() }?;
        if named && work.status != status::SUCCESS {
            self.failed.store(true, Relaxed);
            return self.fail(slot, Failure::from_code(work.status));
        }
        let Slot { tag, mut buffers, mut kind, mut length } = slot;
        let mut immediate = None;
        if kind == Kind::Receive {
            length = work.length;
            let mut left = length;
            if work.opcode == completed::RECEIVE_OF_WRITE {
                (kind, left) = (Kind::ReceiveOfWrite, 0);
            }
            buffers.iter_mut().for_each(|buffer| left = buffer.absorb(left));
            if work.flags & completion_flag::IMMEDIATE != 0 {
                immediate = Some(u32::from_be(work.immediate_or_key));
            }
        }
        let length = length as usize;
        Some(Completion {
            tag: tag?,
            status: Ok(()),
            kind,
            qpn: self.qpn,
            length,
            immediate,
            buffers,
        })
    }

    /// Ends, as flushed, a request that the device never reported.
    ///
    /// # Safety
    ///
    /// The queue pair is destroyed.
    #[cold]
    pub unsafe fn flush(&mut self) -> Option<Completion<T>> {
        let queue = self.queues.iter_mut().find(|queue| !queue.is_empty())?;
        // SAFETY: the queue has a request, and neither the producer nor the device is left.
        let slot = unsafe { queue.pop() }?;
        self.fail(slot, Failure::Flushed)
    }

    #[cold]
    fn fail(&self, slot: Slot<T>, failure: Failure) -> Option<Completion<T>> {
        let Slot { tag, mut buffers, kind, .. } = slot;
        if kind == Kind::Receive {
            for buffer in buffers.iter_mut() {
                buffer.absorb(0);
            }
        }
        let status = Err(failure);
        Some(Completion {
            tag: tag?,
            status,
            kind,
            qpn: self.qpn,
            length: 0,
            immediate: None,
            buffers,
        })
    }
}

/// A step in a queue pair's end. The completion queue acts on it once it has polled every
/// completion that came before.
pub(crate) enum Notice {
    /// Its owner left requests behind. Destroying it may erase their completions, so this keeps
    /// it alive until they are polled.
    Abandoned(#[expect(dead_code, reason = "held only to be dropped")] QpControl),
    /// The route with this index has lost its queue pair: the device is done with every buffer.
    Destroyed(usize),
}

/// A queue pair's way to reach its completion queue, which may be gone.
#[derive(Clone)]
pub(crate) struct Mailbox {
    pub notices: Weak<SegQueue<Notice>>,
    pub bell: Bell,
}

impl Mailbox {
    pub fn send(&self, notice: Notice) {
        if let Some(notices) = self.notices.upgrade() {
            notices.push(notice);
            self.bell.ring();
        }
    }
}
