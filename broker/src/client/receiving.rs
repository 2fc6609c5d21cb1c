//! Turns the broker's packets into [`Input`]s for the stack, which calls `read` when a descriptor
//! is ready. The timer here reconnects to a broker that has gone, and fails overdue queries.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ibcm_cm_core::Via;
use ibcm_cm_core::id::Arrival;
use ibcm_host::{Input, LocalHost, name_of};
use ibcm_mad::cm::{CmMad, Message, RejectReason};

use super::conn::{SOCKET, Sockets};
use super::{Client, PACKETS_PER_READ};
use crate::protocol::{FromBroker, Query, decode};
use crate::socket::Received;
use crate::{Error, Result};

const PACKETS_PER_TURN: usize = 128;
pub(super) const REVIEW_PAUSE: Duration = Duration::from_secs(1);
/// The pause between two attempts to reconnect.
const RETURN_PAUSE: Duration = Duration::from_millis(100);
/// How long past its deadline a query may stay open. Unless the broker is stuck, it fails the query
/// first, with a more precise error than ours.
const GRACE: Duration = Duration::from_secs(5);

impl Client {
    /// Reads the descriptor that has this token, and returns whether more may be waiting there.
    pub(crate) fn read(&self, token: u64, into: &mut Vec<Input>) -> Result<bool> {
        if token < SOCKET {
            return Ok(self.own.as_ref().is_some_and(|own| own.read(token, into)));
        }
        let sockets = self.conn.with(|state| {
            let sockets = state.sockets.clone()?;
            state.backlog.flush(&sockets.main);
            Some(sockets)
        });
        let more = sockets.map_or(Ok(false), |sockets| self.read_packets(&sockets, into))?;
        self.taps.iter().for_each(|taps| taps.receive(into));
        Ok(more)
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let review = self.conn.state.lock().next_review;
        review.into_iter().chain(self.own.as_ref().and_then(LocalHost::next_deadline)).min()
    }

    pub(crate) fn handle_timers(&self, now: Instant, into: &mut Vec<Input>) -> Result<()> {
        self.own.iter().for_each(|own| own.handle_timers(now, into));
        // A device that comes back has new GID and P_Key tables, so it needs a new tap.
        for input in into.iter() {
            if let (Input::PortRemoved(port, _), Some(taps)) = (input, &self.taps) {
                taps.close(*port);
            }
        }
        let is_due = self.conn.state.lock().next_review.is_some_and(|due| due <= now);
        if is_due { self.review(into) } else { Ok(()) }
    }

    /// Returns whether more may be waiting.
    fn read_packets(&self, sockets: &Sockets, into: &mut Vec<Input>) -> Result<bool> {
        let mut inbox = self.inbox.lock();
        for _ in 0..PACKETS_PER_TURN / PACKETS_PER_READ {
            let batch = inbox.receive(sockets.main.as_fd());
            let is_last = batch.len() < PACKETS_PER_READ;
            for received in batch {
                match received {
                    Received::Packet(packet) => {
                        self.take(decode(packet).ok_or(Error::Garbled)?, into)?
                    }
                    Received::Oversized(_) => return Err(Error::Garbled),
                    Received::Closed => {
                        tracing::warn!(
                            "ibcmd has gone; data flows on, and handshakes wait for its return"
                        );
                        self.conn.poller.unwatch(&sockets.main);
                        let now = Some(Instant::now());
                        self.conn.with(|state| {
                            (state.sockets, state.leased, state.next_review) = (None, None, now)
                        });
                        self.conn.poller.wake();
                        return Ok(false);
                    }
                }
            }
            if is_last {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn deliver(
        &self,
        (via, bytes): (Via, &[u8]),
        mad: Option<CmMad>,
        arrival: Result<Arrival, RejectReason>,
        into: &mut Vec<Input>,
    ) -> Result<()> {
        tracing::debug!("ibcmd has received {}", name_of(&mad));
        if let Some(CmMad { message: Message::Reply(reply), .. }) = &mad {
            self.conn.with(|state| state.note_reply(reply.receiver));
        }
        match self.tap(via.port) {
            Some((taps, tap)) => taps.deliver(&tap, via, bytes.to_vec(), arrival),
            // Only a broker needs the bytes of a MAD that is parsed.
            None => into.push(Input::Mad { via, bytes: Vec::new(), mad, arrival }),
        }
        Ok(())
    }

    fn take(&self, message: FromBroker<&[u8]>, into: &mut Vec<Input>) -> Result<()> {
        let was_asked = |id| self.conn.state.lock().queries.remove(&id).is_some();
        let input = match message {
            FromBroker::Mad(via, bytes, arrival) => {
                return self.deliver((via, bytes), CmMad::parse(bytes).ok(), arrival, into);
            }
            FromBroker::LastMad(via, bytes) => {
                let mad = CmMad::parse(bytes).ok();
                if let Some(CmMad { message: Message::DisconnectReply(drep), .. }) = &mad {
                    self.conn.state.lock().note_forgotten(drep.receiver, drep.sender);
                }
                return self.deliver((via, bytes), mad, Err(RejectReason::Unsupported), into);
            }
            FromBroker::Leased(wildcard, space, ports) => {
                let mut state = self.conn.state.lock();
                state.leased.as_mut().ok_or(Error::Garbled)?.add_block(wildcard, space, ports);
                None
            }
            FromBroker::Resolved(id, answer) => {
                was_asked(id).then(|| Input::Resolved(id, answer.map_err(Into::into)))
            }
            FromBroker::Path(id, answer) => {
                was_asked(id).then(|| Input::Path(id, answer.map_err(Into::into)))
            }
            FromBroker::Group(id, address, outcome) => {
                let mut state = self.conn.state.lock();
                let known = state.groups.get_mut(&(id, address)).map(|(_, known)| known);
                let is_old = known
                    .zip(outcome.as_ref().ok())
                    .is_some_and(|(known, &now)| known.replace(now) == Some(now));
                (!is_old).then(|| Input::Group(id, address, outcome.map_err(Into::into)))
            }
            FromBroker::About(broker) => {
                if self.conn.take_ports(&broker) {
                    self.follow_ports();
                }
                None
            }
            FromBroker::Reach(all) => {
                self.conn.state.lock().reach = all;
                None
            }
            FromBroker::Stale(id) => Some(Input::Stale(id)),
            FromBroker::Recorded(ids) => Some(Input::Recorded(ids)),
            FromBroker::Dismissed(why) => return Err(Error::Dismissed(why)),
            _ => return Err(Error::Garbled),
        };
        into.extend(input);
        Ok(())
    }

    /// Looks for a broker that is away, and ends the queries that it should have answered.
    fn review(&self, into: &mut Vec<Input>) -> Result<()> {
        let has_conn = self.conn.state.lock().sockets.is_some();
        let is_there = has_conn || self.conn.try_return()?;
        if is_there && !has_conn {
            self.follow_ports();
            // Beside the kernel, ib_cm answered any DREQ while the broker was away. The broker also
            // reports the affected connections, but only if its journal has survived.
            let state = self.conn.state.lock();
            let beside_kernel = state.reach.iter().filter(|(_, reach)| !reach.owns_class());
            into.extend(beside_kernel.map(|&(port, _)| Input::AnswersMissed(port)));
        }
        let (mut state, now) = (self.conn.state.lock(), Instant::now());
        let grace = if is_there { GRACE } else { Duration::ZERO };
        let overdue = state.queries.extract_if(|_, (_, end)| *end + grace <= now);
        into.extend(overdue.map(|(id, (query, _))| match query {
            Query::Resolve(..) => Input::Resolved(id, Err(Error::Silent.into())),
            Query::Path(_) => Input::Path(id, Err(Error::Silent.into())),
        }));
        let pause = if is_there { REVIEW_PAUSE } else { RETURN_PAUSE };
        state.next_review = (!is_there || !state.queries.is_empty()).then(|| now + pause);
        Ok(())
    }
}
