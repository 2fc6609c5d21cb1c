//! Many connections over a network that loses, repeats and reorders; and MADs of garbage.

use std::collections::{BTreeMap, HashSet};
use std::mem::discriminant;

use ibcm_mad::cm::{AlternatePathStatus, RejectReason};
use proptest::collection::vec;
use proptest::prelude::{any, prop_assert, proptest};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

/// Two applications that answer at once, and end every connection that they get.
struct Network {
    random: StdRng,
    sides: [Side; 2],
    /// The MADs on their way, in the order of arrival, each with its receiver.
    in_flight: BTreeMap<(Instant, u64), (usize, CmMad)>,
    /// How each connection ended, by side and comm ID.
    endings: BTreeMap<(usize, CommId), Vec<Event>>,
    next_qpn: u32,
    /// Whether connections are left up, and how many more LAPs may be sent.
    keeps_connections: bool,
    laps_left: u8,
    /// How each LAP ended.
    lap_results: Vec<Event>,
}

impl Network {
    fn new(seed: u64) -> Self {
        let mut sides = [(CLIENT, SERVER), (SERVER, CLIENT)]
            .map(|(host, peer)| Side::new(host, peer, CountingChoices::below_wrap(3)));
        sides[1].now = sides[0].now;
        let random = StdRng::seed_from_u64(seed);
        Self {
            random,
            sides,
            in_flight: BTreeMap::new(),
            endings: BTreeMap::new(),
            next_qpn: 0,
            keeps_connections: false,
            laps_left: 0,
            lap_results: Vec::new(),
        }
    }

    fn qpn(&mut self) -> Qpn {
        self.next_qpn += 1;
        Qpn(self.next_qpn)
    }

    fn connect(&mut self, at: usize) {
        let max_cm_retries = if self.keeps_connections { 15 } else { 3 };
        let proposal = ReqParams { qpn: self.qpn(), max_cm_retries, ..proposal() };
        let Side { cm, now, link, .. } = &mut self.sides[at];
        self.endings.insert((at, cm.connect(*now, *link, &proposal)), Vec::new());
    }

    fn deliver(&mut self, at: usize, mad: &CmMad) {
        let acceptance = RepParams { qpn: self.qpn(), ..acceptance() };
        let Side { cm, now, link, .. } = &mut self.sides[at];
        let Some(incoming) = cm.receive(*now, link.via(), &mad.encode()) else { return };
        if self.random.random_bool(0.1) {
            return cm.refuse(incoming, RejectReason::Consumer);
        }
        let id = cm.admit(incoming, *link, None);
        cm.accept(*now, id, &acceptance).unwrap();
        assert_eq!(self.endings.insert((at, id), Vec::new()), None);
    }

    fn react(&mut self, at: usize) {
        let other = self.sides[at].other_link(0);
        let numbered = |flow_label| Link { path: Path { flow_label, ..other.path }, ..other };
        let Side { cm, now, .. } = &mut self.sides[at];
        while let Some((id, event)) = cm.poll_event() {
            match event {
                Event::AlternateProposed(path) => {
                    let link = self.random.random_bool(0.8).then(|| numbered(path.flow_label));
                    let answer = link.ok_or(AlternatePathStatus::InvalidGid);
                    let answered = cm.answer_alternate(*now, id, answer);
                    assert_eq!(answered.is_ok(), cm.state(id) == State::Established);
                }
                Event::AlternateLoaded | Event::AlternateRefused(_) => self.lap_results.push(event),
                Event::Replied(_) => cm.send_rtu(*now, id).unwrap(),
                Event::Established if !self.keeps_connections && self.random.random() => {
                    cm.disconnect(*now, id).unwrap()
                }
                Event::Established | Event::TimeWaitOver => {}
                ending => {
                    if ending == Event::DisconnectRequested {
                        cm.disconnect(*now, id).unwrap();
                    }
                    self.endings.get_mut(&(at, id)).unwrap().push(ending);
                }
            }
        }
        for &(_, id) in self.endings.keys().filter(|(side, _)| *side == at) {
            if self.laps_left > 0 && self.random.random_bool(0.3) {
                let sent = cm.load_alternate(*now, id, numbered(self.laps_left.into()));
                self.laps_left -= u8::from(sent.is_ok());
            }
        }
        while let Some(Transmit { mad, .. }) = cm.poll_transmit() {
            for _ in 0..[0, 0, 1, 1, 1, 2][self.random.random_range(0..6)] {
                // From a millisecond to several resends late.
                let delay = Duration::from_millis(1 << self.random.random_range(0..15));
                self.in_flight.insert((*now + delay, self.random.random()), (1 - at, mad.clone()));
            }
        }
    }

    fn run_until_quiet(&mut self) {
        for _ in 0..10_000 {
            self.react(0);
            self.react(1);
            let arrival = self.in_flight.first_key_value().map(|(key, _)| key.0);
            let deadlines = self.sides.iter().filter_map(|side| side.cm.next_deadline());
            let Some(now) = deadlines.chain(arrival).min() else { return };
            self.sides.iter_mut().for_each(|side| side.now = now);
            if arrival == Some(now) {
                let (_, (at, mad)) = self.in_flight.pop_first().unwrap();
                self.deliver(at, &mad);
            } else {
                self.sides.iter_mut().for_each(|side| side.cm.handle_timers(now));
            }
        }
        panic!("the exchange never ends");
    }
}

#[test]
fn every_connection_ends_exactly_once_and_leaves_nothing() {
    let mut kinds = HashSet::new();
    for seed in 0..300 {
        let mut network = Network::new(seed);
        network.laps_left = if seed % 2 == 0 { 0 } else { 20 };
        (0..8).for_each(|number| network.connect(number % 2));
        network.run_until_quiet();
        for &(at, id) in network.endings.keys() {
            let Side { cm, now, .. } = &mut network.sides[at];
            if cm.state(id) == State::Established {
                cm.disconnect(*now, id).unwrap();
            }
        }
        network.run_until_quiet();
        for (&(at, id), endings) in &network.endings {
            let Side { cm, now, .. } = &mut network.sides[at];
            assert_eq!((endings.len(), cm.state(id)), (1, State::Idle), "seed {seed}: {endings:?}");
            kinds.insert(discriminant(&endings[0]));
            cm.release(*now, id);
        }
        assert!(network.sides.iter().all(Side::is_empty), "seed {seed}");
    }
    assert_eq!(kinds.len(), 4, "the seeds miss a way to end");
}

#[test]
fn both_ends_agree_on_the_alternate_however_laps_cross_and_straggle() {
    let (mut compared, mut crossed) = (0, 0);
    for seed in 0..300 {
        let mut network = Network::new(seed);
        (network.keeps_connections, network.laps_left) = (true, 12);
        network.connect(0);
        network.run_until_quiet();
        let [ours, theirs] = network.sides.each_ref().map(|side| {
            let up = side.cm.connections.values().find(|it| it.state == State::Established);
            up.map(|it| it.alternate().map(|alternate| alternate.link.path.flow_label))
        });
        // An end whose LAP was never answered cannot know whether the other took it.
        if ours.is_some()
            && theirs.is_some()
            && !network.lap_results.contains(&Event::AlternateRefused(None))
        {
            assert_eq!(ours, theirs, "seed {seed}");
            assert_eq!(
                network.lap_results.len(),
                usize::from(12 - network.laps_left),
                "seed {seed}"
            );
            compared += 1;
            let lost_the_tie = Event::AlternateRefused(Some(AlternatePathStatus::Rejected));
            crossed += usize::from(network.lap_results.contains(&lost_the_tie));
        }
    }
    assert!(compared > 200 && crossed > 50, "{compared} compared, {crossed} crossed");
}

proptest! {
    #[test]
    fn garbage_that_names_a_connection_neither_panics_nor_leaks(
        mads in vec((0x10..0x1bu8, vec(any::<u8>(), 256), 0..4u8), 1..12),
    ) {
        for state in STATES {
            let (mut side, peer) = side_in(state);
            let (id, mut held) = (side.id, vec![side.id]);
            for (attribute, mut bytes, then) in mads.clone() {
                bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
                bytes[16..18].copy_from_slice(&[0, attribute]);
                bytes[24..32].copy_from_slice(&[peer.id.0, id.0].map(u32::to_be_bytes).concat());
                side.gets(&CmMad::parse(&bytes).unwrap());
                held.push(side.id);
                match then {
                    0 if side.cm.next_deadline().is_some() => drop(side.waits()),
                    1 if side.state() == State::RequestReceived => side.accept(),
                    _ => {}
                }
            }
            held.into_iter().for_each(|id| side.cm.release(side.now, id));
            side.run_out_timers();
            prop_assert!(side.is_empty());
        }
    }
}
