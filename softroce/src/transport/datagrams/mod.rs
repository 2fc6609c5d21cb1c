//! UD queue pairs, their address handles and their multicast groups.

mod headers;
mod receiving;
mod sending;

use std::io;

use foldhash::HashMap;
pub use headers::{IpHeader, MAX_LINK_HEADER};
use ibcm_datapath::backend::{Capacity, Handle, ReceiveRequest, status};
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
}

struct Address {
    domain: Handle,
    vector: AddressVector,
    route: Route,
}

/// It has no send queue, since a datagram leaves while it is posted.
pub struct DatagramPair {
    pub endpoint: Endpoint,
    capacity: Capacity,
    /// The IDs of the posted receives.
    receives: WorkQueue<u64>,
    next_sequence: u64,
}

impl DatagramPair {
    pub fn new(endpoint: Endpoint, capacity: Capacity) -> Self {
        let receives = WorkQueue::new(capacity.receives, capacity.receive_segments, 0);
        Self { endpoint, capacity, receives, next_sequence: 0 }
    }

    pub fn modify(&mut self, change: &QpAttributes, port: &Port) -> io::Result<()> {
        self.endpoint.attributes =
            attributes::apply_for_datagrams(&self.endpoint.attributes, change, port)?;
        if let Some(psn) = change.send_psn {
            self.next_sequence = psn.0.into();
        }
        match self.endpoint.state() {
            QpState::Reset => self.receives.clear(),
            QpState::Error => self.fail(),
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
            return self.endpoint.flush_or_refuse(request.id);
        }
        // SAFETY: the caller's promise.
        let segments = unsafe { segments(request.segments, request.segment_count)? };
        self.receives.push(request.id, segments, 0).map(drop)
    }

    fn fail(&mut self) {
        self.endpoint.attributes.state = Some(QpState::Error);
        while let Some(id) = self.receives.pop() {
            self.endpoint.complete_in_error(id, status::FLUSHED);
        }
    }
}

impl Datagrams {
    pub fn has(&self, qpn: Qpn) -> bool {
        self.pairs.contains_key(&qpn)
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
