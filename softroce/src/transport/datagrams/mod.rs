//! UD queue pairs, their address handles and their multicast groups. This module holds the state;
//! `sending` and `receiving` add the methods of `Transport` that move datagrams.

mod headers;
mod receiving;
mod sending;

use std::collections::VecDeque;
use std::io;
use std::time::Instant;

use foldhash::HashMap;
pub use headers::{IpHeader, MAX_LINK_HEADER};
use ibcm_datapath::backend::{Capacity, Handle, ReceiveRequest, WorkCompletion, status};
use ibcm_mad::{AddressVector, QpAttributes, QpState, Qpn};
use rustix::io::Errno;
use slab::Slab;

use super::endpoint::Endpoint;
use super::port::Group;
use super::queue_pair::segments;
use super::work_queue::WorkQueue;
use super::{Port, Route, attributes};

#[derive(Default)]
pub struct Datagrams {
    /// The port's MTU in bytes.
    pub mtu: usize,
    pub(super) pairs: HashMap<Qpn, DatagramPair>,
    /// A handle is its index plus one, so that the null handle names none.
    addresses: Slab<Address>,
    members: HashMap<Group, Vec<Qpn>>,
    /// The queue pairs that may have unsent datagrams, in the order of their turns.
    blocked: VecDeque<Qpn>,
    /// When to try the blocked queue pairs again. `None` means at once.
    pub(super) retry_at: Option<Instant>,
}

/// A datagram for which the kernel has had no room.
struct Unsent {
    route: Route,
    packet: Vec<u8>,
    completion: WorkCompletion,
    is_signalled: bool,
}

struct Address {
    domain: Handle,
    vector: AddressVector,
    route: Route,
}

pub struct DatagramPair {
    pub endpoint: Endpoint,
    capacity: Capacity,
    /// The IDs of the posted receives.
    receives: WorkQueue<u64>,
    /// Datagrams that wait for room in the socket. Usually there are none, because a datagram is
    /// sent during its post.
    unsent: VecDeque<Unsent>,
    next_sequence: u64,
}

impl DatagramPair {
    pub fn new(endpoint: Endpoint, capacity: Capacity) -> Self {
        let receives = WorkQueue::new(capacity.receives, capacity.receive_segments, 0);
        Self { endpoint, capacity, receives, unsent: VecDeque::new(), next_sequence: 0 }
    }

    pub fn modify(&mut self, change: &QpAttributes, port: &Port) -> io::Result<()> {
        let from = self.endpoint.state();
        self.endpoint.attributes =
            attributes::apply_for_datagrams(&self.endpoint.attributes, change, port)?;
        if let Some(psn) = change.send_psn {
            self.next_sequence = psn.0.into();
        }
        match self.endpoint.state() {
            QpState::Reset => {
                self.receives.clear();
                self.unsent.clear();
            }
            QpState::Error if from != QpState::Error => self.fail(),
            _ => {}
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The request's segment list is readable.
    pub unsafe fn post_receive(&mut self, request: &ReceiveRequest) -> Result<(), Errno> {
        if self.endpoint.shared_queue.is_some() {
            return Err(Errno::INVAL);
        }
        if matches!(self.endpoint.state(), QpState::Reset | QpState::Error) {
            return self.endpoint.flush_or_refuse(&self.endpoint.receives, request.id);
        }
        // SAFETY: the caller's promise.
        let segments = unsafe { segments(request.segments, request.segment_count)? };
        self.receives.push(request.id, segments, 0).map(drop)
    }

    pub fn send_room(&self) -> usize {
        self.capacity.sends.max(1) as usize - self.unsent.len()
    }

    fn fail(&mut self) {
        self.endpoint.attributes.state = Some(QpState::Error);
        self.flush_unsent();
        while let Some(id) = self.receives.pop() {
            self.endpoint.receives.fail(id, status::FLUSHED);
        }
        self.endpoint.report_last_receive();
    }

    fn flush_unsent(&mut self) {
        for unsent in self.unsent.drain(..) {
            self.endpoint.sends.fail(unsent.completion.id, status::FLUSHED);
        }
    }
}

impl Datagrams {
    pub fn has(&self, qpn: Qpn) -> bool {
        self.pairs.contains_key(&qpn)
    }

    /// Whether it is time to try the unsent datagrams again.
    pub(super) fn has_output(&self) -> bool {
        !self.blocked.is_empty() && self.retry_at.is_none()
    }

    pub fn is_attached(&self, qpn: Qpn) -> bool {
        self.has(qpn) && self.members.values().any(|members| members.contains(&qpn))
    }

    pub fn attach(&mut self, qpn: Qpn, group: Group) -> io::Result<()> {
        if !self.has(qpn) || self.members.get(&group).is_some_and(|all| all.contains(&qpn)) {
            return Err(Errno::INVAL.into());
        }
        self.members.entry(group).or_default().push(qpn);
        Ok(())
    }

    pub fn detach(&mut self, qpn: Qpn, group: Group) -> io::Result<()> {
        let members = self.members.get_mut(&group).ok_or(Errno::INVAL)?;
        members.remove(members.iter().position(|&member| member == qpn).ok_or(Errno::INVAL)?);
        if members.is_empty() {
            self.members.remove(&group);
        }
        Ok(())
    }
}
