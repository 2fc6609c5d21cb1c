//! The client's one wait: for the broker's packets, or for its return.

use std::time::{Duration, Instant};

use ibcm_host::{Host, Input, LocalHost, News};
use ibcm_mad::cm::{CmMad, Message};
use ibcm_sys::time_until;
use rustix::event::{PollFd, PollFlags, poll};

use super::BrokerHost;
use super::line::Sockets;
use crate::protocol::{FromBroker, LONGEST_FROM_BROKER, Question, decode};
use crate::socket::{self, Received};
use crate::{Error, Result};

const PACKETS_PER_TURN: usize = 128;
pub(super) const REVIEW_PAUSE: Duration = Duration::from_secs(1);
/// Between two attempts to find a broker that is away.
const RETURN_PAUSE: Duration = Duration::from_millis(100);
/// The broker ends each question in time, with a better error than ours, unless it is stuck.
const GRACE: Duration = Duration::from_secs(5);

impl BrokerHost {
    pub(super) fn wait_for_input(
        &self,
        deadline: Option<Instant>,
        into: &mut Vec<Input>,
    ) -> Result<bool> {
        let (sockets, has_backlog, next_review) = {
            let state = self.line.state.lock();
            (state.sockets.clone(), !state.backlog.is_empty(), state.next_review)
        };
        let writing = if has_backlog { PollFlags::OUT } else { PollFlags::empty() };
        let mut watched = vec![PollFd::new(&self.line.wakeup, PollFlags::IN)];
        watched.extend(sockets.as_ref().map(|it| PollFd::new(&it.main, PollFlags::IN | writing)));
        let own_is_due = self.own.as_ref().and_then(LocalHost::next_deadline);
        let own_place = watched.len();
        watched.extend(self.own.as_ref().map(|own| PollFd::new(own, PollFlags::IN)));
        let tapped = self.taps.iter().flat_map(|taps| taps.ports());
        watched.extend(tapped.map(|port| PollFd::from_borrowed_fd(port.as_fd(), PollFlags::IN)));
        if poll(
            &mut watched,
            time_until(deadline.into_iter().chain(next_review).chain(own_is_due).min()).as_ref(),
        )
        .is_err()
        {
            // As after SIGSTOP and SIGCONT, when there is all the more to read.
            return Ok(true);
        }
        if !watched[0].revents().is_empty() {
            self.line.wakeup.clear();
        }
        let mut more = false;
        if let Some(sockets) = sockets.as_ref().filter(|_| !watched[1].revents().is_empty()) {
            has_backlog.then(|| self.line.state.lock().backlog.flush(&sockets.main));
            more = self.read(sockets, into)?;
        }
        if let Some(own) = &self.own
            && (!watched[own_place].revents().is_empty()
                || own_is_due.is_some_and(|due| due <= Instant::now()))
        {
            own.receive(Some(Instant::now()), into)?;
        }
        self.taps.iter().for_each(|taps| taps.receive(into));
        if !more && next_review.is_some_and(|due| due <= Instant::now()) {
            self.review(into)?;
        }
        Ok(more)
    }

    /// Returns whether more may be waiting.
    fn read(&self, sockets: &Sockets, into: &mut Vec<Input>) -> Result<bool> {
        let mut room = self.room.lock();
        room.resize(LONGEST_FROM_BROKER, 0);
        for _ in 0..PACKETS_PER_TURN {
            match socket::receive(&sockets.main, &mut room) {
                Received::Packet(packet) => {
                    into.extend(self.take(decode(packet).ok_or(Error::Garbled)?)?)
                }
                Received::Oversized(_) => return Err(Error::Garbled),
                Received::Nothing => return Ok(false),
                Received::Closed => {
                    tracing::warn!(
                        "ibcmd has gone; data flows on, and handshakes wait for its return"
                    );
                    let mut state = self.line.state.lock();
                    (state.sockets, state.next_review) = (None, Some(Instant::now()));
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn take(&self, message: FromBroker) -> Result<Option<Input>> {
        let was_asked = |id| self.line.state.lock().questions.remove(&id).is_some();
        let announce = |news| {
            self.news.lock().push(news);
            None
        };
        Ok(match message {
            FromBroker::Mad(via, bytes, arrival) => {
                let name = || {
                    CmMad::parse(&bytes)
                        .map_or("a malformed MAD", |mad| Message::name(&mad.message))
                };
                tracing::debug!("ibcmd has received {}", name());
                match self.taps.as_ref().filter(|taps| taps.has(via.port)) {
                    Some(taps) => {
                        taps.deliver(via, bytes, arrival);
                        None
                    }
                    None => Some(Input::Mad { via, bytes, arrival }),
                }
            }
            FromBroker::Resolved(id, answer) => {
                was_asked(id).then(|| Input::Resolved(id, answer.map_err(Into::into)))
            }
            FromBroker::Path(id, answer) => {
                was_asked(id).then(|| Input::Path(id, answer.map_err(Into::into)))
            }
            FromBroker::Group(id, address, outcome) => {
                let mut state = self.line.state.lock();
                let known = state.groups.get_mut(&(id, address)).map(|(_, known)| known);
                let is_old = known
                    .zip(outcome.as_ref().ok())
                    .is_some_and(|(known, &now)| known.replace(now) == Some(now));
                (!is_old).then(|| Input::Group(id, address, outcome.map_err(Into::into)))
            }
            FromBroker::About(broker) => {
                self.line.take_ports(&broker).then(|| self.follow_ports());
                None
            }
            FromBroker::Stale(id) => announce(News::Stale(id)),
            FromBroker::Recorded(names) => announce(News::Recorded(names)),
            FromBroker::Dismissed(why) => return Err(Error::Dismissed(why)),
            _ => return Err(Error::Garbled),
        })
    }

    /// Looks for a broker that is away, and ends the questions that it should have answered.
    fn review(&self, into: &mut Vec<Input>) -> Result<()> {
        let has_line = self.line.state.lock().sockets.is_some();
        let is_there = has_line || self.line.try_return()?;
        (is_there && !has_line).then(|| self.follow_ports());
        let (mut state, now) = (self.line.state.lock(), Instant::now());
        let grace = if is_there { GRACE } else { Duration::ZERO };
        let overdue = state.questions.extract_if(|_, (_, end)| *end + grace <= now);
        into.extend(overdue.map(|(id, (question, _))| match question {
            Question::Resolve(..) => Input::Resolved(id, Err(Error::Silent.into())),
            Question::Path(_) => Input::Path(id, Err(Error::Silent.into())),
        }));
        let pause = if is_there { REVIEW_PAUSE } else { RETURN_PAUSE };
        state.next_review = (!is_there || !state.questions.is_empty()).then(|| now + pause);
        Ok(())
    }
}
