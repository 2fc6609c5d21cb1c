//! Two ends, a broker and the queues between them, which move one step at a time.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ibcm_broker::Slot;
use ibcm_broker::protocol::{FromBroker, FromClient, decode, encode};
use ibcm_broker::router::{Availability, Output, RecordKey, Router};
use ibcm_cm_core::{Choices, CountingChoices, Endpoint, RepParams, ResendPolicy, State, Transmit};
use ibcm_mad::cm::{CmMad, RejectReason};
use ibcm_mad::{CommId, Qpn};

use crate::fixtures::{arrival, binding, link, proposal, via};

pub const BROKER: u8 = 1;
pub const REMOTE: u8 = 2;
/// The ends' slots. The first end connects, and the second listens.
pub const SLOTS: [Slot; 2] = [Slot(1), Slot(2)];

/// What the applications do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plan {
    Stay,
    Disconnect([bool; 2]),
    RefuseRequest,
    RejectRequest,
    RejectReply,
    GiveUp,
}

pub struct End {
    pub cm: Endpoint,
    pub host: u8,
    pub alive: bool,
    up: VecDeque<FromClient>,
    down: VecDeque<FromBroker>,
}

pub struct World {
    pub ends: [End; 2],
    pub router: Router,
    pub store: BTreeMap<RecordKey, Vec<u8>>,
    pub plan: Plan,
    /// How many MADs have crossed the wire.
    pub carried: usize,
    /// How many requests the listener has been offered.
    pub offered: usize,
    lost: Option<usize>,
    wire: VecDeque<(u8, u8, Vec<u8>)>,
    start: Instant,
    now: Duration,
}

impl World {
    pub fn new(hosts: [u8; 2], plan: Plan, lost: Option<usize>) -> Self {
        let mut ends = [0, 1].map(|end| {
            let choices: Box<dyn Choices> =
                Box::new(CountingChoices { comm_id: 7, psn: 8, transaction_id: 9 });
            let mut cm = Endpoint::new(SLOTS[end].confine(choices));
            if hosts[end] == BROKER {
                cm.report_closed();
            }
            End { cm, host: hosts[end], alive: true, up: VecDeque::new(), down: VecDeque::new() }
        });
        let start = Instant::now();
        ends[0].cm.connect_with(
            start,
            &mut link(hosts[0], hosts[1]),
            &proposal(),
            ResendPolicy::Early,
            ibcm_mad::cm::CLASS_VERSION,
        );
        let (router, store, wire, now) = Default::default();
        let mut world =
            Self { ends, router, store, plan, carried: 0, offered: 0, lost, wire, start, now };
        world.listen();
        world.drain();
        world
    }

    fn listen(&mut self) {
        if self.ends[1].host == BROKER && self.ends[1].alive {
            self.router.listen(SLOTS[1], binding());
        }
    }

    /// The states of an end's connections that are not over.
    pub fn open(&self, end: usize) -> Vec<State> {
        let states = self.ends[end].cm.snapshots().into_iter().map(|it| it.state);
        states.filter(|state| !matches!(state, State::TimeWait | State::Idle)).collect()
    }

    /// Kills a client. With `heard`, the broker first reads what the client has written.
    pub fn kill_client(&mut self, end: usize, heard: bool) {
        while heard && self.read_client(end) {}
        self.ends[end].alive = false;
        self.ends[end].up.clear();
        self.router.stop_listening(SLOTS[end], &binding());
        self.router.clean_up(self.now, SLOTS[end]);
        self.drain();
    }

    /// Restarts the broker, of whose state only `store` survives.
    pub fn restart_broker(&mut self, also_dead: Option<usize>) {
        self.router = Router::default();
        for (&key, bytes) in &self.store {
            self.router.restore(key, decode(bytes).unwrap(), ibcm_mad::cm::CLASS_VERSION);
        }
        if let Some(end) = also_dead {
            self.ends[end].alive = false;
        }
        self.listen();
        for (end, slot) in self.ends.iter_mut().zip(SLOTS).filter(|(end, _)| end.host == BROKER) {
            end.up.clear();
            end.down.clear();
            if end.alive {
                end.down.extend(self.router.recorded(slot).into_iter().map(FromBroker::Recorded));
            } else {
                self.router.clean_up(self.now, slot);
            }
        }
        self.drain();
    }

    /// Does one thing that needs no timer, and says whether there was one.
    pub fn step(&mut self) -> bool {
        let moved = self.emit()
            || (0..2).any(|end| self.read_client(end) || self.read_broker(end))
            || (0..2).any(|end| self.act(end))
            || self.carry();
        self.drain();
        moved
    }

    pub fn resend_early(&mut self) {
        for End { cm, .. } in &mut self.ends {
            cm.snapshots().iter().for_each(|held| cm.resend_early(held.id));
        }
        self.drain();
    }

    pub fn settle(&mut self) {
        assert!((0..1000).any(|_| !self.step()), "MADs circle for ever");
    }

    /// Goes on until no timer is left.
    pub fn run_out(&mut self) {
        for _ in 0..1000 {
            self.settle();
            let live = self.ends.iter().filter(|end| end.alive);
            let deadlines = live.filter_map(|end| end.cm.next_deadline()).map(|at| at - self.start);
            let Some(next) = deadlines.chain(self.router.next_deadline()).min() else { return };
            self.now = self.now.max(next);
            while self.router.handle_timer(self.now) {}
            self.ends.iter_mut().for_each(|end| end.cm.handle_timers(self.start + self.now));
            self.drain();
        }
        panic!("timers run for ever");
    }

    fn drain(&mut self) {
        while let Some((key, record)) = self.router.poll_change() {
            match record {
                Some(record) => self.store.insert(key, encode(record)),
                None => self.store.remove(&key),
            };
        }
        for end in self.ends.iter_mut().filter(|end| end.alive) {
            while let Some(transmit) = end.cm.poll_transmit() {
                match end.host {
                    BROKER => {
                        end.up.push_back(FromClient::Send(transmit.via, transmit.mad.encode()))
                    }
                    host => self.wire.push_back((host, BROKER, transmit.mad.encode())),
                }
            }
            end.up.extend(std::iter::from_fn(|| end.cm.poll_closed()).map(FromClient::Forget));
        }
    }

    fn emit(&mut self) -> bool {
        let Some(output) = self.router.poll_output() else { return false };
        let mut tell = |slot: Slot, it| self.ends[usize::from(slot.0) - 1].down.push_back(it);
        match output {
            Output::Send(Transmit { via, mad }) => {
                let to = via.peer.vector.global.unwrap().gid.0[15];
                self.wire.push_back((BROKER, to, mad.encode()));
            }
            Output::Deliver(slot, via, bytes, at) => tell(slot, FromBroker::Mad(via, bytes, at)),
            Output::DeliverLast(slot, via, bytes) => tell(slot, FromBroker::LastMad(via, bytes)),
            Output::Stale(slot, id) => tell(slot, FromBroker::Stale(id)),
            _ => {}
        }
        true
    }

    fn read_client(&mut self, end: usize) -> bool {
        match self.ends[end].up.pop_front() {
            Some(FromClient::Send(via, bytes)) => {
                let transmit = Transmit { via, mad: CmMad::parse(&bytes).unwrap() };
                self.router.outgoing(self.now, SLOTS[end], transmit, None).unwrap();
            }
            Some(FromClient::Forget(names)) => self.router.forget(SLOTS[end], names),
            _ => return false,
        }
        true
    }

    fn read_broker(&mut self, end: usize) -> bool {
        let End { cm, down, alive: true, .. } = &mut self.ends[end] else { return false };
        match down.pop_front() {
            Some(FromBroker::Mad(_, bytes, _) | FromBroker::LastMad(_, bytes)) => {
                self.receive(end, &bytes)
            }
            Some(FromBroker::Stale(id)) => cm.end_stale(self.start + self.now, id),
            Some(FromBroker::Recorded(names)) => cm.report_if_ended(names),
            _ => return false,
        }
        true
    }

    fn receive(&mut self, end: usize, bytes: &[u8]) {
        let (host, peer) = (self.ends[end].host, self.ends[1 - end].host);
        let cm = &mut self.ends[end].cm;
        let incoming = cm.receive(self.start + self.now, via(peer), bytes);
        self.offered += usize::from(incoming.is_some());
        match incoming {
            Some(it) if self.plan == Plan::RefuseRequest => cm.refuse(it, RejectReason::Consumer),
            Some(it) => _ = cm.admit(it, link(host, peer), None),
            None => {}
        }
    }

    fn carry(&mut self) -> bool {
        let Some((from, to, bytes)) = self.wire.pop_front() else { return false };
        self.carried += 1;
        if self.lost == Some(self.carried - 1) {
            return true;
        }
        if to == REMOTE {
            self.receive(usize::from(self.ends[1].host == REMOTE), &bytes);
            return true;
        }
        let lives = [0, 1].map(|end| self.ends[end].alive && self.ends[end].host == BROKER);
        let availability = |slot, _| match (0..2).any(|end| lives[end] && SLOTS[end] == slot) {
            true => Availability::Ready,
            false => Availability::Nobody,
        };
        let mad = CmMad::parse(&bytes).ok();
        self.router.incoming(
            self.now,
            via(from),
            (bytes, mad.as_ref()),
            Ok(arrival(from, to)),
            &availability,
        );
        true
    }

    /// Makes an application's next call, and returns whether it had one to make.
    fn act(&mut self, end: usize) -> bool {
        let (now, plan) = (self.start + self.now, self.plan);
        let End { cm, alive: true, .. } = &mut self.ends[end] else { return false };
        let held = cm.snapshots().into_iter().filter(|it| !it.released);
        held.into_iter().any(|it| call(cm, now, it.id, plan, end))
    }
}

fn call(cm: &mut Endpoint, now: Instant, id: CommId, plan: Plan, end: usize) -> bool {
    match (cm.state(id), plan) {
        (State::RequestSent, Plan::GiveUp)
        | (State::RequestReceived, Plan::RejectRequest)
        | (State::ReplyReceived, Plan::RejectReply)
        | (State::TimeWait | State::Idle, _) => cm.release(now, id),
        (State::RequestReceived, _) => {
            let acceptance = RepParams {
                ece: Default::default(),
                qpn: Qpn(0x5e),
                rnr_retry_count: 4,
                flow_control: false,
                srq: false,
                private_data: [2; 196],
            };
            cm.accept_with(now, id, &acceptance, ResendPolicy::Early).unwrap();
        }
        (State::ReplyReceived, _) => cm.send_rtu(now, id).unwrap(),
        (State::Established, Plan::Disconnect(who)) if who[end] => cm.disconnect(now, id).unwrap(),
        (State::DisconnectReceived, _) => cm.disconnect(now, id).unwrap(),
        _ => return false,
    }
    true
}
