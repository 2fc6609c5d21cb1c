//! A fixture that joins `Memberships` to a model SA, and loses some requests and answers.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use ibcm_mad::cm::PortSpace;
use ibcm_mad::sa::MemberRecord;
use ibcm_mad::{Gid, Pkey};
use ibcm_mcast::{CallId, Event, Group, GroupAddress, GroupError, Join, Memberships};
use ibcm_sa_client::{MemberCall, SaError};

use crate::sa::Sa;

pub const TIMEOUT: Duration = Duration::from_secs(30);

pub fn full(address: &str) -> Join {
    let address = GroupAddress::Ip(address.parse().unwrap());
    Join { address, space: PortSpace::IpOverIb, pkey: Pkey::DEFAULT, send_only: false, qkey: None }
}

pub fn sender(address: &str) -> Join {
    Join { send_only: true, ..full(address) }
}

enum InFlight {
    Request(Instant),
    Answer(Result<MemberRecord, SaError>),
}

pub struct Fixture {
    pub now: Instant,
    pub port: Memberships<u32>,
    pub sa: Sa,
    pub calls: Vec<MemberCall>,
    /// The percentage of requests that are lost. `lost_answers` is a percentage too.
    pub lost_requests: u64,
    pub lost_answers: u64,
    /// What each user who has not left was last told.
    pub reported: HashMap<u32, Option<Result<Group, GroupError>>>,
    pub moves: usize,
    pub seed: u64,
    in_flight: BTreeMap<(Instant, CallId), (MemberCall, InFlight)>,
}

impl Fixture {
    pub fn new() -> Self {
        Self {
            now: Instant::now(),
            port: Memberships::new("fe80::2:c900:0:21".parse().unwrap()),
            sa: Sa::new(0xc000),
            calls: Vec::new(),
            lost_requests: 0,
            lost_answers: 0,
            reported: HashMap::new(),
            moves: 0,
            seed: 1,
            in_flight: BTreeMap::new(),
        }
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.seed = self.seed.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (self.seed >> 33) % limit
    }

    pub fn start(&mut self, user: u32, join: Join) {
        self.reported.insert(user, None);
        self.port.join(self.now, user, &join, self.now + TIMEOUT);
    }

    pub fn join(&mut self, user: u32, join: Join) -> Result<Group, GroupError> {
        self.start(user, join);
        self.run(TIMEOUT);
        self.reported[&user].clone().expect("an outcome by the deadline")
    }

    pub fn leave(&mut self, user: u32) {
        self.reported.remove(&user);
        self.port.leave(self.now, &user);
    }

    pub fn fail_over(&mut self, first_lid: u16) {
        self.sa = Sa::new(first_lid);
        self.port.sm_changed(self.now);
    }

    /// Checks that the user is in the group that it believes in.
    pub fn group(&self, user: u32) -> Group {
        let group = self.reported[&user].clone().unwrap().unwrap();
        let record = self.sa.groups[&group.gid];
        assert!(!record.join_state.is_empty());
        assert_eq!((record.lid, record.qkey), (group.lid, group.qkey));
        group
    }

    pub fn assert_nothing_is_left(&mut self) {
        self.run(TIMEOUT * 2);
        assert_eq!((self.sa.states(), self.sa.groups.len()), (vec![], 2));
        assert!(self.port.is_idle());
    }

    pub fn run(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            self.drain();
            let next_in_flight = self.in_flight.keys().next().map(|key| key.0);
            let next = next_in_flight.into_iter().chain(self.port.next_deadline()).min();
            let Some(next) = next.filter(|&next| next <= end) else { break };
            self.now = self.now.max(next);
            self.port.handle_timers(self.now);
            if next_in_flight == Some(next) {
                self.deliver_next();
            }
        }
        self.now = end;
    }

    fn delay(&mut self) -> Instant {
        self.now + Duration::from_millis(1 + self.below(20))
    }

    fn deliver_next(&mut self) {
        let ((_, id), (call, next_in_flight)) = self.in_flight.pop_first().unwrap();
        let deadline = match next_in_flight {
            InFlight::Answer(outcome) => return self.port.on_response(self.now, id, outcome),
            InFlight::Request(deadline) => deadline,
        };
        let arrives = self.below(100) >= self.lost_requests;
        let outcome = if arrives { self.sa.take(&call) } else { Err(SaError::TimedOut) };
        // The answer to a join with a zero MGID is never lost, because without the MGID that the SA
        // chose, nobody could leave the group.
        let is_lost = self.below(100) < self.lost_answers && !call.record.group.is_zero();
        let outcome = if is_lost { Err(SaError::TimedOut) } else { outcome };
        let is_late = matches!(outcome, Err(SaError::TimedOut | SaError::NoResources));
        let at = if is_late { deadline } else { self.delay().min(deadline) };
        self.in_flight.insert((at, id), (call, InFlight::Answer(outcome)));
    }

    fn drain(&mut self) {
        while let Some((id, call, deadline)) = self.port.poll_call() {
            let group = |call: &MemberCall| (call.record.group, call.record.port == Gid::default());
            let has_other_call =
                self.in_flight.values().any(|(other, _)| group(other) == group(&call));
            assert!(!has_other_call || call.record.group.is_zero(), "two calls for one group");
            self.calls.push(call);
            let at = self.delay().min(deadline);
            self.in_flight.insert((at, id), (call, InFlight::Request(deadline)));
        }
        while let Some((user, event)) = self.port.poll_event() {
            let reported = self.reported.get_mut(&user).expect("no event after a leave");
            *reported = Some(match (&*reported, event) {
                (None, Event::Joined(group)) => Ok(group),
                (None, Event::Failed(error)) => Err(error),
                (Some(Ok(before)), Event::Moved(group)) if *before != group => {
                    self.moves += 1;
                    Ok(group)
                }
                (reported, event) => panic!("{event:?} after {reported:?}"),
            });
        }
    }
}
