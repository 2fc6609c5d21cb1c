//! One end of a measurement: its queues and buffers, and what has completed.
//!
//! `latency` and `bandwidth` drive a `Link` on both the client and the server. It always has an RC
//! connection. For `--operation ud` that carries only control messages, and the data goes through a
//! UD queue pair beside it.

use std::time::{Duration, Instant};

use ibcm::datapath::{self, CompletionQueue, DatagramQueuePair, Destination, HEADER_ROOM};
use ibcm::mad::{Psn, QpAttributes, QpState};
use ibcm::{
    Access, Buffer, Connection, Domain, Exposed, QueueSizes, Queues, Remote, Request, Route,
};

use super::plan::{Endpoint, Measure, Operation, Plan, require_fit};
use crate::{Failure, Result, private_data, teardown};

const QKEY: u32 = 0x1111_1111;
/// A client gets one control message when the server is ready, and one with the count of datagrams.
const CONTROL_MESSAGES: u32 = 2;
/// After this many empty polls in a row, `until` checks the timeout and the connection.
const SPINS: u32 = 1024;

#[derive(Clone, Copy)]
enum Tag {
    Data,
    /// A message of no bytes on the connection, outside the measurement.
    Control,
}

/// The buffers and queues that an end must create before it connects.
struct Parts {
    free: Vec<Buffer>,
    receive_buffers: Vec<Buffer>,
    exposed: Option<Exposed>,
    datagrams: Option<(DatagramQueuePair<Tag>, CompletionQueue<Tag>)>,
    sizes: QueueSizes,
}

impl Parts {
    fn new(domain: &Domain, plan: &Plan, is_client: bool) -> Result<Self> {
        let (operation, size) = (plan.operation, plan.size as usize);
        let both_send = plan.measure == Measure::Latency && !plan.is_one_sided();
        let is_target = !is_client || both_send;
        let sends = if is_client { plan.depth } else { both_send.into() };
        let receives = if is_target && operation.needs_receives() { plan.receives() } else { 0 };
        let buffers = |count: u32, size| -> Result<Vec<_>> {
            let pool = (count > 0).then(|| domain.pool(count as usize, size)).transpose()?;
            Ok(std::iter::from_fn(|| pool.as_ref()?.take().ok()).collect())
        };
        let access = match operation {
            Operation::Write if is_target => Some(Access::REMOTE_WRITE),
            Operation::Read if is_target => Some(Access::REMOTE_READ),
            _ => None,
        };
        let mut sizes = QueueSizes::default().sends(sends).receives(receives);
        let (mut datagrams, mut header) = (None, 0);
        if operation == Operation::Ud {
            let mut queue = CompletionQueue::new(domain.device(), sizes.completions())?;
            datagrams = Some((DatagramQueuePair::new(domain, &mut queue, &sizes)?, queue));
            (sizes, header) = (sizes.sends(0).receives(0), HEADER_ROOM);
        }
        let inline = if plan.is_inline { plan.size } else { 0 };
        Ok(Self {
            free: buffers(sends, size)?,
            receive_buffers: buffers(receives, header + size)?,
            exposed: access.map(|access| domain.expose(size, access)).transpose()?,
            datagrams,
            sizes: (sizes
                .sends(sizes.sends + CONTROL_MESSAGES)
                .receives(sizes.receives + CONTROL_MESSAGES))
            .inline_bytes(inline),
        })
    }

    fn endpoint(&self) -> Endpoint {
        Endpoint {
            memory: self.exposed.as_ref().map(Exposed::remote).unwrap_or_default(),
            datagrams: self.datagrams.as_ref().map(|(pair, _)| pair.number()).unwrap_or_default(),
        }
    }
}

pub struct Link {
    pub plan: Plan,
    pub posted: u32,
    pub completed: u32,
    pub received: u32,
    /// The value of a control message that has come.
    pub control: Option<u32>,
    connection: Connection<Queues<Tag>>,
    datagrams: Option<(DatagramQueuePair<Tag>, CompletionQueue<Tag>, Destination)>,
    free: Vec<Buffer>,
    exposed: Option<Exposed>,
    target: Remote,
    timeout: Duration,
    /// A soft device's threads need the processor that we would spin on.
    is_soft: bool,
}

impl Link {
    /// Connects, sends the plan as private data, and returns once the server is ready.
    pub fn connect(route: Route, plan: Plan, timeout: Duration) -> Result<Self> {
        let (parts, peer) = (Parts::new(route.domain(), &plan, true)?, route.peer_address());
        let asking = private_data::for_peer(peer, &plan.encode(parts.endpoint()));
        let mut pending = route.prepare(&parts.sizes)?.private_data(&asking);
        pending.post_recv((), Tag::Control).map_err(ibcm::Error::from)?;
        let connection = pending.connect()?;
        let (_, theirs) = Plan::decode(connection.private_data())
            .map_err(|why| Failure::Peer(format!("cannot measure with {peer}: {why}")))?;
        let mut link = Self::new(connection, plan, parts, theirs, timeout)?;
        link.until(|link| link.control.take().is_some())?;
        Ok(link)
    }

    pub fn accept(
        request: Request,
        plan: Plan,
        theirs: Endpoint,
        timeout: Duration,
    ) -> Result<Self> {
        let parts = match Parts::new(request.domain(), &plan, false) {
            Ok(parts) => parts,
            Err(failure) => {
                let _ = request.reject(b"the server is short of resources; see its output");
                return Err(failure);
            }
        };
        let pending = request.prepare(&parts.sizes)?.private_data(&plan.encode(parts.endpoint()));
        let mut link = Self::new(pending.accept()?, plan, parts, theirs, timeout)?;
        link.send_control(0)?;
        Ok(link)
    }

    fn new(
        connection: Connection<Queues<Tag>>,
        plan: Plan,
        parts: Parts,
        theirs: Endpoint,
        timeout: Duration,
    ) -> Result<Self> {
        require_fit(plan.size, plan.operation.max_size(connection.path().mtu))?;
        let Parts { free, receive_buffers, exposed, datagrams, .. } = parts;
        let with_destination = |(pair, queue)| {
            make_ready(&pair, &connection, theirs).map(|destination| (pair, queue, destination))
        };
        let mut link = Self {
            datagrams: datagrams.map(with_destination).transpose()?,
            is_soft: connection.domain().as_raw().is_none(),
            connection,
            plan,
            posted: 0,
            completed: 0,
            received: 0,
            control: None,
            free,
            exposed,
            target: theirs.memory,
            timeout,
        };
        if link.datagrams.is_some() {
            link.connection.post_recv((), Tag::Control).map_err(ibcm::Error::from)?;
        }
        receive_buffers.into_iter().try_for_each(|buffer| link.post_receive(buffer))?;
        Ok(link)
    }

    pub fn has_room(&self) -> bool {
        self.posted - self.completed < self.plan.depth
    }

    /// Posts the next request. The caller must have checked `has_room`.
    ///
    /// The last byte of the message is the low byte of its number, from 1. The target of an RDMA
    /// write gets no completion, so `has_received` watches that byte.
    pub fn post(&mut self, is_signalled: bool) -> ibcm::Result<()> {
        self.posted += 1;
        let last = self.free.last_mut().and_then(|buffer| buffer.last_mut());
        *last.expect("there is a buffer for each request") = self.posted as u8;
        let (free, to) = (&mut self.free, self.target);
        let next = |free: &mut Vec<Buffer>| free.pop().expect("it has just been marked");
        if let Some((pair, _, destination)) = &mut self.datagrams {
            return Ok(pair.send(next(free), destination, None, Tag::Data)?);
        }
        let mut batch = self.connection.batch();
        let staged = match (self.plan.operation, self.plan.is_inline) {
            (Operation::Read, _) => {
                let read = batch.read(next(free), to, Tag::Data)?;
                if !is_signalled {
                    read.unsignalled();
                }
                return Ok(batch.submit()?);
            }
            (Operation::Write, true) => batch.write_inline(&free[free.len() - 1], to, Tag::Data)?,
            (Operation::Write, false) => batch.write(next(free), to, Tag::Data)?,
            (_, true) => batch.send_inline(&free[free.len() - 1], Tag::Data)?,
            (_, false) => batch.send(next(free), Tag::Data)?,
        };
        if !is_signalled {
            staged.unsignalled();
        }
        Ok(batch.submit()?)
    }

    pub fn send_control(&mut self, value: u32) -> ibcm::Result<()> {
        let mut batch = self.connection.batch();
        batch.send((), Tag::Control)?.immediate(value);
        Ok(batch.submit()?)
    }

    /// Whether the peer's message with this number, from 1, is the latest that has come.
    pub fn has_received(&self, number: u32) -> bool {
        let Some(exposed) = &self.exposed else { return self.received >= number };
        let mut last = [0];
        exposed.read_at(exposed.len() - 1, &mut last).is_ok() && last == [number as u8]
    }

    /// Polls until `is_done`. Fails if the connection ends, or if nothing completes for the
    /// timeout.
    pub fn until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) -> Result<()> {
        let (mut spins, mut quiet_since) = (0, None);
        while !is_done(self) {
            if self.poll()? {
                (spins, quiet_since) = (0, None);
                continue;
            }
            if self.is_soft {
                std::thread::yield_now();
            }
            spins = (spins + 1) % SPINS;
            if spins != 0 {
                continue;
            }
            if !self.connection.is_open() {
                return Err(self.cause_of_end());
            }
            if quiet_since.get_or_insert_with(Instant::now).elapsed() > self.timeout {
                let (peer, timeout) = (self.connection.peer_address(), self.timeout);
                let or = if self.datagrams.is_some() { ", or a datagram was lost" } else { "" };
                let why = format!("{peer} has not answered for {timeout:?}: it has stopped{or}");
                return Err(Failure::Setup(ibcm::ErrorKind::TimedOut, why));
            }
        }
        Ok(())
    }

    /// Takes one completion, and says whether there was one.
    pub fn poll(&mut self) -> Result<bool> {
        let datagram = self.datagrams.as_mut().and_then(|(_, queue, _)| queue.poll().next());
        let Some(mut done) = datagram.or_else(|| self.connection.poll().next()) else {
            return Ok(false);
        };
        match (done.status, done.tag, done.kind.is_receive()) {
            (Err(datapath::WcStatus::Flushed), ..) => return Err(self.cause_of_end()),
            (Err(failure), ..) => {
                let peer = self.connection.peer_address();
                return Err(Failure::Peer(format!("cannot measure with {peer}: {failure}")));
            }
            (_, Tag::Control, true) => self.control = Some(done.immediate.unwrap_or(0)),
            (_, Tag::Control, false) => {}
            (_, Tag::Data, true) => {
                self.received = self.received.saturating_add(1);
                if let Some(buffer) = done.take_buffer() {
                    self.post_receive(buffer)?;
                }
            }
            (_, Tag::Data, false) => {
                self.completed += 1;
                self.free.extend(done.take_buffer());
            }
        }
        Ok(true)
    }

    /// Waits until the connection ends, and returns `Ok` if either end closed it.
    pub fn wait_ended(&self, timeout: Duration) -> Result<()> {
        Ok(self.connection.wait_ended(timeout)?)
    }

    pub fn disconnect(self) {
        teardown::disconnect(&self.connection);
    }

    fn post_receive(&mut self, buffer: Buffer) -> ibcm::Result<()> {
        Ok(match &mut self.datagrams {
            Some((pair, ..)) => pair.post_recv(buffer, Tag::Data),
            None => self.connection.post_recv(buffer, Tag::Data),
        }?)
    }

    fn cause_of_end(&self) -> Failure {
        let why = format!("{} has closed the connection", self.connection.peer_address());
        self.wait_ended(self.timeout).err().unwrap_or(Failure::Setup(ibcm::ErrorKind::Closed, why))
    }
}

/// Makes `pair` ready to send along the connection's path.
fn make_ready<Q>(
    pair: &DatagramQueuePair<Tag>,
    connection: &Connection<Q>,
    theirs: Endpoint,
) -> Result<Destination> {
    let QpAttributes { port, pkey_index, address, .. } = connection.qp_attributes()?;
    let mut steps =
        [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend].map(QpAttributes::for_state);
    (steps[0].port, steps[0].pkey_index, steps[0].qkey) = (port, pkey_index, Some(QKEY));
    steps[2].send_psn = Some(Psn(0));
    steps.iter().try_for_each(|step| pair.control().modify(step))?;
    let unknown = datapath::Error::Unsupported("a query of a connection's path");
    let (port, address) = port.zip(address).ok_or(unknown)?;
    let handle = connection.domain().address_handle(port, &address)?;
    Ok(Destination { handle, qpn: theirs.datagrams, qkey: QKEY })
}
