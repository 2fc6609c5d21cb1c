//! Which unanswered messages look lost.
//!
//! Messages of one kind to one peer stand in a line, and are mostly answered in order. So age alone
//! says nothing: a message looks lost when a later one has been answered, or when the whole line has
//! stood still. Then just one is picked, as its answer will expose the others.

use std::collections::VecDeque;

use ibcm_mad::CommId;

use crate::Choices;
use crate::names::{ByName, PeerName};
use ibcm_sys::{MILLISECOND, Nanos, SECOND};
use ibcm_sys::{Timer, TimerHeap};

/// The round trip of a peer that has not been measured. It includes the peer's application.
const FIRST_GUESS: Nanos = 10 * MILLISECOND;
/// Below this, a peer's scheduler would cause more resends than the network.
const SHORTEST_WAIT: Nanos = 10 * MILLISECOND;
/// A line that has been empty for this long is measured afresh.
const STALE_AFTER: Nanos = 5 * SECOND;
const MAX_DOUBLINGS: u8 = 10;
/// Empty lines are dropped when there are this many.
const FEWEST_TO_SWEEP: usize = 1024;

/// A message's place.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    line: PeerName,
    number: u64,
    sent: Nanos,
}

#[derive(Clone, Copy)]
struct Waiting {
    number: u64,
    sent: Nanos,
    /// `None` once it has left. Neither end of a line has such a gap.
    id: Option<CommId>,
}

#[derive(Clone)]
struct Line {
    waiting: VecDeque<Waiting>,
    round_trip: Nanos,
    /// The latest message to have been answered: its number, and how long that took.
    overtaker: (u64, Nanos),
    answered_at: Option<Nanos>,
    /// The last answer or pick, or when the line formed.
    still_since: Nanos,
    /// Picks since the last answer.
    picks: u8,
    /// It may be too early, but never too late.
    alarm: Option<Timer>,
}

impl Line {
    fn new(now: Nanos) -> Self {
        Self {
            waiting: VecDeque::new(),
            round_trip: FIRST_GUESS,
            overtaker: (0, 0),
            answered_at: None,
            still_since: now,
            picks: 0,
            alarm: None,
        }
    }

    fn usual_wait(&self) -> Nanos {
        (2 * self.round_trip).max(SHORTEST_WAIT)
    }

    /// From when, and for how long, the line waits before its next message looks lost.
    fn wait(&self) -> Option<(Nanos, Nanos)> {
        let first = self.waiting.front()?;
        Some(if first.number < self.overtaker.0 {
            (first.sent, self.usual_wait().max(2 * self.overtaker.1))
        } else {
            (first.sent.max(self.still_since), self.usual_wait() << self.picks)
        })
    }

    /// Takes out a message that looks lost, and says how long it was given.
    fn take_lost(&mut self, now: Nanos) -> Option<(CommId, Nanos)> {
        let (_, wait) = self.wait().filter(|&(from, wait)| from + wait <= now)?;
        if self.waiting[0].number < self.overtaker.0 {
            return Some((self.take(0)?, wait));
        }
        let usual = self.usual_wait();
        let is_overdue = |it: &Waiting| it.id.is_some() && it.sent + usual <= now;
        let place = self.waiting.iter().rposition(is_overdue).unwrap_or(0);
        (self.still_since, self.picks) = (now, (self.picks + 1).min(MAX_DOUBLINGS));
        Some((self.take(place)?, wait))
    }

    fn take(&mut self, place: usize) -> Option<CommId> {
        let id = self.waiting[place].id.take();
        while self.waiting.front().is_some_and(|it| it.id.is_none()) {
            self.waiting.pop_front();
        }
        while self.waiting.back().is_some_and(|it| it.id.is_none()) {
            self.waiting.pop_back();
        }
        if self.waiting.is_empty() && self.waiting.capacity() > 64 {
            self.waiting = VecDeque::new();
        }
        id
    }

    fn measure(&mut self, now: Nanos, ticket: &Ticket, was_copied: bool) {
        let (took, known) = (now.saturating_sub(ticket.sent), self.round_trip);
        self.round_trip = match was_copied {
            // Its time is mostly our own wait, which must not feed on itself.
            true if ticket.number < self.overtaker.0 => known,
            // Either copy may have been answered. If the peer is just slow, this finds that out.
            true => took.clamp(known, 2 * known),
            false if took > known => (known + took) / 2,
            false => (3 * known + took) / 4,
        };
        self.overtaker = self.overtaker.max((ticket.number, took));
        (self.answered_at, self.still_since, self.picks) = (Some(now), now, 0);
    }

    fn set_alarm(
        &mut self,
        name: PeerName,
        alarms: &mut TimerHeap<PeerName>,
        choices: &mut dyn Choices,
    ) {
        let wanted = self.wait().map(|(from, wait)| from + choices.jittered(wait));
        if wanted.zip(self.alarm).is_none_or(|(wanted, set)| wanted < alarms.time(set)) {
            alarms.set(&mut self.alarm, wanted, name);
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Lines {
    lines: ByName<Line>,
    alarms: TimerHeap<PeerName>,
    tickets: u64,
    after_last_sweep: usize,
}

impl Lines {
    pub fn join(
        &mut self,
        now: Nanos,
        name: PeerName,
        id: CommId,
        choices: &mut dyn Choices,
    ) -> Ticket {
        if self.lines.len() >= FEWEST_TO_SWEEP.max(2 * self.after_last_sweep) {
            self.lines.retain(|_, line| !line.waiting.is_empty());
            self.after_last_sweep = self.lines.len();
        }
        self.tickets += 1;
        let line = self.lines.entry(name).or_insert_with(|| Line::new(now));
        let forms = line.waiting.is_empty();
        if forms && line.still_since + STALE_AFTER < now {
            *line = Line { waiting: std::mem::take(&mut line.waiting), ..Line::new(now) };
        }
        line.waiting.push_back(Waiting { number: self.tickets, sent: now, id: Some(id) });
        if forms {
            line.still_since = now;
            line.set_alarm(name, &mut self.alarms, choices);
        }
        Ticket { line: name, number: self.tickets, sent: now }
    }

    /// `answer` is when the message was answered, if it was, and whether it had been resent.
    pub fn leave(
        &mut self,
        ticket: &Ticket,
        answer: Option<(Nanos, bool)>,
        choices: &mut dyn Choices,
    ) {
        let Some(line) = self.lines.get_mut(&ticket.line) else { return };
        if let Ok(place) = line.waiting.binary_search_by_key(&ticket.number, |it| it.number) {
            line.take(place);
        }
        if let Some((now, was_copied)) = answer {
            line.measure(now, ticket, was_copied);
        }
        line.set_alarm(ticket.line, &mut self.alarms, choices);
    }

    /// Whether the peer has answered since then, but only what was sent before this message.
    pub fn is_queued(&self, ticket: &Ticket, since: Nanos) -> bool {
        self.lines.get(&ticket.line).is_some_and(|line| {
            line.overtaker.0 < ticket.number && line.answered_at > Some(since.max(ticket.sent))
        })
    }

    pub fn next_alarm(&self) -> Option<Nanos> {
        self.alarms.first().map(|(alarm, _)| alarm)
    }

    /// The next message that looks lost, and how long it was given. It leaves its line.
    pub fn poll_lost(&mut self, now: Nanos, choices: &mut dyn Choices) -> Option<(CommId, Nanos)> {
        while let Some((_, name)) = self.alarms.first().filter(|(alarm, _)| *alarm <= now) {
            let line = self.lines.get_mut(&name).expect("a line with an alarm is kept");
            let lost = line.take_lost(now);
            // The alarm stays due until all that look lost have been taken.
            if lost.is_some() {
                return lost;
            }
            self.alarms.set(&mut line.alarm, None, name);
            line.set_alarm(name, &mut self.alarms, choices);
        }
        None
    }
}
