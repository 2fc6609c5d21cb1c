//! All that talks to the subnet administrator of one InfiniBand port: paths, groups and IPoIB.
//!
//! The SA client, the memberships and our IPoIB interfaces do no MAD I/O themselves. `Subnet` keeps
//! them under one lock. After each call it passes their requests and answers between them, and
//! sends the resulting MADs.

use std::collections::HashSet;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::addr::Ipoib;
use ibcm_cm_core::id::IdKey;
use ibcm_mad::port::{MadAddress, MadPort};
use ibcm_mad::sa::Status;
use ibcm_mad::{Gid, Guid, Lid};
use ibcm_mcast::{self as mcast, CallId, Memberships};
use ibcm_sa_client::{self as sa, Answer, SaClient, SaError, Settings};
use ibcm_sys::{Cache, Condvar, Mutex};

use crate::ipoib::Interface;
use crate::outcome::{Member, Outcome};

/// A port with no events is polled this often for another LID or SM, while that matters.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// How often a port with no events checks a membership. That is the only way to notice an SM that
/// has restarted at the same LID.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// How long a node's GUID is awaited, and how long the answer or its lack then holds.
const NODE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_CACHED_NODES: usize = 4096;

/// Who awaits an answer of the subnet administrator.
pub(crate) enum Requester {
    Path(IdKey),
    Groups(CallId),
    MembershipCheck,
    Node(Lid),
}

pub(crate) struct Subnet {
    pub mads: Arc<dyn MadPort>,
    state: Mutex<State>,
    changed: Condvar,
}

pub(crate) struct State {
    pub client: SaClient<Requester>,
    pub groups: Memberships<Member>,
    /// One for each partition in which the port has an IP address.
    pub interfaces: Vec<Interface>,
    nodes: Cache<Lid, Option<Guid>>,
    asked_nodes: HashSet<Lid>,
    outcomes: Vec<Outcome>,
    has_events: bool,
    /// Something has failed, and no event may come to say that it would work now.
    needs_poll: bool,
    polled: Instant,
    checked: Instant,
}

/// Whether the kernel's IPoIB may need a group. The SA keeps memberships by port, so our leave
/// would remove the kernel's membership too.
fn kernel_may_use(port: Gid, group: Gid) -> bool {
    Ipoib::on_port(port).iter().any(|interface| interface.may_use(group))
}

impl Subnet {
    pub fn new(mads: Arc<dyn MadPort>, settings: Settings) -> Self {
        let state = State {
            client: SaClient::new(settings, rand::random()),
            groups: Memberships::new(Gid::default()).staying_in(kernel_may_use),
            interfaces: Vec::new(),
            nodes: Cache::new(MAX_CACHED_NODES),
            asked_nodes: HashSet::new(),
            outcomes: Vec::new(),
            has_events: false,
            needs_poll: false,
            polled: Instant::now(),
            checked: Instant::now(),
        };
        Self { mads, state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Runs a call on the state, and then sends the MADs that result from it.
    pub fn with<R>(&self, call: impl FnOnce(&mut State, Instant) -> R) -> R {
        self.run(&mut self.state.lock(), call)
    }

    fn run<R>(&self, state: &mut State, call: impl FnOnce(&mut State, Instant) -> R) -> R {
        let now = Instant::now();
        let result = call(state, now);
        while state.step(now) {}
        while let Some(mad) = state.client.poll_transmit() {
            state.client.note_sent(self.mads.send(&mad));
        }
        result
    }

    /// Repeats a call until it is ready. `wake` has the receiving thread look at its deadlines.
    pub fn wait<R>(
        &self,
        wake: impl Fn(),
        mut call: impl FnMut(&mut State, Instant) -> Poll<R>,
    ) -> R {
        let mut state = self.state.lock();
        let mut is_first = true;
        loop {
            if let Poll::Ready(result) = self.run(&mut state, &mut call) {
                return result;
            }
            if std::mem::take(&mut is_first) {
                wake();
            }
            // Once the receiving thread has stopped, only we notice a deadline.
            if !self.changed.wait(&mut state, Some(Instant::now() + POLL_INTERVAL)) {
                self.run(&mut state, State::handle_timers);
            }
        }
    }

    /// Tells its parts where the port and its SM are now.
    pub fn set_port(&self, (lid, gid): (Lid, Gid), sa: Option<MadAddress>, has_events: bool) {
        self.with(|state, now| {
            (state.polled, state.has_events) = (now, has_events);
            state.client.set_port(now, lid, sa);
            state.groups.set_port(now, gid);
        });
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let state = self.state.lock();
        let at_once = (!state.outcomes.is_empty()).then(Instant::now);
        let own = [
            at_once,
            state.next_poll(),
            state.client.next_deadline(),
            state.groups.next_deadline(),
        ];
        own.into_iter().chain(state.interfaces.iter().map(Interface::next_deadline)).flatten().min()
    }

    /// Times out every pending query and join, for a port that has been removed.
    pub fn give_up(&self) -> Vec<Outcome> {
        const PAST_ALL_TIMEOUT: Duration = Duration::from_secs(86_400);
        let (mut state, then) = (self.state.lock(), Instant::now() + PAST_ALL_TIMEOUT);
        state.handle_timers(then);
        while state.step(then) {}
        state.interfaces.clear();
        std::mem::take(&mut state.outcomes)
    }

    /// Whether it is time to read the port's status, and to call [`set_port`](Self::set_port).
    pub fn take_poll(&self) -> bool {
        let mut state = self.state.lock();
        let is_due = state.next_poll().is_some_and(|due| due <= Instant::now());
        state.needs_poll &= !is_due;
        is_due
    }

    pub fn poll_again(&self) {
        self.state.lock().needs_poll = true;
    }

    /// Does what is due, and takes the answers that are ready.
    pub fn handle_timers(&self) -> Vec<Outcome> {
        self.with(State::handle_timers);
        self.changed.notify_all();
        std::mem::take(&mut self.state.lock().outcomes)
    }
}

impl State {
    /// The node that has a LID, if the subnet administrator names one. [`Outcome::Node`] follows
    /// a pending answer.
    pub fn node(&mut self, now: Instant, lid: Lid) -> Poll<Option<Guid>> {
        if let Some(&known) = self.nodes.get(now, &lid) {
            return Poll::Ready(known);
        }
        if self.asked_nodes.insert(lid) {
            self.client.node(now, lid, now + NODE_TIMEOUT, Requester::Node(lid));
        }
        Poll::Pending
    }

    /// Drops the cached paths and retries failed joins, after the P_Key table has changed.
    pub fn partitions_changed(&mut self, now: Instant) {
        self.client.forget_paths();
        self.interfaces.iter_mut().for_each(|own| own.rejoin_soon(now));
    }

    pub fn close_interfaces(&mut self, now: Instant, is_unwanted: impl Fn(&Interface) -> bool) {
        for interface in self.interfaces.extract_if(.., |own| is_unwanted(own)) {
            interface.close(now, &mut self.groups, &mut self.outcomes);
        }
    }

    fn next_poll(&self) -> Option<Instant> {
        let matters = self.client.wants_port_polled() || !self.groups.is_idle();
        // An SM that does not answer may have moved, for which mlx4 and mlx5 have no event.
        let is_in_doubt = self.needs_poll || self.client.has_unanswered();
        (matters && !self.has_events || is_in_doubt).then(|| self.polled + POLL_INTERVAL)
    }

    fn handle_timers(&mut self, now: Instant) {
        self.client.handle_timers(now);
        self.groups.handle_timers(now);
        self.check_memberships(now);
        self.interfaces
            .iter_mut()
            .for_each(|interface| interface.handle_timers(now, &mut self.groups));
    }

    fn check_memberships(&mut self, now: Instant) {
        if self.has_events || self.groups.is_idle() {
            self.checked = now;
        } else if now >= self.checked + CHECK_INTERVAL {
            self.checked = now;
            if let Some(call) = self.groups.membership_check() {
                self.client.member(now, call, now + CHECK_INTERVAL, Requester::MembershipCheck);
            }
        }
    }

    /// Passes one event, request or answer between the parts, and returns whether there was one.
    fn step(&mut self, now: Instant) -> bool {
        if let Some(event) = self.client.poll_event() {
            if matches!(event, sa::Event::SmChanged) {
                self.groups.sm_changed(now);
                self.interfaces.iter_mut().for_each(|own| own.rejoin_soon(now));
            }
        } else if let Some((id, call, deadline)) = self.groups.poll_call() {
            self.client.member(now, call, deadline, Requester::Groups(id));
        } else if let Some((requester, answer)) = self.client.poll_answer() {
            self.needs_poll |= matches!(answer, Err(SaError::TimedOut | SaError::NoSm));
            match (requester, answer) {
                (Requester::Path(id), Ok(Answer::Paths(records))) => {
                    self.outcomes.push(Outcome::Paths(id, Ok(records)))
                }
                (Requester::Path(id), Err(failure)) => {
                    self.outcomes.push(Outcome::Paths(id, Err(failure.into())))
                }
                (Requester::Groups(id), Ok(Answer::Member(record))) => {
                    self.groups.on_response(now, id, Ok(record))
                }
                (Requester::Groups(id), Err(failure)) => {
                    self.groups.on_response(now, id, Err(failure))
                }
                (Requester::Node(lid), answer) => {
                    let guid = if let Ok(Answer::Node(guid)) = answer { Some(guid) } else { None };
                    self.asked_nodes.remove(&lid);
                    self.nodes.insert(lid, guid, now + NODE_TIMEOUT);
                    self.outcomes.push(Outcome::Node);
                }
                (Requester::MembershipCheck, Err(SaError::Refused(Status::NoRecords))) => {
                    self.client.sm_restarted(now)
                }
                (Requester::MembershipCheck, Err(_)) | (_, Ok(_)) => {}
            }
        } else if let Some((member, event)) = self.groups.poll_event() {
            let outcome = match event {
                mcast::Event::Joined(group) | mcast::Event::Moved(group) => Ok(group),
                mcast::Event::Failed(failure) => Err(failure),
            };
            match member {
                Member::Id(id, address) => {
                    self.outcomes.push(Outcome::Group(id, address, outcome.map_err(Into::into)))
                }
                Member::Interface(pkey, address) => {
                    let interface =
                        self.interfaces.iter_mut().find(|interface| interface.pkey == pkey);
                    if let Some(interface) = interface {
                        interface.joined(now, address, outcome);
                    }
                }
            }
        } else {
            let (groups, outcomes) = (&mut self.groups, &mut self.outcomes);
            return self
                .interfaces
                .iter_mut()
                .any(|interface| interface.step(now, groups, outcomes));
        }
        true
    }
}
