//! Which unanswered messages look lost.
//!
//! Messages of one kind to one peer form a queue, and are mostly answered in order. So age alone
//! says nothing: a message looks lost when a later one has been answered, or when none of the queue
//! has been for a while. In the second case one is resent as a probe, and its answer shows which of
//! the others are lost.
//!
//! `timers` enters each message here and polls for lost ones, and `early_resend` sends the copies.

use std::collections::VecDeque;

use ibcm_mad::CommId;
use ibcm_sys::{MILLISECOND, Nanos, SECOND, Timer, TimerHeap};

use crate::Choices;
use crate::peer_key::{PeerKey, PeerMap};

/// The round trip that is assumed until one is measured. It includes the peer's application.
const INITIAL_ROUND_TRIP: Nanos = 10 * MILLISECOND;
/// The shortest wait. With less, scheduling delays at the peer would cause more resends than losses
/// do.
const MIN_WAIT: Nanos = 10 * MILLISECOND;
/// A queue that has been empty for this long is measured afresh.
const STALE_AFTER: Nanos = 5 * SECOND;
const MAX_DOUBLINGS: u8 = 10;
/// Empty queues are dropped when there are this many.
const MIN_QUEUES_TO_SWEEP: usize = 1024;

/// Finds a message in its queue.
#[derive(Clone, Copy)]
pub(crate) struct SentMessage {
    queue: PeerKey,
    sequence: u64,
    sent: Nanos,
}

#[derive(Clone, Copy)]
struct Pending {
    sequence: u64,
    sent: Nanos,
    /// `None` once it has been removed. Neither end of a queue has such a gap.
    id: Option<CommId>,
}

#[derive(Clone)]
struct PeerQueue {
    pending: VecDeque<Pending>,
    round_trip: Nanos,
    /// The latest message to have been answered: its sequence number, and how long that took.
    latest_answered: (u64, Nanos),
    answered_at: Option<Nanos>,
    /// The time of the last answer or probe, or when the queue stopped being empty.
    last_progress: Nanos,
    /// Probes since the last answer.
    probes: u8,
    /// The queue's timer. It may fire too early, but never too late.
    timer: Option<Timer>,
}

impl PeerQueue {
    fn new(now: Nanos) -> Self {
        Self {
            pending: VecDeque::new(),
            round_trip: INITIAL_ROUND_TRIP,
            latest_answered: (0, 0),
            answered_at: None,
            last_progress: now,
            probes: 0,
            timer: None,
        }
    }

    fn usual_wait(&self) -> Nanos {
        (2 * self.round_trip).max(MIN_WAIT)
    }

    /// From when, and for how long, the queue waits before its next message looks lost.
    fn wait(&self) -> Option<(Nanos, Nanos)> {
        let first = self.pending.front()?;
        Some(if first.sequence < self.latest_answered.0 {
            (first.sent, self.usual_wait().max(2 * self.latest_answered.1))
        } else {
            (first.sent.max(self.last_progress), self.usual_wait() << self.probes)
        })
    }

    /// Takes out a message that looks lost, and says how long it was given.
    fn take_lost(&mut self, now: Nanos) -> Option<(CommId, Nanos)> {
        let (_, wait) = self.wait().filter(|&(from, wait)| from + wait <= now)?;
        if self.pending[0].sequence < self.latest_answered.0 {
            return Some((self.take(0)?, wait));
        }
        let usual = self.usual_wait();
        let is_overdue = |it: &Pending| it.id.is_some() && it.sent + usual <= now;
        let index = self.pending.iter().rposition(is_overdue).unwrap_or(0);
        (self.last_progress, self.probes) = (now, (self.probes + 1).min(MAX_DOUBLINGS));
        Some((self.take(index)?, wait))
    }

    fn take(&mut self, index: usize) -> Option<CommId> {
        let id = self.pending[index].id.take();
        while self.pending.front().is_some_and(|it| it.id.is_none()) {
            self.pending.pop_front();
        }
        while self.pending.back().is_some_and(|it| it.id.is_none()) {
            self.pending.pop_back();
        }
        if self.pending.is_empty() && self.pending.capacity() > 64 {
            self.pending = VecDeque::new();
        }
        id
    }

    fn record_answer(&mut self, now: Nanos, message: &SentMessage, was_resent: bool) {
        let (took, known) = (now.saturating_sub(message.sent), self.round_trip);
        self.round_trip = match was_resent {
            // A later message was answered first, so the first copy was lost. The time taken is
            // mostly our own wait, and counting it would lengthen the next wait.
            true if message.sequence < self.latest_answered.0 => known,
            // Either copy may have been answered. The estimate may double, so that it adapts to a
            // peer that is merely slow.
            true => took.clamp(known, 2 * known),
            false if took > known => (known + took) / 2,
            false => (3 * known + took) / 4,
        };
        self.latest_answered = self.latest_answered.max((message.sequence, took));
        (self.answered_at, self.last_progress, self.probes) = (Some(now), now, 0);
    }

    fn set_timer(
        &mut self,
        key: PeerKey,
        timers: &mut TimerHeap<PeerKey>,
        choices: &mut dyn Choices,
    ) {
        let wanted = self.wait().map(|(from, wait)| from + choices.jittered(wait));
        if wanted.zip(self.timer).is_none_or(|(wanted, set)| wanted < timers.time(set)) {
            timers.set(&mut self.timer, wanted, key);
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct LossDetector {
    queues: PeerMap<PeerQueue>,
    timers: TimerHeap<PeerKey>,
    last_sequence: u64,
    after_last_sweep: usize,
}

impl LossDetector {
    pub fn insert(
        &mut self,
        now: Nanos,
        key: PeerKey,
        id: CommId,
        choices: &mut dyn Choices,
    ) -> SentMessage {
        if self.queues.len() >= MIN_QUEUES_TO_SWEEP.max(2 * self.after_last_sweep) {
            self.queues.retain(|_, queue| !queue.pending.is_empty());
            self.after_last_sweep = self.queues.len();
        }
        self.last_sequence += 1;
        let queue = self.queues.entry(key).or_insert_with(|| PeerQueue::new(now));
        let was_empty = queue.pending.is_empty();
        if was_empty && queue.last_progress + STALE_AFTER < now {
            *queue =
                PeerQueue { pending: std::mem::take(&mut queue.pending), ..PeerQueue::new(now) };
        }
        queue.pending.push_back(Pending { sequence: self.last_sequence, sent: now, id: Some(id) });
        if was_empty {
            queue.last_progress = now;
            queue.set_timer(key, &mut self.timers, choices);
        }
        SentMessage { queue: key, sequence: self.last_sequence, sent: now }
    }

    /// Takes a message out of its queue. If it was answered, `answer` gives the time and whether
    /// the message had been resent.
    pub fn remove(
        &mut self,
        message: &SentMessage,
        answer: Option<(Nanos, bool)>,
        choices: &mut dyn Choices,
    ) {
        let Some(queue) = self.queues.get_mut(&message.queue) else { return };
        if let Ok(index) = queue.pending.binary_search_by_key(&message.sequence, |it| it.sequence) {
            queue.take(index);
        }
        if let Some((now, was_resent)) = answer {
            queue.record_answer(now, message, was_resent);
        }
        queue.set_timer(message.queue, &mut self.timers, choices);
    }

    /// Whether the message seems to be waiting in the peer's queue: the peer has sent answers after
    /// `since`, but only to earlier messages.
    pub fn is_queued(&self, message: &SentMessage, since: Nanos) -> bool {
        self.queues.get(&message.queue).is_some_and(|queue| {
            queue.latest_answered.0 < message.sequence
                && queue.answered_at > Some(since.max(message.sent))
        })
    }

    pub fn next_deadline(&self) -> Option<Nanos> {
        self.timers.next_time()
    }

    /// The next message that looks lost, and how long it was given. It is removed from its queue.
    pub fn poll_lost(&mut self, now: Nanos, choices: &mut dyn Choices) -> Option<(CommId, Nanos)> {
        while let Some((_, key)) = self.timers.first().filter(|(at, _)| *at <= now) {
            let queue = self.queues.get_mut(&key).expect("a queue with a timer is kept");
            let lost = queue.take_lost(now);
            // The timer stays due until all that look lost have been taken.
            if lost.is_some() {
                return lost;
            }
            self.timers.set(&mut queue.timer, None, key);
            queue.set_timer(key, &mut self.timers, choices);
        }
        None
    }
}
