//! Memberships, a model SA and a lossy way between them.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use ibcm_mad::cm::PortSpace;
use ibcm_mad::sa::MemberRecord;
use ibcm_mad::{Gid, Pkey};
use ibcm_mcast::{CallId, Event, Group, GroupAddress, GroupError, Join, Memberships};
use ibcm_sa_client::{MemberCall, SaError};

use crate::sa::Sa;

pub const PATIENCE: Duration = Duration::from_secs(30);

pub fn full(address: &str) -> Join {
    let address = GroupAddress::Ip(address.parse().unwrap());
    Join { address, space: PortSpace::IpOverIb, pkey: Pkey::DEFAULT, send_only: false, qkey: None }
}

pub fn sender(address: &str) -> Join {
    Join { send_only: true, ..full(address) }
}

enum Flight {
    Request(Instant),
    Answer(Result<MemberRecord, SaError>),
}

pub struct Rig {
    pub now: Instant,
    pub port: Memberships<u32>,
    pub sa: Sa,
    pub calls: Vec<MemberCall>,
    /// Percentages.
    pub lost_requests: u64,
    pub lost_answers: u64,
    /// What each user who has not left was last told.
    pub told: HashMap<u32, Option<Result<Group, GroupError>>>,
    pub moves: usize,
    pub seed: u64,
    flights: BTreeMap<(Instant, CallId), (MemberCall, Flight)>,
}

impl Rig {
    pub fn new() -> Self {
        Self {
            now: Instant::now(),
            port: Memberships::new("fe80::2:c900:0:21".parse().unwrap()),
            sa: Sa::new(0xc000),
            calls: Vec::new(),
            lost_requests: 0,
            lost_answers: 0,
            told: HashMap::new(),
            moves: 0,
            seed: 1,
            flights: BTreeMap::new(),
        }
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.seed = self.seed.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (self.seed >> 33) % limit
    }

    pub fn start(&mut self, who: u32, join: Join) {
        self.told.insert(who, None);
        self.port.join(self.now, who, &join, self.now + PATIENCE);
    }

    pub fn join(&mut self, who: u32, join: Join) -> Result<Group, GroupError> {
        self.start(who, join);
        self.run(PATIENCE);
        self.told[&who].clone().expect("an outcome by the deadline")
    }

    pub fn leave(&mut self, who: u32) {
        self.told.remove(&who);
        self.port.leave(self.now, &who);
    }

    pub fn fail_over(&mut self, first_lid: u16) {
        self.sa = Sa::new(first_lid);
        self.port.sm_changed(self.now);
    }

    /// Checks that the user is in the group that it believes in.
    pub fn group(&self, who: u32) -> Group {
        let group = self.told[&who].clone().unwrap().unwrap();
        let record = self.sa.groups[&group.gid];
        assert!(!record.join_state.is_empty());
        assert_eq!((record.lid, record.qkey), (group.lid, group.qkey));
        group
    }

    pub fn assert_nothing_is_left(&mut self) {
        self.run(PATIENCE * 2);
        assert_eq!((self.sa.states(), self.sa.groups.len()), (vec![], 2));
        assert!(self.port.is_idle());
    }

    pub fn run(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            self.drain();
            let flight = self.flights.keys().next().map(|key| key.0);
            let next = flight.into_iter().chain(self.port.next_deadline()).min();
            let Some(next) = next.filter(|&next| next <= end) else { break };
            self.now = self.now.max(next);
            self.port.handle_timers(self.now);
            if flight == Some(next) {
                self.land();
            }
        }
        self.now = end;
    }

    fn delay(&mut self) -> Instant {
        self.now + Duration::from_millis(1 + self.below(20))
    }

    fn land(&mut self) {
        let ((_, id), (call, flight)) = self.flights.pop_first().unwrap();
        let deadline = match flight {
            Flight::Answer(outcome) => return self.port.answered(self.now, id, outcome),
            Flight::Request(deadline) => deadline,
        };
        let arrives = self.below(100) >= self.lost_requests;
        let outcome = if arrives { self.sa.take(&call) } else { Err(SaError::TimedOut) };
        // Nobody can leave a group whose name was lost.
        let is_lost = self.below(100) < self.lost_answers && !call.record.group.is_zero();
        let outcome = if is_lost { Err(SaError::TimedOut) } else { outcome };
        let is_late = matches!(outcome, Err(SaError::TimedOut | SaError::NoResources));
        let at = if is_late { deadline } else { self.delay().min(deadline) };
        self.flights.insert((at, id), (call, Flight::Answer(outcome)));
    }

    fn drain(&mut self) {
        while let Some((id, call, deadline)) = self.port.poll_call() {
            let group = |call: &MemberCall| (call.record.group, call.record.port == Gid::default());
            let has_rival = self.flights.values().any(|(other, _)| group(other) == group(&call));
            assert!(!has_rival || call.record.group.is_zero(), "two calls for one group");
            self.calls.push(call);
            let at = self.delay().min(deadline);
            self.flights.insert((at, id), (call, Flight::Request(deadline)));
        }
        while let Some((who, event)) = self.port.poll_event() {
            let told = self.told.get_mut(&who).expect("no event after a leave");
            *told = Some(match (&*told, event) {
                (None, Event::Joined(group)) => Ok(group),
                (None, Event::Failed(error)) => Err(error),
                (Some(Ok(before)), Event::Moved(group)) if *before != group => {
                    self.moves += 1;
                    Ok(group)
                }
                (told, event) => panic!("{event:?} after {told:?}"),
            });
        }
    }
}
