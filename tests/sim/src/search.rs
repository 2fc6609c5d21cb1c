//! An exhaustive search of every order of events between the two ends of one connection.
//!
//! The clock stands still, and any timer may run out at any step, which covers all timings. An
//! early resend may also happen at any step, any number of times. `Host` checks each step, and
//! `Table` records it.

use std::collections::{HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::time::Instant;

use ibcm_cm_core::{Choices, CountingChoices, ReadDepths, Snapshot, State};
use ibcm_mad::{CommId, Mtu};

use crate::check::Checked;
use crate::fabric::{Packet, ends};
use crate::host::{Host, Output};
use crate::session::Call;
use crate::table::{Input, Table};

const CALLS: [Call; 6] =
    [Call::Accept, Call::Confirm, Call::Notify, Call::Reject, Call::Disconnect, Call::Release];

/// What keeps the search finite. Any packet may be lost, and they arrive in any order.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Bounds {
    /// How often a message is resent.
    #[arg(long, default_value_t = Self::QUICK.resends, value_parser = clap::value_parser!(u8).range(..=15))]
    pub resends: u8,
    /// How many packets the network duplicates.
    #[arg(long, default_value_t = Self::QUICK.duplicates)]
    pub duplicates: u8,
    /// How many packets the network holds. With more, it must lose one.
    #[arg(long, default_value_t = Self::QUICK.in_flight)]
    pub in_flight: usize,
    /// How many requests the listener takes. A REQ is a new one again once its reply has timed out.
    #[arg(long, default_value_t = Self::QUICK.admissions)]
    pub admissions: u32,
}

impl Bounds {
    /// The bounds that the tests and the state table use.
    pub const QUICK: Self = Self { resends: 1, duplicates: 1, in_flight: 2, admissions: 1 };
}

/// What a search that broke no check has seen.
pub struct SearchResult {
    /// Distinct states of the two ends and the network.
    pub states: usize,
    /// Steps between them.
    pub steps: usize,
    /// What one end did in those steps.
    pub table: Table,
}

#[derive(Clone, Copy)]
enum Step {
    Lose(usize),
    Deliver { index: usize, keep_copy: bool },
    Expire(usize, CommId),
    Early(usize, CommId),
    Call(usize, CommId, Call),
}

/// Something shared between states, with its hash.
struct Keyed<T>(u64, Rc<T>);

impl<T> Clone for Keyed<T> {
    fn clone(&self) -> Self {
        Self(self.0, self.1.clone())
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

struct End {
    host: Host,
    snapshots: Vec<Snapshot>,
}

impl End {
    fn keyed(host: Host) -> Keyed<Self> {
        let snapshots = host.endpoint.snapshots();
        // Only `has_mra` is hashed, because the checks tie the rest of a session to its snapshot.
        let waiting: Vec<_> = host.sessions.values().map(|it| it.has_mra).collect();
        Keyed(
            hash((
                &snapshots,
                waiting,
                host.opened,
                host.endpoint.remembered_requests(),
                host.ended.len(),
            )),
            Rc::new(Self { host, snapshots }),
        )
    }

    fn find(&self, id: CommId) -> Option<&Snapshot> {
        self.snapshots.iter().find(|snapshot| snapshot.id == id)
    }

    /// The connection that a packet is meant for.
    fn receiver_of(&self, packet: &Packet) -> Option<&Snapshot> {
        match ends(&packet.message) {
            (sender, CommId(0)) => self.snapshots.iter().find(|snapshot| {
                snapshot.peer == Some(sender)
                    && !matches!(snapshot.state, State::TimeWait | State::Idle)
            }),
            (_, receiver) => self.find(receiver),
        }
    }
}

/// A host's comm IDs, PSNs and transaction IDs. They depend only on the host's state, so that two
/// paths to the same state give the same hash.
fn choices(number: u8, opened: u32) -> Box<dyn Choices> {
    let base = (u32::from(number) + 1) * 0x1000 + opened;
    Box::new(CountingChoices { comm_id: base, psn: base + 0x100, transaction_id: base + 0x200 })
}

/// One state of the search: both ends, and the packets in flight.
#[derive(Clone)]
struct Node {
    ends: [Keyed<End>; 2],
    network: Vec<Keyed<Packet>>,
    duplicates_left: u8,
}

impl Node {
    fn start(now: Instant, bounds: Bounds) -> Checked<Self> {
        let [mut client, mut server] = [0, 1].map(|number| Host::boot(number, choices(number, 0)));
        server.max_opened = bounds.admissions;
        let depths = ReadDepths { responder_resources: 3, initiator_depth: 9 };
        let output = client.connect(now, (1, Mtu::Bytes2048), depths, bounds.resends)?;
        let ends = [client, server].map(End::keyed);
        let mut node = Self { ends, network: Vec::new(), duplicates_left: bounds.duplicates };
        node.send(output);
        Ok(node)
    }

    fn send(&mut self, output: Output) {
        let keyed = |packet: Packet| Keyed(hash((packet.to, &packet.bytes)), Rc::new(packet));
        self.network.extend(output.packets.into_iter().map(keyed));
        self.network.sort_by_key(|packet| packet.0);
    }

    fn key(&self) -> u64 {
        let mut keys = vec![self.ends[0].0, self.ends[1].0, self.duplicates_left.into()];
        keys.extend(self.network.iter().map(|packet| packet.0));
        hash(keys)
    }

    /// Every step that is possible in this state.
    fn steps(&self, bounds: Bounds) -> Vec<Step> {
        let mut steps: Vec<_> = (0..self.network.len()).map(Step::Lose).collect();
        if self.network.len() > bounds.in_flight {
            return steps;
        }
        for index in 0..self.network.len() {
            steps.push(Step::Deliver { index, keep_copy: false });
            if self.duplicates_left > 0 {
                steps.push(Step::Deliver { index, keep_copy: true });
            }
        }
        for (side, Keyed(_, end)) in self.ends.iter().enumerate() {
            steps.extend(
                end.snapshots.iter().filter(|it| it.timed).map(|it| Step::Expire(side, it.id)),
            );
            let unanswered = end.snapshots.iter().filter(|it| it.resends_left.is_some());
            steps.extend(unanswered.map(|it| Step::Early(side, it.id)));
            for (&id, session) in &end.host.sessions {
                let allowed = CALLS.into_iter().filter(|&call| session.after_call(call).is_some());
                steps.extend(allowed.map(|call| Step::Call(side, id, call)));
            }
        }
        steps
    }

    /// Takes a step with all checks, records it in the table, and returns the next state.
    fn after(&self, now: Instant, step: Step, table: &mut Table) -> Checked<Self> {
        let mut next = self.clone();
        let (side, input, before) = match step {
            Step::Lose(index) => {
                next.network.remove(index);
                return Ok(next);
            }
            Step::Deliver { index, keep_copy } => {
                if keep_copy {
                    next.duplicates_left -= 1;
                } else {
                    next.network.remove(index);
                }
                let packet = &*self.network[index].1;
                let side = usize::from(packet.to);
                (side, Input::Packet(packet), self.ends[side].1.receiver_of(packet))
            }
            Step::Expire(side, id) => (side, Input::Timer(id), self.ends[side].1.find(id)),
            Step::Early(side, id) => (side, Input::Early(id), self.ends[side].1.find(id)),
            Step::Call(side, id, call) => (side, Input::Call(id, call), self.ends[side].1.find(id)),
        };
        let host = &self.ends[side].1.host;
        let mut host = host.clone_with(choices(host.number, host.opened));
        let output = match input {
            Input::Packet(packet) => host.deliver(now, packet),
            Input::Call(id, call) => host.call(now, id, call),
            Input::Early(id) => {
                host.endpoint.resend_early(id);
                host.collect(now, None, None)
            }
            Input::Timer(id) => {
                host.endpoint.expire(now, id);
                host.collect(now, None, None)
            }
        }?;
        host.check_progress()?;
        next.ends[side] = End::keyed(host);
        let id = before.map(|snapshot| snapshot.id).or(output.entered.first().map(|&(id, _)| id));
        table.record(before, &input, &output, id.and_then(|id| next.ends[side].1.find(id)));
        next.send(output);
        Ok(next)
    }

    fn describe(&self, step: Step) -> String {
        let name = |index: usize| self.network[index].1.message.name();
        let sides = ["client", "server"];
        match step {
            Step::Lose(index) => format!("{} is lost", name(index)),
            Step::Deliver { index, keep_copy } => {
                let copy = if keep_copy { "a copy of " } else { "" };
                format!(
                    "{} gets {copy}{}",
                    sides[usize::from(self.network[index].1.to)],
                    name(index)
                )
            }
            Step::Expire(side, _) => format!("{}'s timer runs out", sides[side]),
            Step::Early(side, _) => format!("{} resends early", sides[side]),
            Step::Call(side, _, call) => format!("{} calls {call:?}", sides[side]),
        }
    }
}

/// Searches breadth first. An error names the check that broke and a shortest way to break it.
pub fn search(bounds: Bounds) -> Result<SearchResult, String> {
    let now = Instant::now();
    let start = Node::start(now, bounds)?;
    let mut seen = HashSet::from([start.key()]);
    // For each state but the first: the one before it, and the step from there.
    let mut parents: Vec<(Option<usize>, Step)> = Vec::new();
    let mut queue = VecDeque::from([(start.clone(), None)]);
    let (mut table, mut steps) = (Table::default(), 0);
    while let Some((node, parent)) = queue.pop_front() {
        for step in node.steps(bounds) {
            steps += 1;
            let next = node.after(now, step, &mut table).map_err(|broken| {
                let back = std::iter::successors(Some((parent, step)), |&(parent, _)| {
                    Some(parents[parent?])
                });
                let path: Vec<_> = back.map(|(_, step)| step).collect();
                format!("{broken}\nafter: {}", describe_path(now, &start, path.into_iter().rev()))
            })?;
            if seen.insert(next.key()) {
                queue.push_back((next, Some(parents.len())));
                parents.push((parent, step));
            }
        }
    }
    Ok(SearchResult { states: seen.len(), steps, table })
}

fn describe_path(now: Instant, start: &Node, path: impl Iterator<Item = Step>) -> String {
    let mut text = "client connects".to_owned();
    let mut node = start.clone();
    for step in path {
        text = format!("{text}; {}", node.describe(step));
        let Ok(next) = node.after(now, step, &mut Table::default()) else { break };
        node = next;
    }
    text
}
