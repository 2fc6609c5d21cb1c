//! Early resends: how soon they come, and what holds them back.

use std::collections::{BTreeMap, HashMap};

use ibcm_mad::cm::RejectReason;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

const MS: Duration = Duration::from_millis(1);
/// What one loss costs Linux, at least.
const LINUX: Duration = Duration::from_millis(4096);

impl Side {
    fn connect_quickly(&mut self, number: u32) {
        let proposal = ReqParams { qpn: Qpn(number), ..proposal() };
        self.id = self.cm.connect_with(
            self.now,
            &mut self.link,
            &proposal,
            ResendPolicy::Early,
            ibcm_mad::cm::CLASS_VERSION,
        );
    }

    /// When its next MAD or event comes, and what that is.
    fn next_output(&mut self) -> (Duration, String) {
        let start = self.now;
        let outputs = from_fn(|| Some((self.waits(), self.output()).1));
        let output = { outputs }.find(|output| !output.is_empty()).unwrap();
        (self.now - start, output)
    }
}

enum Action {
    Connect(u32),
    Arrival(usize, Box<CmMad>),
    Accept(CommId),
    Confirm(CommId),
}

/// A client and a server, whose applications do one thing at a time while their CMs run on.
struct Scenario {
    sides: [Side; 2],
    schedule: BTreeMap<(Instant, usize), Action>,
    planned: usize,
    one_way: Duration,
    work: Box<dyn FnMut(usize) -> Duration>,
    loses: Box<dyn FnMut(&str) -> bool>,
    busy_until: [Instant; 2],
    began: HashMap<CommId, Instant>,
    /// From each connect until its passive end was established.
    times: Vec<Duration>,
}

impl Scenario {
    fn new(loses: impl FnMut(&str) -> bool + 'static) -> Self {
        let mut sides = [(CLIENT, SERVER), (SERVER, CLIENT)]
            .map(|(host, peer)| Side::new(host, peer, RandomChoices::from_seed([host; 32])));
        let now = sides[0].now;
        sides[1].now = now;
        Self {
            sides,
            schedule: BTreeMap::new(),
            planned: 0,
            one_way: MS,
            work: Box::new(|_| 2 * MS),
            loses: Box::new(loses),
            busy_until: [now; 2],
            began: HashMap::new(),
            times: Vec::new(),
        }
    }

    fn plan(&mut self, when: Instant, what: Action) {
        self.planned += 1;
        self.schedule.insert((when, self.planned), what);
    }

    fn plan_work(&mut self, at: usize, what: Action) {
        self.busy_until[at] = self.busy_until[at].max(self.sides[at].now) + (self.work)(at);
        self.plan(self.busy_until[at], what);
    }

    fn run(&mut self, connects: u32, apart: Duration) {
        let start = self.sides[0].now;
        (0..connects).for_each(|it| self.plan(start + apart * it, Action::Connect(it)));
        loop {
            let planned = self.schedule.first_key_value().map(|(key, _)| key.0);
            let deadlines = self.sides.iter().filter_map(|side| side.cm.next_deadline());
            let Some(now) = deadlines.chain(planned).min() else { break };
            self.sides.iter_mut().for_each(|side| side.now = now);
            if planned == Some(now) {
                let (_, what) = self.schedule.pop_first().unwrap();
                self.perform(now, what);
            } else {
                self.sides.iter_mut().for_each(|side| side.cm.handle_timers(now));
            }
            (0..2).for_each(|at| self.drain(now, at));
        }
        assert_eq!(self.times.len(), connects as usize);
        self.times.sort();
    }

    fn perform(&mut self, now: Instant, what: Action) {
        let [client, server] = &mut self.sides;
        match what {
            Action::Connect(number) => {
                client.connect_quickly(number);
                self.began.insert(client.id, now);
            }
            Action::Arrival(at, mad) => {
                let before = self.sides[at].id;
                self.sides[at].gets(&mad);
                if self.sides[at].id != before {
                    self.plan_work(at, Action::Accept(self.sides[at].id));
                }
            }
            Action::Accept(id) => {
                let acceptance = RepParams { qpn: Qpn(id.0 >> 8), ..acceptance() };
                server.cm.accept_with(now, id, &acceptance, ResendPolicy::Early).unwrap();
            }
            Action::Confirm(id) => client.cm.send_rtu(now, id).unwrap(),
        }
    }

    fn drain(&mut self, now: Instant, at: usize) {
        while let Some(Transmit { mad, .. }) = self.sides[at].cm.poll_transmit() {
            if !(self.loses)(mad.message.name()) {
                self.plan(now + self.one_way, Action::Arrival(1 - at, Box::new(mad)));
            }
        }
        while let Some((id, event)) = self.sides[at].cm.poll_event() {
            match event {
                Event::Replied(_) => self.plan_work(at, Action::Confirm(id)),
                Event::Established => {
                    let client = self.sides[at].cm.connections[&id].peer_id();
                    self.times.push(now - self.began[&client]);
                }
                other => panic!("{other:?}"),
            }
        }
    }

    fn percent_resent(&self) -> f64 {
        let total = self.sides[0].cm.counters() + self.sides[1].cm.counters();
        100.0 * total.resent as f64 / total.sent as f64
    }
}

#[test]
fn one_lost_message_of_a_first_connect_costs_under_a_fiftieth_of_linuxs_wait() {
    for lost in ["REQ", "REP", "RTU"] {
        let mut first = true;
        let mut scenario = Scenario::new(move |name| name == lost && std::mem::take(&mut first));
        scenario.run(1, MS);
        assert!((20 * MS..LINUX / 50).contains(&scenario.times[0]), "{lost}: {:?}", scenario.times);
    }
}

#[test]
fn at_five_percent_loss_99_in_100_take_under_a_thirtieth_of_linuxs_wait() {
    for apart in [3 * MS, 200 * MS] {
        let mut random = StdRng::seed_from_u64(1);
        let mut scenario = Scenario::new(move |_| random.random_bool(0.05));
        scenario.run(2000, apart);
        assert!(scenario.times[1979] < LINUX / 30, "{apart:?} apart: {:?}", scenario.times[1979]);
    }
}

#[test]
fn with_a_thousand_in_flight_and_no_loss_under_five_percent_are_resends() {
    // The last queue is longer than the announced interval.
    for usual in [[1, 3], [3, 1], [2, 2], [4, 12]] {
        let mut random = StdRng::seed_from_u64(2);
        let mut scenario = Scenario::new(|_| false);
        // Now and then an application stalls.
        scenario.work =
            Box::new(move |at| MS * if random.random_bool(0.01) { 60 } else { usual[at] });
        scenario.run(1000, Duration::ZERO);
        assert!(scenario.times[999] > 2000 * MS);
        assert!(scenario.percent_resent() < 5.0, "{usual:?}: {}%", scenario.percent_resent());
    }
}

#[test]
fn a_burst_that_is_lost_whole_is_resent_once_one_copy_is_answered() {
    for burst in (10..=100).step_by(10) {
        let mut numbers = 0..;
        let mut scenario = Scenario::new(move |_| numbers.next() < Some(burst));
        scenario.run(burst, Duration::ZERO);
        assert!(
            scenario.times.last() < Some(&(LINUX / 10)),
            "{burst}: {:?}",
            scenario.times.last()
        );
    }
}

#[test]
fn a_distant_peer_is_measured_and_then_gets_no_copies() {
    let mut scenario = Scenario::new(|_| false);
    scenario.one_way = 100 * MS;
    scenario.run(500, 1000 * MS);
    assert!((0.1..3.0).contains(&scenario.percent_resent()), "{}%", scenario.percent_resent());
}

#[test]
fn early_copies_double_their_wait_and_use_up_none_of_the_announced_resends() {
    let (mut client, _) = pair();
    let start = client.now;
    client.connect_quickly(1);
    let Message::Request(request) = client.sends("REQ").message else { panic!() };
    assert_eq!((request.remote_cm_timeout.exponent(), request.max_cm_retries), (20, 15));
    for doublings in 0..7 {
        assert_eq!(client.next_output(), (20 * MS * (1 << doublings), "REQ".to_owned()));
    }
    while client.next_output().1 == "REQ" {}
    assert_eq!(client.now - start, 16 * (time(20) + time(17)));
    assert_eq!((client.state(), client.cm.counters().resent), (State::Idle, 8 + 15));
}

#[test]
fn a_lost_dreq_is_resent_early_and_a_lap_is_not() {
    let mut scenario = Scenario::new(|_| false);
    scenario.run(1, MS);
    let [client, _] = &mut scenario.sides;
    client.cm.load_alternate(client.now, client.id, client.other_link(1)).unwrap();
    client.sends("LAP");
    assert!(client.next_output().0 > LINUX);
    client.disconnect();
    client.sends("DREQ");
    let (wait, output) = client.next_output();
    assert!(output == "DREQ" && wait < 25 * MS, "{output} after {wait:?}");
}

/// How long a client goes on asking a server that sends `mras` MRAs and then dies.
fn time_to_give_up(mut mras: u32) -> Duration {
    let (mut client, mut server) = pair();
    let start = client.now;
    client.connect_quickly(1);
    let request = client.sends("REQ");
    server.gets(&request);
    let mut waits = Vec::new();
    while client.state() == State::RequestSent {
        waits.push(client.next_output().0);
        if let Some(left) = mras.checked_sub(1) {
            mras = left;
            server.gets(&request);
            server.delivers_to(&mut client, "MRA REQ");
        }
    }
    assert_eq!(waits[..3], [20 * MS, 40 * MS, 80 * MS]);
    assert!(waits.iter().all(|&wait| wait <= time(20) + time(17)));
    client.now - start
}

#[test]
fn an_mra_extends_the_deadline_while_the_backoff_goes_on() {
    let (interval, asked) = (time(20) + time(17), time(24) + time(17));
    assert_eq!(time_to_give_up(1), 16 * interval);
    // Eight early copies and then ten announced ones are answered.
    assert_eq!(time_to_give_up(18), 10 * interval + asked);
    assert_eq!(time_to_give_up(u32::MAX), 20 * MS + 16 * asked);
}

#[test]
fn a_late_copy_of_a_refused_request_gets_the_same_rej_and_is_no_new_request() {
    let (mut client, mut server) = pair();
    client.connect();
    let request = client.sends("REQ");
    server.gets(&request);
    server.cm.reject(server.now, server.id, RejectReason::NoResources, [7; 148]).unwrap();
    let refusal = server.sends("REJ 3 REQ");
    server.release();
    server.gets(&request);
    assert_eq!((server.sends("REJ 3 REQ"), server.cm.connection_count()), (refusal, 0));
    server.now += 31_000 * MS;
    server.gets(&request);
    assert_eq!(server.state(), State::RequestReceived);
}

#[test]
fn a_late_copy_of_a_closed_request_is_refused_but_its_comm_id_can_be_used_again() {
    let (mut client, _) = pair();
    client.connect();
    let mut request = client.sends("REQ");
    let (_, mut server) = side_in(State::TimeWait);
    server.run_out_timers();
    server.release();
    server.output();
    server.gets(&request);
    assert_eq!((server.output().as_str(), server.cm.connection_count()), ("REJ 28 REQ", 0));
    let Message::Request(fields) = &mut request.message else { panic!() };
    fields.starting_psn.0 += 1;
    server.gets(&request);
    assert_eq!(server.state(), State::RequestReceived);
}

#[test]
fn only_the_latest_refusals_are_remembered() {
    let (mut client, mut server) = pair();
    for number in 0..20_000 {
        client.connect();
        let (via, bytes) = (server.link.via(), client.sends("REQ").encode());
        let incoming = server.cm.receive(server.now, via, &bytes).unwrap();
        server.cm.refuse(incoming, RejectReason::InvalidServiceId);
        assert!(server.cm.receive(server.now, via, &bytes).is_none());
        assert_eq!(server.output(), "REJ 8 REQ, REJ 8 REQ");
        assert!((number.min(4096)..=8192).contains(&server.cm.remembered_requests()));
    }
}
