//! A random simulation of many hosts on a lossy network, in virtual time.
//!
//! One seed decides all connects, losses, delays and crashes, so a failure can be repeated. `Host`
//! and `Resolver` check each step.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::panic::catch_unwind;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ibcm_cm_core::{RandomChoices, ReadDepths, State};
use ibcm_mad::cm::{Message, RejectReason};
use ibcm_mad::{CommId, Mtu, ServiceId};
use ibcm_sidr::LookupId;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::check::Checked;
use crate::fabric::Packet;
use crate::host::{Host, Output};
use crate::resolver::Resolver;
use crate::session::Call;

const HOSTS: u8 = 8;
const CONNECTS: u64 = 200;
const LOOKUPS: u64 = 20;
/// Connects, lookups and crashes fall within this many milliseconds.
const BUSY: u64 = 120_000;
const CRASHES: u64 = 6;
const DUPLICATION: f64 = 0.05;
const RESENDS: u8 = 15;
/// The limit on a world's steps. Only hosts that answer each other for ever reach it.
const MAX_STEPS: u64 = CONNECTS * 1000;
const MTUS: [Mtu; 5] =
    [Mtu::Bytes256, Mtu::Bytes512, Mtu::Bytes1024, Mtu::Bytes2048, Mtu::Bytes4096];
const CALLS: [Call; 8] = [
    Call::Accept,
    Call::AcceptLess,
    Call::Confirm,
    Call::Notify,
    Call::Reject,
    Call::Disconnect,
    Call::LoadAlternate,
    Call::Release,
];

/// What goes wrong, besides duplication, delay, reordering and slow applications.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// The percentage of packets lost. With `None`, the seed picks one from 0 to 30.
    pub loss: Option<u8>,
    /// Hosts crash and reboot, and applications make random calls.
    pub chaos: bool,
}

/// What happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Connects begun.
    pub connects: u64,
    /// Passive ends established. Without chaos, each means that its active end was too.
    pub connected: u64,
    /// SIDR lookups begun.
    pub lookups: u64,
    /// SIDR lookups answered.
    pub resolved: u64,
    /// MADs sent.
    pub sent: u64,
    /// MADs that the network lost.
    pub lost: u64,
    /// Hosts that crashed.
    pub crashes: u64,
    /// REJs that called a connection stale.
    pub stale: u64,
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.connects += other.connects;
        self.connected += other.connected;
        self.lookups += other.lookups;
        self.resolved += other.resolved;
        self.sent += other.sent;
        self.lost += other.lost;
        self.crashes += other.crashes;
        self.stale += other.stale;
    }
}

#[derive(Clone)]
enum Action {
    Connect,
    Arrival(Rc<Packet>),
    /// An application's call, which is made only if the connection is still in this state.
    Call(CommId, State, Call),
    Lookup,
    FinishLookup(LookupId),
    Timers,
    Crash,
}

struct World {
    chaos: bool,
    loss: f64,
    random: StdRng,
    now: Instant,
    hosts: Vec<Host>,
    resolvers: Vec<Resolver>,
    /// When each host is, or was, back from its last crash.
    up_from: Vec<Instant>,
    planned_actions: BTreeMap<(Instant, u64), (u8, Action)>,
    scheduled: u64,
    totals: Totals,
}

/// Runs one world of 8 hosts, 200 connects and 20 lookups until all is quiet. An error names the
/// check that broke and the command that breaks it again.
pub fn simulate(scenario: Scenario, seed: u64) -> Result<Totals, String> {
    let outcome = catch_unwind(|| World::new(scenario, seed).run());
    outcome.unwrap_or_else(|_| Err("panic".to_owned())).map_err(|broken| {
        let chaos = if scenario.chaos { " --chaos" } else { "" };
        let loss = scenario.loss.map(|loss| format!(" --loss {loss}")).unwrap_or_default();
        format!("{broken}\nto repeat: ibcm-sim simulate --seed {seed} --worlds 1{chaos}{loss}")
    })
}

fn boot(number: u8, random: &mut StdRng) -> Host {
    Host::boot(number, Box::new(RandomChoices::from_seed(random.random())))
}

impl World {
    fn new(Scenario { loss, chaos }: Scenario, seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let now = Instant::now();
        let mut world = Self {
            chaos,
            loss: f64::from(loss.unwrap_or_else(|| random.random_range(0..=30))) / 100.0,
            hosts: (0..HOSTS).map(|number| boot(number, &mut random)).collect(),
            resolvers: (0..HOSTS).map(Resolver::boot).collect(),
            random,
            now,
            up_from: vec![now; HOSTS.into()],
            planned_actions: BTreeMap::new(),
            scheduled: 0,
            totals: Totals::default(),
        };
        let crashes = if chaos { CRASHES } else { 0 };
        let plan =
            [(Action::Connect, CONNECTS), (Action::Lookup, LOOKUPS), (Action::Crash, crashes)];
        for (what, count) in plan {
            for _ in 0..count {
                let (host, after) = (world.random.random_range(0..HOSTS), world.within(BUSY));
                world.schedule(after, host, what.clone());
            }
        }
        world
    }

    fn within(&mut self, milliseconds: u64) -> Duration {
        Duration::from_micros(self.random.random_range(1..milliseconds * 1000))
    }

    /// A random delay for a packet or an application. Most are short, but 5% may last for several
    /// resend intervals.
    fn delay(&mut self) -> Duration {
        let longest = if self.random.random_bool(0.05) { 20_000 } else { 10 };
        self.within(longest)
    }

    fn schedule(&mut self, after: Duration, host: u8, what: Action) {
        self.scheduled += 1;
        self.planned_actions.insert((self.now + after, self.scheduled), (host, what));
    }

    /// Takes the earliest timer or planned action, with its time and its host.
    fn next(&mut self) -> Option<(Instant, u8, Action)> {
        let timers = self.hosts.iter().zip(&self.resolvers).flat_map(|(host, resolver)| {
            let deadlines = [host.endpoint.next_deadline(), resolver.lookups.next_deadline()];
            deadlines.into_iter().flatten().map(|when| (when, host.number))
        });
        let planned = self.planned_actions.first_key_value().map(|(&(when, _), _)| when);
        match timers.min() {
            Some((when, host)) if planned.is_none_or(|planned| when < planned) => {
                Some((when, host, Action::Timers))
            }
            _ => {
                self.planned_actions.pop_first().map(|((when, _), (host, what))| (when, host, what))
            }
        }
    }

    fn run(mut self) -> Checked<Totals> {
        for _ in 0..MAX_STEPS {
            let Some((when, host, what)) = self.next() else { return self.finish() };
            self.now = when;
            let output = self.step(host, what)?;
            let (lookups, resolved) = self.resolvers[usize::from(host)].collect()?;
            self.totals.resolved += resolved;
            for packet in output.packets.into_iter().chain(lookups) {
                self.transmit(packet);
            }
            for (id, state) in output.entered {
                self.react(host, id, state);
            }
        }
        Err("one ending: the network never falls quiet".to_owned())
    }

    fn finish(self) -> Checked<Totals> {
        for host in &self.hosts {
            host.check_progress()?;
            ensure!(host.endpoint.is_empty(), "no leak: {:?}", host.endpoint.snapshots());
        }
        self.resolvers.iter().try_for_each(Resolver::check_ended)?;
        Ok(self.totals)
    }

    fn step(&mut self, number: u8, what: Action) -> Checked<Output> {
        let (now, index) = (self.now, usize::from(number));
        let down_for = self.up_from[index].saturating_duration_since(now);
        let (host, resolver) = (&mut self.hosts[index], &mut self.resolvers[index]);
        match what {
            Action::Connect | Action::Lookup if !down_for.is_zero() => {
                self.schedule(down_for, number, what)
            }
            _ if !down_for.is_zero() => {}
            Action::Connect => {
                self.totals.connects += 1;
                let to = (number + self.random.random_range(1..HOSTS)) % HOSTS;
                let mtu = *MTUS.choose(&mut self.random).expect("there are MTUs");
                let depths = ReadDepths {
                    responder_resources: self.random.random_range(0..=16),
                    initiator_depth: self.random.random_range(0..=16),
                };
                let resends =
                    if self.chaos { self.random.random_range(0..=RESENDS) } else { RESENDS };
                return host.connect(now, (to, mtu), depths, resends);
            }
            Action::Lookup => {
                self.totals.lookups += 1;
                let to = (number + self.random.random_range(1..HOSTS)) % HOSTS;
                let service = ServiceId(self.random.random());
                let id = resolver.ask(now, (to, service), RESENDS, host.endpoint.choices());
                if self.chaos && self.random.random_bool(0.2) {
                    self.finish_lookup_later(number, id);
                }
            }
            Action::Arrival(packet) if packet.is_sidr() => {
                if let Some(id) = resolver.deliver(now, &packet)? {
                    self.finish_lookup_later(number, id);
                }
            }
            Action::FinishLookup(id) => resolver.finish_lookup(now, id)?,
            Action::Arrival(packet) => return host.deliver(now, &packet),
            Action::Call(id, state, call) => {
                if host.sessions.get(&id).is_some_and(|session| session.state == state) {
                    return host.call(now, id, call);
                }
            }
            Action::Timers => {
                host.endpoint.handle_timers(now);
                resolver.lookups.handle_timers(now);
                return host.collect(now, None, None);
            }
            Action::Crash => {
                host.check_progress()?;
                (*host, *resolver) = (boot(number, &mut self.random), Resolver::boot(number));
                self.totals.crashes += 1;
                self.up_from[index] = now + self.within(20_000);
            }
        }
        Ok(Output::default())
    }

    fn finish_lookup_later(&mut self, host: u8, id: LookupId) {
        let delay = self.delay();
        self.schedule(delay, host, Action::FinishLookup(id));
    }

    fn transmit(&mut self, packet: Packet) {
        self.totals.sent += 1;
        if let Message::Reject(reject) = &packet.message {
            self.totals.stale += u64::from(reject.reason == RejectReason::StaleConnection);
        }
        if self.random.random_bool(self.loss) {
            self.totals.lost += 1;
            return;
        }
        let packet = Rc::new(packet);
        for _ in 0..=u8::from(self.random.random_bool(DUPLICATION)) {
            let delay = self.delay();
            self.schedule(delay, packet.to, Action::Arrival(packet.clone()));
        }
    }

    /// Plans the application's next call.
    fn react(&mut self, host: u8, id: CommId, state: State) {
        while self.chaos && self.random.random_bool(0.3) {
            let call = *CALLS.choose(&mut self.random).expect("there are calls");
            let delay = self.delay();
            self.schedule(delay, host, Action::Call(id, state, call));
        }
        let active = self.hosts[usize::from(host)].sessions[&id].active;
        let (call, after) = match state {
            State::RequestReceived if self.random.random() => (Call::AcceptLess, self.delay()),
            State::RequestReceived => (Call::Accept, self.delay()),
            State::ReplyReceived => (Call::Confirm, self.delay()),
            State::Established if !active => {
                self.totals.connected += 1;
                (Call::Disconnect, self.within(60_000))
            }
            State::Established if self.chaos => (Call::Disconnect, self.within(60_000)),
            // Long enough for the passive end to be established, or to give up.
            State::Established => (Call::Disconnect, Duration::from_secs(3600)),
            State::DisconnectReceived => (Call::Disconnect, self.delay()),
            State::Idle => (Call::Release, self.delay()),
            State::RequestSent | State::ReplySent | State::DisconnectSent | State::TimeWait => {
                return;
            }
        };
        self.schedule(after, host, Action::Call(id, state, call));
    }
}
