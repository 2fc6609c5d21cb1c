//! A client's sockets to the broker, and the state that it restores when the broker restarts.
//!
//! The main socket carries MADs and other messages in both directions. A second socket carries only
//! the replies to calls, so that a caller can block on it while another thread reads MADs.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ibcm_cm_core::id::{Address, Binding, IdKey};
use ibcm_cm_core::{CommIds, PortId, Via};
use ibcm_host::{FIRST_FREE_TOKEN, JoinRequest, Reach};
use ibcm_mad::cm::PortSpace;
use ibcm_mad::{CommId, ServiceId};
use ibcm_mcast::Group;
use ibcm_sys::{Condvar, Mutex, MutexGuard, Poller, Private};
use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags};
use smallvec::SmallVec;

use super::leased_ports::LeasedPorts;
use super::port_filter::PortFilter;
use crate::leases::Leases;
use crate::protocol::{
    Call, DEFAULT_TOS, FromBroker, FromClient, LATER_PORTS, LEASES, MAX_BROKER_PACKET,
    OWN_VERSION_ONLY, Query, Reply, SlotToken, VERSIONS, decode,
};
use crate::socket::{self, Backlog, BlockingConn, CALL_TIMEOUT, Inbox, Received};
use crate::{About, Error, Result, ServedPort, Slot};

/// The poller's token for the main socket.
pub(super) const SOCKET: u64 = FIRST_FREE_TOKEN;
/// MADs are dropped once the backlog has this many packets. Other messages are never dropped, as
/// their number is bounded by the resources that the process holds.
const MAX_UNSENT: usize = 65_536;
/// How long the background thread waits for a restarted broker's handshake.
const RETURN_TIMEOUT: Duration = Duration::from_secs(2);

/// The limit of `State::forgotten`. An entry that falls out only costs a needless `Forget`.
const MAX_FORGOTTEN: usize = 256;

pub(super) struct BrokerConn {
    path: PathBuf,
    filter: PortFilter,
    slot_token: SlotToken,
    /// Whether the first broker reported the ports' reach. If it did not, this client sees all its
    /// connections in class version 2, and each later broker must translate in the same way.
    knows_versions: bool,
    pub state: Mutex<State>,
    /// Notified when the broker is back, or when the client closes.
    returned: Condvar,
    /// The latest call's number, and room for its reply. Held throughout a call.
    calling: Mutex<(u64, Inbox<1>)>,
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
    liveness_lock: Option<Private<OwnedFd>>,
    /// The broker's ports that this client uses. The broker expels a client that sends on another.
    pub ports: Vec<ServedPort>,
    /// The value of `ibcmd --tos`.
    pub default_tos: Option<u8>,
    pub reach: Vec<(PortId, Reach)>,
    pub backlog: Backlog,
    /// Whether the poller waits for the socket to become writable. `None` if it is not watched.
    awaits_room: Option<bool>,
    pub unsent: u64,
    /// The last mismatched protocol version that was logged, so that it is logged only once.
    other_version: Option<u16>,
    /// The background thread has stopped, so the broker will not be found again.
    pub is_closing: bool,
    /// The client's bindings, each with whether it listens.
    pub bindings: HashMap<ServiceId, SmallVec<[(Binding, bool); 1]>>,
    /// None while the broker is away, or if it grants no leases.
    pub leased: Option<LeasedPorts>,
    /// Our comm ID and the peer's, for each connection whose record the broker dropped when it saw
    /// the DREP. Those connections need no `Forget`.
    forgotten: VecDeque<[CommId; 2]>,
    /// The groups that were asked for, each with the last result that the stack was given.
    pub groups: HashMap<(IdKey, Address), (JoinRequest, Option<Group>)>,
    /// The unanswered queries, each with its deadline.
    pub queries: HashMap<IdKey, (Query, Instant)>,
    /// When to look for the broker, if it is away, and for overdue queries.
    pub next_review: Option<Instant>,
}

impl State {
    /// Sends or queues a message. While the broker is away the message is dropped, and `restore`
    /// brings the next broker up to date.
    pub fn send_message(&mut self, message: &FromClient<&[u8]>) {
        if let Some(sockets) = &self.sockets {
            self.backlog.send(&sockets.main, message);
        }
    }

    /// Asks for more ports if few are left, and does not wait for them.
    pub fn top_up_lease(&mut self, wildcard: Address, space: PortSpace) {
        if self.leased.as_mut().is_some_and(|leased| leased.should_ask(wildcard, space)) {
            self.send_message(&FromClient::Lease(wildcard, space));
        }
    }

    pub fn note_forgotten(&mut self, ours: CommId, theirs: CommId) {
        self.forgotten.truncate(MAX_FORGOTTEN);
        self.forgotten.push_front([ours, theirs]);
    }

    /// Notes a REP. An earlier DREP for this comm ID cannot have dropped the broker's record, which
    /// had no peer yet, so the connection still needs its `Forget`.
    pub fn note_reply(&mut self, ours: CommId) {
        self.forgotten.retain(|&[known, _]| known != ours);
    }

    pub fn forget(&mut self, ids: CommIds) {
        let pair = ids.ours.zip(ids.theirs).map(|(ours, (.., theirs))| [ours, theirs]);
        match self.forgotten.iter().rposition(|&known| Some(known) == pair) {
            Some(index) => _ = self.forgotten.remove(index),
            None => self.send_message(&FromClient::Forget(ids)),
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

    /// Switches to the sockets and settings of a completed handshake.
    fn enter(
        &mut self,
        Welcome { sockets, liveness_lock, leases, default_tos, reach, .. }: Welcome,
    ) {
        (self.default_tos, self.reach) = (default_tos, reach);
        (self.sockets, self.backlog) = (Some(Arc::new(sockets)), Backlog::default());
        self.liveness_lock = liveness_lock.or(self.liveness_lock.take());
        // The ports of an earlier lease that are in use become ordinary bindings.
        self.leased = leases.map(LeasedPorts::new);
        self.forgotten.clear();
    }

    /// Tells a restarted broker all that this client holds, and repeats the open queries.
    fn restore(&mut self) {
        let bindings = self
            .bindings
            .values()
            .flatten()
            .map(|&(it, listens)| FromClient::StillBound(it, listens));
        let groups = self
            .groups
            .iter()
            .map(|(&(id, _), &(request, _))| FromClient::StillJoined(id, request));
        let queries = self.queries.iter().map(|(&id, (query, end))| {
            FromClient::Ask(id, query.clone(), end.saturating_duration_since(Instant::now()))
        });
        let all: Vec<_> =
            bindings.chain(groups).chain([FromClient::Restored]).chain(queries).collect();
        all.iter().for_each(|message| self.send_message(message));
    }
}

/// The result of a handshake.
struct Welcome {
    slot_token: SlotToken,
    sockets: Sockets,
    liveness_lock: Option<Private<OwnedFd>>,
    leases: Option<Leases>,
    default_tos: Option<u8>,
    reach: Vec<(PortId, Reach)>,
}

/// The sender's and the receiver's comm ID, if a MAD is a DREP. Nothing else of it is parsed.
fn ids_of_drep(mad: &[u8]) -> Option<[CommId; 2]> {
    const ATTRIBUTE: [u8; 2] = [0, 0x16];
    let id = |at: usize| Some(CommId(u32::from_be_bytes(*mad.get(at..)?.first_chunk()?)));
    if mad.get(16..18)? == ATTRIBUTE { Some([id(24)?, id(28)?]) } else { None }
}

/// Sends `Enter` and reads up to the welcome. The optional features that the client wants are named
/// by reserved port IDs in the list of ports.
fn handshake(
    conn: BlockingConn,
    ports: &[ServedPort],
    slot_token: Option<SlotToken>,
    (knows_versions, filter): (bool, &PortFilter),
) -> Result<Welcome> {
    let name = std::fs::read("/proc/self/comm").unwrap_or_default();
    let name = String::from_utf8_lossy(&name).trim_end().to_owned();
    let mut ports: Vec<_> =
        ports.iter().map(|port| port.id).chain([LATER_PORTS, LEASES, DEFAULT_TOS]).collect();
    ports.extend(knows_versions.then_some(VERSIONS));
    ports.extend(filter.beside_kernel.then_some(OWN_VERSION_ONLY));
    conn.send_message(&FromClient::Enter(name, ports, slot_token));
    let (mut default_tos, mut reach) = (None, Vec::new());
    let (answer, passed) = loop {
        match conn.next()? {
            (FromBroker::DefaultTos(tos), _) => default_tos = Some(tos),
            (FromBroker::Reach(all), _) => reach = all,
            other => break other,
        }
    };
    let mut passed = passed.into_iter();
    let (slot_token, leases) = match answer {
        FromBroker::Welcome(slot_token) => (slot_token, None),
        FromBroker::WelcomeWithLeases(slot_token) => {
            (slot_token, Some(Leases::open(passed.next().ok_or(Error::Garbled)?)?))
        }
        _ => return Err(Error::Garbled),
    };
    let sockets = Sockets { main: conn.socket, replies: passed.next().ok_or(Error::Garbled)? };
    Ok(Welcome { slot_token, sockets, liveness_lock: passed.next(), leases, default_tos, reach })
}

impl BrokerConn {
    pub fn enter(
        conn: BlockingConn,
        path: &Path,
        filter: PortFilter,
        ports: Vec<ServedPort>,
        poller: Arc<Poller>,
    ) -> Result<Self> {
        let welcome = handshake(conn, &ports, None, (true, &filter))?;
        let knows_versions = !welcome.reach.is_empty();
        let (slot_token, mut state) = (welcome.slot_token, State { ports, ..State::default() });
        state.enter(welcome);
        // Most connects use IPv4 and the TCP port space. With a lease, even the first needs no
        // call.
        state.top_up_lease(SocketAddr::from(([0; 4], 0)).into(), PortSpace::Tcp);
        state.watch(&poller);
        Ok(Self {
            path: std::path::absolute(path)?,
            filter,
            slot_token,
            knows_versions,
            state: Mutex::new(state),
            returned: Condvar::new(),
            calling: Mutex::new((0, Inbox::new(MAX_BROKER_PACKET))),
            poller,
        })
    }

    pub fn slot(&self) -> Slot {
        self.slot_token.slot
    }

    /// A port's reach for this client, if the broker has told it.
    pub fn reach(&self, port: PortId) -> Option<Reach> {
        let told = self.state.lock().reach.iter().find(|(id, _)| *id == port)?.1.clone();
        Some(if self.filter.beside_kernel { Reach::by_choice() } else { told })
    }

    /// Follows the broker's new list of ports, and returns whether this client's ports changed.
    pub fn take_ports(&self, broker: &About) -> bool {
        let wanted = self.filter.among(broker);
        let is_news = self.state.lock().ports != wanted;
        if is_news {
            self.with(|state| {
                state.send_message(&FromClient::Ports(wanted.iter().map(|port| port.id).collect()));
                state.ports = wanted;
            });
        }
        is_news
    }

    /// Tries once to reconnect, and returns whether it did. An error means that the broker has
    /// dismissed this client for good.
    pub fn try_return(&self) -> Result<bool> {
        let attempt = || match BlockingConn::start(&self.path, Instant::now() + RETURN_TIMEOUT)? {
            Some((conn, FromBroker::About(broker))) => {
                let ports = self.filter.among(&broker);
                // The broker may have started before our device appeared.
                if ports.is_empty() {
                    Err(Error::Silent)
                } else {
                    let wishes = (self.knows_versions, &self.filter);
                    Ok((handshake(conn, &ports, Some(self.slot_token), wishes)?, ports))
                }
            }
            _ => Err(Error::Silent),
        };
        match attempt() {
            Ok((welcome, ports)) => {
                let mut state = self.state.lock();
                state.ports = ports;
                state.enter(welcome);
                state.restore();
                state.watch(&self.poller);
                self.returned.notify_all();
                tracing::info!("ibcmd is back");
                Ok(true)
            }
            Err(dismissal @ Error::Dismissed(_)) => Err(dismissal),
            Err(mismatch @ Error::Version { theirs }) => {
                if self.state.lock().other_version.replace(theirs) != Some(theirs) {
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

    /// Runs `work` on the state. If it leaves a backlog, the poller is set to wait for room.
    pub fn with<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = work(&mut state);
        state.watch(&self.poller);
        result
    }

    pub fn send_mad(&self, via: Via, bytes: &[u8]) {
        self.with(|state| {
            let is_served =
                state.sockets.is_some() && state.ports.iter().any(|port| port.id == via.port);
            if !is_served || state.backlog.len() >= MAX_UNSENT {
                return state.unsent += 1;
            }
            state.send_message(&FromClient::Send(via, bytes));
            if let Some([ours, theirs]) = ids_of_drep(bytes).filter(|_| state.leased.is_some()) {
                state.note_forgotten(ours, theirs);
            }
        });
    }

    /// Makes a call, and repeats it if the broker restarts meanwhile. While the caller holds the
    /// returned guard, the client cannot switch to another broker, so the caller can record the
    /// result before `restore` runs.
    pub fn call(&self, call: &Call) -> ibcm_host::Result<(Reply, MutexGuard<'_, State>)> {
        let deadline = Instant::now() + CALL_TIMEOUT;
        let mut calling = self.calling.try_lock_until(deadline).ok_or(Error::Silent)?;
        let mut failed = None;
        loop {
            let sockets =
                self.sockets_other_than(failed.as_ref(), deadline).ok_or(Error::Silent)?;
            calling.0 += 1;
            self.with(|state| {
                if state.sockets.iter().any(|now| Arc::ptr_eq(now, &sockets)) {
                    state.send_message(&FromClient::Call(calling.0, call.clone()));
                }
            });
            let reply = self.await_reply(&sockets, &mut calling, deadline)?;
            let state = self.state.lock();
            match reply.filter(|_| state.sockets.iter().any(|now| Arc::ptr_eq(now, &sockets))) {
                Some(Reply::Failed(error)) => return Err(error.into()),
                Some(reply) => return Ok((reply, state)),
                None => failed = Some(sockets),
            }
        }
    }

    /// Waits for a connection to the broker other than the one that has failed.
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

    /// Flushes the backlog if `sockets` is still the connection in use. Returns whether packets for
    /// it remain.
    fn flush_to(&self, sockets: &Sockets) -> bool {
        let mut state = self.state.lock();
        state.sockets.as_deref().is_some_and(|now| std::ptr::eq(now, sockets)) && {
            state.backlog.flush(&sockets.main);
            !state.backlog.is_empty()
        }
    }

    /// Waits for the reply to call `number`. Returns `None` if the broker has gone.
    fn await_reply(
        &self,
        sockets: &Sockets,
        (number, inbox): &mut (u64, Inbox<1>),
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
            match inbox.receive(sockets.replies.as_fd()).next() {
                Some(Received::Packet(packet)) => {
                    match decode::<(u64, Reply)>(packet).ok_or(Error::Garbled)? {
                        (answered, reply) if answered == *number => return Ok(Some(reply)),
                        // This answers an earlier bind that timed out, so nobody has the binding.
                        (_, Reply::Binding(binding)) => {
                            self.with(|state| state.send_message(&FromClient::Release(binding)))
                        }
                        _ => {}
                    }
                }
                None => {}
                Some(Received::Oversized(_)) => return Err(Error::Garbled),
                Some(Received::Closed) => return Ok(None),
            }
        }
    }

    /// Sends the backlog, waiting at most until `deadline`. From then on, calls fail and do not
    /// wait for the broker to restart.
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
