//! A socket's queue pair, for calls that copy and block.

use std::collections::{HashMap, VecDeque};

use ibcm_datapath::{
    AddressCache, Bell, Buffer, CompletionQueue, DatagramQueuePair, Destination, Failure,
    HEADER_ROOM, Pool, QpControl, Sender,
};
use ibcm_host::DatagramTerms;
use ibcm_mad::{AddressVector, Qpn};
use ibcm_process::Mutex;

use crate::connection::Life;
use crate::deadline::Deadline;
use crate::gate::Gate;
use crate::{Domain, Error, QueueSizes, Result};

const CONCURRENT_SENDS: u32 = 16;
const CACHED_ADDRESSES: usize = 1024;

pub(super) struct Queues {
    pub qpn: Qpn,
    qkey: u32,
    /// Apart, as making a handle can wait for the kernel to find a neighbour.
    addresses: Mutex<AddressCache>,
    /// For sends, and for receives.
    pools: [Pool; 2],
    gate: Gate<Inner>,
}

struct Inner {
    /// A send's tag is its number.
    queue_pair: DatagramQueuePair<u64>,
    completions: CompletionQueue<u64>,
    inbox: VecDeque<(Buffer, Sender)>,
    /// Has an entry for each send whose caller still waits.
    outcomes: HashMap<u64, Option<Result<(), Failure>>>,
    sends: u64,
    /// The first failure of a receive.
    failure: Option<Failure>,
}

impl Queues {
    pub fn new(
        domain: &Domain,
        terms: &DatagramTerms,
        receives: u32,
    ) -> Result<(Self, QpControl, Bell)> {
        let sizes = QueueSizes::default().sends(CONCURRENT_SENDS).receives(receives);
        let mut completions = CompletionQueue::new(domain.device(), sizes.completions())?;
        let queue_pair = DatagramQueuePair::new(domain, &mut completions, &sizes)?;
        // Whatever our MTU, so that no datagram can fail a receive, and the queue pair with it.
        let largest = 4096;
        let pools = [
            domain.pool(CONCURRENT_SENDS as usize, largest)?,
            domain.pool(receives as usize, HEADER_ROOM + largest)?,
        ];
        let (qpn, control, bell) = (queue_pair.number(), queue_pair.control(), completions.bell());
        let inner = Inner {
            queue_pair,
            completions,
            inbox: VecDeque::new(),
            outcomes: HashMap::new(),
            sends: 0,
            failure: None,
        };
        let addresses = Mutex::new(AddressCache::new(domain, terms.port, CACHED_ADDRESSES));
        let gate = Gate::new(inner, bell.clone());
        Ok((Self { qpn, qkey: terms.qkey, addresses, pools, gate }, control, bell))
    }

    pub fn post_receives(&self) -> Result<()> {
        let mut inner = self.gate.hold()?;
        while let Ok(buffer) = self.pools[1].take() {
            inner.queue_pair.post_recv(buffer, 0)?;
        }
        Ok(())
    }

    pub fn send(
        &self,
        life: &Life,
        deadline: Deadline,
        bytes: &[u8],
        (address, qpn): (&AddressVector, Qpn),
        immediate: Option<u32>,
    ) -> Result<()> {
        life.require_open()?;
        let to = Destination { handle: self.addresses.lock().get(address)?, qpn, qkey: self.qkey };
        let mut number = None;
        let outcome = self.wait(life, deadline, |inner| {
            if number.is_none()
                && let Ok(mut buffer) = self.pools[0].take()
            {
                buffer.fill_from(bytes)?;
                inner.sends += 1;
                inner.queue_pair.send(buffer, &to, immediate, inner.sends)?;
                inner.outcomes.insert(*number.insert(inner.sends), None);
            }
            Ok(number.and_then(|number| inner.outcomes[&number]).transpose()?)
        });
        number.map(|number| self.gate.hold().map(|mut inner| inner.outcomes.remove(&number)));
        outcome
    }

    pub fn receive(
        &self,
        life: &Life,
        deadline: Deadline,
        into: &mut [u8],
    ) -> Result<(usize, Sender)> {
        self.wait(life, deadline, |inner| {
            let Some((buffer, sender)) = inner.inbox.pop_front() else { return Ok(None) };
            let length = into.len().min(buffer.len() - HEADER_ROOM);
            into[..length].copy_from_slice(&buffer[HEADER_ROOM..][..length]);
            // A queue pair that refuses this has failed, which the next call reports.
            inner.queue_pair.post_recv(buffer, 0).ok();
            Ok(Some((length, sender)))
        })
    }

    fn wait<R>(
        &self,
        life: &Life,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut Inner) -> Result<Option<R>>,
    ) -> Result<R> {
        let mut inner = self.gate.hold()?;
        loop {
            if inner.drain() {
                inner.notify();
            }
            let failure = match attempt(&mut inner) {
                Ok(Some(result)) => return Ok(result),
                Ok(None) => {
                    inner.failure.map(Error::from).or(deadline.has_passed().then(Error::late))
                }
                Err(error) => Some(error),
            };
            match life.now().end.map(|end| end.error()).or(failure) {
                Some(failure) => return Err(failure),
                None => inner.sleep(deadline, |inner| inner.completions.arm())?,
            }
        }
    }
}

impl Inner {
    /// Returns whether anything had completed.
    fn drain(&mut self) -> bool {
        let mut any = false;
        for mut done in self.completions.poll() {
            any = true;
            if done.kind.is_receive() {
                self.failure = self.failure.or(done.status.err());
                let sender = done.sender();
                self.inbox.extend(done.take_buffer().zip(sender));
            } else if let Some(outcome) = self.outcomes.get_mut(&done.tag) {
                *outcome = Some(done.status);
            }
        }
        any
    }
}
