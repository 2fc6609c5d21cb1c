//! A client's connection to its broker, and what it takes to make that anew.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcm_cm_core::Via;
use ibcm_cm_core::id::{Address, Binding, IdKey};
use ibcm_host::{FIRST_FREE_TOKEN, JoinRequest};
use ibcm_mad::ServiceId;
use ibcm_mcast::Group;
use ibcm_sys::{Condvar, Mutex, MutexGuard, Poller, Private};
use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags};

use super::{PATIENCE, Wish};
use crate::protocol::{
    Call, FromBroker, FromClient, LATER_PORTS, LONGEST_FROM_BROKER, Question, Reply, Ticket,
    decode, encode,
};
use crate::socket::{self, Backlog, Received, Visit};
use crate::{About, Error, Result, ServedPort, Slot};

/// Names the broker's socket in the poller.
pub(super) const SOCKET: u64 = FIRST_FREE_TOKEN;
/// Past this many unsent packets, MADs are lost. The rest is bounded by what the process holds.
const MAX_UNSENT: usize = 65_536;
/// The background thread waits this long for a broker that has taken its connection.
const RETURN_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Line {
    path: PathBuf,
    wish: Wish,
    ticket: Ticket,
    pub state: Mutex<State>,
    returned: Condvar,
    /// The latest call's number, and room for its reply. Held throughout a call.
    calling: Mutex<(u64, Vec<u8>)>,
    pub poller: Arc<Poller>,
}

pub(super) struct Sockets {
    pub main: Private<OwnedFd>,
    replies: Private<OwnedFd>,
}

#[derive(Default)]
pub(super) struct State {
    /// None while the broker is away.
    pub sockets: Option<Arc<Sockets>>,
    sign_of_life: Option<Private<OwnedFd>>,
    /// Those of the broker's that are ours. It expels whoever sends by another.
    pub ports: Vec<ServedPort>,
    pub backlog: Backlog,
    /// Whether the poller awaits room in the socket, if it watches that at all.
    awaits_room: Option<bool>,
    pub unsent: u64,
    /// The version of the last broker that we could not return to, once that is logged.
    strange_version: Option<u16>,
    /// The background thread has stopped, so the broker will not be found again.
    pub is_closing: bool,
    /// Each with whether it listens.
    pub bindings: HashMap<ServiceId, Vec<(Binding, bool)>>,
    /// Each with what the runtime has been told of it.
    pub groups: HashMap<(IdKey, Address), (JoinRequest, Option<Group>)>,
    /// Unanswered, each with the end of its patience.
    pub questions: HashMap<IdKey, (Question, Instant)>,
    /// When to look for the broker, if it is away, and for overdue questions.
    pub next_review: Option<Instant>,
}

impl State {
    /// While the broker is away it is lost, and made up for on its return.
    pub fn say(&mut self, message: &FromClient) {
        if let Some(sockets) = &self.sockets {
            self.backlog.send(&sockets.main, encode(message));
        }
    }

    /// Has the poller watch the socket for input and, while there is a backlog, for room.
    fn watch(&mut self, poller: &Poller) {
        let wanted = self.sockets.as_ref().map(|_| !self.backlog.is_empty());
        if std::mem::replace(&mut self.awaits_room, wanted) != wanted
            && let Some(Sockets { main, .. }) = self.sockets.as_deref()
        {
            // The flags of an exclusive entry cannot be changed.
            poller.unwatch(main);
            let watched = match self.backlog.is_empty() {
                true => poller.watch_for_callers(main, SOCKET),
                false => poller.watch(main, SOCKET, EventFlags::IN | EventFlags::OUT),
            };
            watched.unwrap_or_else(|cause| tracing::error!("cannot wait for ibcmd: {cause}"));
        }
    }

    /// Takes up a line to a broker that has greeted us.
    fn enter(&mut self, sockets: Sockets, sign_of_life: Option<Private<OwnedFd>>) {
        (self.sockets, self.backlog) = (Some(Arc::new(sockets)), Backlog::default());
        self.sign_of_life = sign_of_life.or(self.sign_of_life.take());
    }

    fn restore(&mut self) {
        let bindings = self
            .bindings
            .values()
            .flatten()
            .map(|&(it, listens)| FromClient::StillBound(it, listens));
        let groups = self
            .groups
            .iter()
            .map(|(&(id, _), &(joining, _))| FromClient::StillJoined(id, joining));
        let questions = self.questions.iter().map(|(&id, (question, end))| {
            FromClient::Ask(id, question.clone(), end.saturating_duration_since(Instant::now()))
        });
        let all: Vec<_> =
            bindings.chain(groups).chain([FromClient::Restored]).chain(questions).collect();
        all.iter().for_each(|message| self.say(message));
    }
}

fn handshake(
    visit: Visit,
    ports: &[ServedPort],
    ticket: Option<Ticket>,
) -> Result<(Ticket, Sockets, Option<Private<OwnedFd>>)> {
    let name = std::fs::read("/proc/self/comm").unwrap_or_default();
    let name = String::from_utf8_lossy(&name).trim_end().to_owned();
    let ports: Vec<_> = ports.iter().map(|port| port.id).chain([LATER_PORTS]).collect();
    visit.say(&FromClient::Enter(name, ports, ticket));
    let (FromBroker::Welcome(ticket), passed) = visit.next()? else { return Err(Error::Garbled) };
    let mut passed = passed.into_iter();
    let sockets = Sockets { main: visit.socket, replies: passed.next().ok_or(Error::Garbled)? };
    Ok((ticket, sockets, passed.next()))
}

impl Line {
    pub fn enter(
        visit: Visit,
        path: &Path,
        wish: Wish,
        ports: Vec<ServedPort>,
        poller: Arc<Poller>,
    ) -> Result<Self> {
        let (ticket, sockets, sign_of_life) = handshake(visit, &ports, None)?;
        let mut state = State { ports, ..State::default() };
        state.enter(sockets, sign_of_life);
        state.watch(&poller);
        Ok(Self {
            path: std::path::absolute(path)?,
            wish,
            ticket,
            state: Mutex::new(state),
            returned: Condvar::new(),
            calling: Mutex::new((0, vec![0; LONGEST_FROM_BROKER])),
            poller,
        })
    }

    pub fn slot(&self) -> Slot {
        self.ticket.slot
    }

    /// Takes up a new port of the broker's, if it is wanted, and says whether there was one.
    pub fn take_ports(&self, broker: &About) -> bool {
        let wanted = self.wish.among(broker);
        let is_news = self.state.lock().ports != wanted;
        if is_news {
            self.with(|state| {
                state.say(&FromClient::Ports(wanted.iter().map(|port| port.id).collect()));
                state.ports = wanted;
            });
        }
        is_news
    }

    /// Tries once to find the broker again. An error is final.
    pub fn try_return(&self) -> Result<bool> {
        let attempt = || match Visit::start(&self.path, Instant::now() + RETURN_PATIENCE)? {
            Some((visit, FromBroker::About(broker))) => {
                let ports = self.wish.among(&broker);
                // It may have started before its device.
                if ports.is_empty() {
                    Err(Error::Silent)
                } else {
                    Ok((handshake(visit, &ports, Some(self.ticket))?, ports))
                }
            }
            _ => Err(Error::Silent),
        };
        match attempt() {
            Ok(((_, sockets, sign_of_life), ports)) => {
                let mut state = self.state.lock();
                state.ports = ports;
                state.enter(sockets, sign_of_life);
                state.restore();
                state.watch(&self.poller);
                self.returned.notify_all();
                tracing::info!("ibcmd is back");
                Ok(true)
            }
            Err(dismissal @ Error::Dismissed(_)) => Err(dismissal),
            Err(mismatch @ Error::Version { theirs }) => {
                if self.state.lock().strange_version.replace(theirs) != Some(theirs) {
                    tracing::warn!("cannot return to ibcmd: {mismatch}");
                }
                Ok(false)
            }
            Err(cause) => {
                tracing::debug!("ibcmd is still away: {cause}");
                Ok(false)
            }
        }
    }

    /// Runs something that speaks, and has the background thread send what the socket did not take.
    pub fn with<R>(&self, speak: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = speak(&mut state);
        state.watch(&self.poller);
        result
    }

    pub fn send_mad(&self, via: Via, bytes: Vec<u8>) {
        let is_served = |state: &State| {
            state.sockets.is_some() && state.ports.iter().any(|port| port.id == via.port)
        };
        self.with(|state| match is_served(state) && state.backlog.len() < MAX_UNSENT {
            true => state.say(&FromClient::Send(via, bytes)),
            false => state.unsent += 1,
        });
    }

    /// Makes a call, again if the broker restarts meanwhile. Until the guard is dropped, the broker
    /// that replied is the one we have.
    pub fn call(&self, call: &Call) -> ibcm_host::Result<(Reply, MutexGuard<'_, State>)> {
        let deadline = Instant::now() + PATIENCE;
        let mut calling = self.calling.try_lock_until(deadline).ok_or(Error::Silent)?;
        let mut failed = None;
        loop {
            let sockets =
                self.sockets_other_than(failed.as_ref(), deadline).ok_or(Error::Silent)?;
            calling.0 += 1;
            self.with(|state| {
                state
                    .sockets
                    .iter()
                    .any(|now| Arc::ptr_eq(now, &sockets))
                    .then(|| state.say(&FromClient::Call(calling.0, call.clone())))
            });
            let reply = self.await_reply(&sockets, &mut calling, deadline)?;
            let state = self.state.lock();
            match reply.filter(|_| state.sockets.iter().any(|now| Arc::ptr_eq(now, &sockets))) {
                Some(Reply::Failed(fault)) => return Err(fault.into()),
                Some(reply) => return Ok((reply, state)),
                None => failed = Some(sockets),
            }
        }
    }

    fn sockets_other_than(
        &self,
        failed: Option<&Arc<Sockets>>,
        deadline: Instant,
    ) -> Option<Arc<Sockets>> {
        let mut state = self.state.lock();
        loop {
            let fresh = state
                .sockets
                .as_ref()
                .filter(|now| failed.is_none_or(|old| !Arc::ptr_eq(now, old)));
            if fresh.is_some() || state.is_closing {
                return fresh.cloned();
            }
            if !self.returned.wait(&mut state, Some(deadline)) {
                return None;
            }
        }
    }

    /// Returns whether anything is left for that broker.
    fn flush_to(&self, sockets: &Sockets) -> bool {
        let mut state = self.state.lock();
        state.sockets.as_deref().is_some_and(|now| std::ptr::eq(now, sockets)) && {
            state.backlog.flush(&sockets.main);
            !state.backlog.is_empty()
        }
    }

    /// `None` if the broker has gone.
    fn await_reply(
        &self,
        sockets: &Sockets,
        (number, room): &mut (u64, Vec<u8>),
        deadline: Instant,
    ) -> Result<Option<Reply>> {
        loop {
            let mut watched = vec![PollFd::new(&sockets.replies, PollFlags::IN)];
            // The call may be in the backlog, and the background thread may be waiting for us.
            if self.flush_to(sockets) {
                watched.push(PollFd::new(&sockets.main, PollFlags::OUT));
            }
            if !socket::wait(&mut watched, deadline) {
                return Err(Error::Silent);
            }
            match socket::receive(&sockets.replies, room) {
                Received::Packet(packet) => {
                    match decode::<(u64, Reply)>(packet).ok_or(Error::Garbled)? {
                        (answered, reply) if answered == *number => return Ok(Some(reply)),
                        // Its caller gave up.
                        (_, Reply::Binding(binding)) => {
                            self.with(|state| state.say(&FromClient::Release(binding)))
                        }
                        _ => {}
                    }
                }
                Received::Nothing => {}
                Received::Oversized(_) => return Err(Error::Garbled),
                Received::Closed => return Ok(None),
            }
        }
    }

    /// Hands over what is unsent, at most until `deadline`. No call waits for a restart after it.
    pub fn close(&self, deadline: Instant) {
        let mut state = self.state.lock();
        state.is_closing = true;
        self.returned.notify_all();
        while let Some(sockets) = state.sockets.clone() {
            state.backlog.flush(&sockets.main);
            let wait = || socket::wait(&mut [PollFd::new(&sockets.main, PollFlags::OUT)], deadline);
            if state.backlog.is_empty() || !MutexGuard::unlocked(&mut state, wait) {
                return;
            }
        }
    }
}
