//! The RC and UD transports, with no sockets and no clock.
//!
//! The driver passes in work requests and packets. Once it has read its input, it calls
//! [`Transport::expire`] and then [`Transport::transmit`]. It calls again at once if there is more
//! output, and otherwise by [`Transport::deadline`].
//!
//! An RC `queue_pair` consists of a `requester` and a `responder`, and `schedule` decides which
//! queue pair sends next. UD queue pairs are in `datagrams`. Both kinds reach registered memory
//! through `memory`, and report to the queues in `completions`.

mod attributes;
mod completions;
mod congestion;
mod datagrams;
mod endpoint;
mod ids;
mod link;
mod memory;
mod migration;
mod port;
mod queue_pair;
mod read_replies;
mod requester;
mod responder;
mod retry;
mod route;
mod schedule;
mod send_work;
mod sequence;
mod shared_queue;
mod work_queue;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

pub use attributes::READ_DEPTH;
use completions::Completions;
pub use completions::{Arm, CompletionQueue, CqEvent};
use datagrams::{DatagramPair, Datagrams};
pub use datagrams::{IpHeader, MAX_LINK_HEADER};
use endpoint::{Context, Endpoint, Failed};
pub use endpoint::{QpEvent, Watcher};
use foldhash::HashMap;
use ibcm_datapath::backend::{
    AsyncEvent, Capacity, Handle, PartialPost, ReceiveRequest, SendRequest,
};
use ibcm_mad::{Pkey, QpAttributes, QpState, Qpn};
use ibcm_sys::earlier;
use ids::IdAllocator;
use link::Link;
pub use memory::{AccessDenied, WindowType};
use memory::{Accessor, Memory};
pub use port::{Addressing, LidMap, Port};
use queue_pair::{QueuePair, segments};
use rand::rngs::StdRng;
use requester::Requester;
use responder::Responder;
pub use route::{DEFAULT_HOP_LIMIT, PacketSpec, Route, Wire, is_unicast};
use rustix::io::Errno;
use schedule::Schedule;
use shared_queue::SharedQueue;
use slab::Slab;
use work_queue::WorkQueue;

use crate::Counters;
use crate::packet::{Buffer, Header, MAX_PACKET, Operation};

/// Turns of each kind in one call of [`Transport::transmit`], so that input is not kept waiting.
const TURNS: usize = 8;

/// All the queue pairs, shared receive queues and registered memory of one device.
pub struct Transport {
    pub memory: Memory,
    pub counters: Counters,
    pub port: Port,
    pub datagrams: Datagrams,
    /// Called when a responder fails and its queue pair has no watcher. The call comes before the
    /// receives are flushed.
    pub report: Box<dyn Fn(Qpn, AsyncEvent) + Send>,
    max_window: u64,
    pairs: HashMap<Qpn, Box<QueuePair>>,
    numbers: IdAllocator,
    generations: u64,
    shared: Slab<SharedQueue>,
    schedule: Schedule,
    /// The ACKs that were pending when their queue pairs failed, and those that announce a
    /// migration.
    pending_acks: Vec<(Route, Header)>,
    buffer: Box<Buffer>,
}

impl Transport {
    /// At most `max_window` packets are ever on their way to one peer.
    pub fn new(address: IpAddr, max_window: u64, mut seeds: StdRng) -> Self {
        Self {
            memory: Memory::new(&mut seeds),
            counters: Counters::default(),
            port: Port { addressing: Addressing::ByGid(address), pkeys: vec![Pkey::DEFAULT] },
            max_window: max_window.min(2 * read_replies::BURST),
            datagrams: Datagrams::default(),
            report: Box::new(|_, _| {}),
            pairs: HashMap::default(),
            // The lowest numbers and the highest have special meanings.
            numbers: IdAllocator::new(0x10..=0xff_fffe, &mut seeds),
            generations: 0,
            shared: Slab::new(),
            schedule: Schedule::default(),
            pending_acks: Vec::new(),
            buffer: Box::new([0; MAX_PACKET]),
        }
    }

    /// Creates a queue pair in RESET: a UD one if `for_datagrams`, and otherwise an RC one.
    pub fn create(
        &mut self,
        domain: Handle,
        [sends, receives]: [Arc<CompletionQueue>; 2],
        shared_queue: Option<Handle>,
        mut capacity: Capacity,
        for_datagrams: bool,
        watcher: Option<Watcher>,
    ) -> io::Result<Qpn> {
        let shared = shared_queue.and_then(|queue| self.shared.get_mut(queue.0));
        if shared_queue.is_some() && shared.is_none() {
            return Err(Errno::INVAL.into());
        }
        let receive_domain = shared.as_ref().map_or(domain, |queue| queue.domain);
        let qpn = Qpn(self.numbers.take().ok_or(Errno::NOMEM)?);
        if let Some(shared) = shared {
            shared.queue_pairs += 1;
            // The queue pair's own queue holds only the receive that it is filling.
            (capacity.receives, capacity.receive_segments) = (1, shared.segments);
        }
        self.generations += 1;
        let accessor = Accessor { domain, generation: self.generations };
        let attributes = QpAttributes::for_state(QpState::Reset);
        let endpoint = Endpoint {
            qpn,
            accessor,
            receive_domain,
            shared_queue,
            sends: Completions { qpn, queue: sends },
            receives: Completions { qpn, queue: receives },
            watcher,
            attributes,
            mtu: 0,
            migrations: 0,
        };
        if for_datagrams {
            self.datagrams.pairs.insert(qpn, DatagramPair::new(endpoint, capacity));
        } else {
            self.pairs.insert(qpn, Box::new(QueuePair::new(endpoint, &capacity)));
        }
        Ok(qpn)
    }

    pub fn destroy(&mut self, qpn: Qpn, now: Instant, wire: &mut dyn Wire) -> io::Result<()> {
        if self.datagrams.is_attached(qpn) {
            return Err(Errno::BUSY.into());
        }
        self.modify(qpn, &QpAttributes::for_state(QpState::Reset), now, wire)?;
        let connected = self.pairs.remove(&qpn).map(|pair| pair.endpoint);
        let gone = connected.or(self.datagrams.pairs.remove(&qpn).map(|pair| pair.endpoint));
        if let Some(queue) = gone.and_then(|endpoint| endpoint.shared_queue) {
            self.shared[queue.0].queue_pairs -= 1;
        }
        self.numbers.retire(qpn.0);
        Ok(())
    }

    pub fn query(&self, qpn: Qpn) -> io::Result<QpAttributes> {
        if let Some(pair) = self.datagrams.pairs.get(&qpn) {
            return Ok(pair.endpoint.attributes);
        }
        Ok(self.pairs.get(&qpn).ok_or(Errno::INVAL)?.endpoint.attributes)
    }

    pub fn send_room(&self, qpn: Qpn) -> usize {
        let connected = self.pairs.get(&qpn).map(|pair| pair.requester.room());
        connected
            .or_else(|| self.datagrams.pairs.get(&qpn).map(DatagramPair::send_room))
            .unwrap_or(0)
    }

    /// Changes a queue pair's state and attributes, as `ibv_modify_qp` does.
    pub fn modify(
        &mut self,
        qpn: Qpn,
        change: &QpAttributes,
        now: Instant,
        wire: &mut dyn Wire,
    ) -> io::Result<()> {
        if let Some(pair) = self.datagrams.pairs.get_mut(&qpn) {
            return pair.modify(change, &self.port);
        }
        let current = self.query(qpn)?;
        let next = attributes::apply(&current, change, &self.port)?;
        let route = change.address.map(|vector| self.port.route(&vector)).transpose()?;
        // Send the last ACK first, or the peer would see a delivered message fail.
        if matches!(next.state, Some(QpState::Reset | QpState::Error)) {
            self.step(qpn, now, |_, responder, context| {
                responder.send_pending_ack(context, wire);
                Ok(())
            });
        }
        let pair = self.pairs.get_mut(&qpn).ok_or(Errno::INVAL)?;
        pair.set(next);
        if let Some(route) = route {
            pair.link = Some(self.schedule.link(qpn, route, self.max_window));
        }
        if let Some(link) = pair.link.take_if(|_| next.state == Some(QpState::Reset)) {
            self.schedule.unlink(qpn, link);
            self.generations += 1;
            pair.endpoint.accessor.generation = self.generations;
        }
        self.schedule.update(pair);
        if attributes::migrates(&current, change) {
            pair.endpoint.count_migration();
            self.take_new_path(qpn, now);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The requests are as the back end's `post_send` describes them.
    pub unsafe fn post_send<'a>(
        &mut self,
        qpn: Qpn,
        list: impl IntoIterator<Item = &'a SendRequest>,
    ) -> Result<(), PartialPost> {
        // SAFETY: the caller's promise.
        self.post(qpn, list, |pair, request| unsafe { pair.post_send(request) })
    }

    /// # Safety
    ///
    /// The requests are as the back end's `post_receive` describes them.
    pub unsafe fn post_receive<'a>(
        &mut self,
        qpn: Qpn,
        list: impl IntoIterator<Item = &'a ReceiveRequest>,
    ) -> Result<(), PartialPost> {
        if let pair @ Some(_) = self.datagrams.pairs.get_mut(&qpn) {
            // SAFETY: the caller's promise.
            return post_each(pair, list, |pair, request| unsafe { pair.post_receive(request) });
        }
        // SAFETY: the caller's promise.
        self.post(qpn, list, |pair, request| unsafe { pair.post_receive(request) })
    }

    pub fn create_shared(&mut self, domain: Handle, depth: u32, segments: u32) -> Handle {
        let receives = WorkQueue::new(depth, segments, 0);
        Handle(self.shared.insert(SharedQueue {
            domain,
            receives,
            segments,
            queue_pairs: 0,
            limit: None,
        }))
    }

    pub fn shared_queue(&mut self, queue: Handle) -> io::Result<&mut SharedQueue> {
        Ok(self.shared.get_mut(queue.0).ok_or(Errno::INVAL)?)
    }

    pub fn destroy_shared(&mut self, queue: Handle) -> io::Result<()> {
        if self.shared_queue(queue)?.queue_pairs > 0 {
            return Err(Errno::BUSY.into());
        }
        self.shared.remove(queue.0);
        Ok(())
    }

    /// # Safety
    ///
    /// The requests are as the back end's `post_shared_receive` describes them.
    pub unsafe fn post_shared<'a>(
        &mut self,
        queue: Handle,
        list: impl IntoIterator<Item = &'a ReceiveRequest>,
    ) -> Result<(), PartialPost> {
        post_each(self.shared.get_mut(queue.0), list, |queue, request| {
            // SAFETY: the caller's promise.
            let segments = unsafe { segments(request.segments, request.segment_count)? };
            queue.receives.push(request.id, segments, 0).map(drop)
        })
    }

    fn post<'a, T: 'a>(
        &mut self,
        qpn: Qpn,
        list: impl IntoIterator<Item = &'a T>,
        post: impl Fn(&mut QueuePair, &T) -> Result<(), Errno>,
    ) -> Result<(), PartialPost> {
        let mut pair = self.pairs.get_mut(&qpn).map(Box::as_mut);
        let result = post_each(pair.as_deref_mut(), list, post);
        if let Some(pair) = pair {
            self.schedule.update(pair);
        }
        result
    }

    /// Handles an RC packet whose ICRC has been verified. As in rxe's `check_keys` and
    /// `check_addr`, a packet is dropped if its P_Key does not match or it is not from the queue
    /// pair's peer.
    pub fn receive(&mut self, from: IpAddr, header: &Header, data: &[u8], now: Instant) {
        if header.migrations != 0 {
            self.follow_peer(from, header, now);
        }
        let pair = self.pairs.get(&header.destination).filter(|pair| pair.is_connected());
        let peer = pair.and_then(|pair| pair.link.as_ref()).map(|link| link.route.address);
        let pkey_index = pair.and_then(|pair| pair.endpoint.attributes.pkey_index);
        if pkey_index.is_some_and(|index| !self.port.admits(index, header.pkey)) {
            self.counters.dropped_wrong_key += 1;
        } else if peer.is_none() || header.opcode.operation == Operation::Datagram {
            self.counters.dropped_no_queue_pair += 1;
        } else if peer != Some(from) {
            self.counters.dropped_wrong_source += 1;
        } else {
            let shared = pair.and_then(|pair| pair.endpoint.shared_queue);
            if pair.is_some_and(|pair| pair.awaits_first_packet) {
                self.note_first_packet(header.destination);
            }
            let posted = shared.map(|queue| self.shared[queue.0].receives.len());
            self.step(header.destination, now, |requester, responder, context| {
                if header.opcode.operation.is_response() {
                    return requester.receive(header, data, context);
                }
                responder.receive(header, data, context);
                Ok(())
            });
            if let Some(queue) = shared.map(|queue| &mut self.shared[queue.0])
                && Some(queue.receives.len()) < posted
            {
                queue.check_limit();
            }
        }
    }

    fn note_first_packet(&mut self, qpn: Qpn) {
        if let Some(pair) = self.pairs.get_mut(&qpn) {
            pair.awaits_first_packet = false;
            pair.endpoint.report(QpEvent::Async(AsyncEvent::FirstPacket));
        }
    }

    /// Fires every timer that is due at `now`.
    pub fn expire(&mut self, now: Instant) {
        self.datagrams.retry_at.take_if(|due| *due <= now);
        while let Some((_, qpn)) = self.schedule.next_timer().filter(|&(due, _)| due <= now) {
            let link = self.pairs.get_mut(&qpn).and_then(|pair| pair.link.as_mut());
            self.schedule.stop_timer(qpn, link.expect("a timer is cancelled with its link"));
            self.step(qpn, now, |requester, responder, context| {
                responder.expire(now);
                requester.expire(context)
            });
        }
    }

    /// Sends some of what is ready: first responses and probes, then requests that fit in their
    /// peer's window, then datagrams that had to wait.
    pub fn transmit(&mut self, now: Instant, wire: &mut dyn Wire) {
        // The ACK that announces a migration goes ahead of the packets that follow it.
        self.send_pending_acks(wire);
        for _ in 0..TURNS {
            let Some(qpn) = self.schedule.urgent.pop_front() else { break };
            let Some(link) = self.link(qpn) else { continue };
            link.is_urgent = false;
            self.step(qpn, now, |requester, responder, context| {
                responder.transmit(context, wire)?;
                requester.transmit(requester.wants_probe().into(), context, wire)
            });
        }
        for _ in 0..TURNS {
            let Some((qpn, peer)) = self.schedule.next_turn() else { break };
            if let Some(link) = self.link(qpn).filter(|link| link.peer == peer) {
                link.awaits_turn = false;
                self.step(qpn, now, |requester, _, context| {
                    let turn = if requester.wants_turn() { context.window.turn() } else { 0 };
                    requester.transmit(turn, context, wire)
                });
            }
            self.schedule.offer(peer);
        }
        self.send_pending_acks(wire);
        if self.datagrams.has_output() {
            self.send_unsent(now, wire);
        }
    }

    fn send_pending_acks(&mut self, wire: &mut dyn Wire) {
        for (route, ack) in self.pending_acks.drain(..) {
            wire.send(&route, ack.emit(0, &mut self.buffer).0);
        }
    }

    pub fn has_output(&self) -> bool {
        self.schedule.has_output() || !self.pending_acks.is_empty() || self.datagrams.has_output()
    }

    /// Whether the only thing to send is one ACK, on a connection that is not failing. The driver
    /// may hold such an ACK back, to send it together with a reply.
    pub fn has_only_an_ack(&self) -> bool {
        let pair = self.schedule.lone_urgent().and_then(|qpn| self.pairs.get(&qpn));
        pair.is_some_and(|pair| {
            let has_requests = pair.requester.wants_probe() || pair.requester.has_local_work();
            pair.responder.has_only_an_ack()
                && !has_requests
                && self.pending_acks.is_empty()
                && !self.datagrams.has_output()
        })
    }

    pub fn deadline(&self) -> Option<Instant> {
        earlier(self.schedule.next_timer().map(|(deadline, _)| deadline), self.datagrams.retry_at)
    }

    fn link(&mut self, qpn: Qpn) -> Option<&mut Link> {
        self.pairs.get_mut(&qpn)?.link.as_mut()
    }

    /// Runs `act` on a connected queue pair. Afterwards it moves the queue pair to ERR or to its
    /// alternate path if `act` calls for that, and updates the schedule.
    fn step(
        &mut self,
        qpn: Qpn,
        now: Instant,
        act: impl FnOnce(&mut Requester, &mut Responder, &mut Context) -> Result<(), Failed>,
    ) {
        let Some(pair) = self.pairs.get_mut(&qpn) else { return };
        let Some(link) = &pair.link else { return };
        let shared = pair.endpoint.shared_queue.map(|queue| &mut self.shared[queue.0]);
        let pkey_index = pair.endpoint.attributes.pkey_index;
        let mut context = Context {
            now,
            endpoint: &pair.endpoint,
            route: link.route,
            // An entry that has been emptied gives a key that nobody admits.
            pkey: pkey_index.and_then(|index| self.port.pkey(index)).unwrap_or_default(),
            window: &mut self.schedule.peers[link.peer].window,
            memory: &self.memory,
            shared_receives: shared.map(|queue| &mut queue.receives),
            counters: &mut self.counters,
            buffer: &mut self.buffer,
            path_failed: false,
        };
        if act(&mut pair.requester, &mut pair.responder, &mut context).is_err() {
            self.pending_acks
                .extend(pair.responder.take_pending_ack(&mut context).map(|ack| (link.route, ack)));
            match (pair.responder.async_event(), &pair.endpoint.watcher) {
                (Some(event), Some(watcher)) => watcher(QpEvent::Async(event)),
                (Some(event), None) => (self.report)(qpn, event),
                (None, _) => {}
            }
            pair.fail();
        } else if context.path_failed {
            pair.endpoint.count_migration();
            return self.migrate(qpn, now);
        }
        self.schedule.update(pair);
    }
}

/// Posts requests to a queue, if it exists, until one is refused.
fn post_each<'a, Q, T: 'a>(
    queue: Option<&mut Q>,
    list: impl IntoIterator<Item = &'a T>,
    post: impl Fn(&mut Q, &T) -> Result<(), Errno>,
) -> Result<(), PartialPost> {
    let stop = |accepted, cause: Errno| PartialPost { accepted, cause: cause.into() };
    let queue = queue.ok_or_else(|| stop(0, Errno::INVAL))?;
    (list.into_iter().enumerate())
        .try_for_each(|(index, request)| post(queue, request).map_err(|why| stop(index, why)))
}
