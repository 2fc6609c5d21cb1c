//! The fixture of the transport's tests: two transports on a virtual clock, joined by a wire that
//! loses, repeats and reorders packets.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcm_datapath::backend::*;
use ibcm_mad::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::packet::Header;
use crate::transport::{CompletionQueue, Route, Transport, Wire};

pub const MEMORY: usize = 1 << 19;
pub const DOMAIN: Handle = Handle(1);
pub const FIRST_PSN: Psn = Psn(Psn::MASK - 5);
pub const LATENCY: Duration = Duration::from_micros(50);

/// A signalled request, whose ID is its length.
pub fn request(opcode: u32, list: &[Segment]) -> SendRequest {
    SendRequest {
        id: list.iter().map(|segment| u64::from(segment.length)).sum(),
        next: ptr::null(),
        segments: list.as_ptr(),
        segment_count: list.len() as i32,
        opcode,
        flags: send_flag::SIGNALLED,
        immediate_or_key: 0x0102_0304,
        target: Target { atomic: AtomicTarget::default() },
        remote_srq: 0,
        bind: Bind::default(),
    }
}

pub struct Host {
    pub transport: Transport,
    pub address: IpAddr,
    pub key: u32,
    pub original: Vec<u8>,
    /// Where queue pairs that are made from now on take their receives.
    pub shared_queue: Option<Handle>,
    words: *mut [u64],
    completions: Arc<CompletionQueue>,
}

impl Host {
    fn new(number: u8, sharing: Sharing) -> Self {
        let address = IpAddr::from([192, 0, 2, number]);
        let mut random = StdRng::seed_from_u64(number.into());
        let salt = random.random::<u64>() | 1;
        let words = Box::into_raw(
            (0..MEMORY / 8).map(|index| (index as u64 + 1).wrapping_mul(salt)).collect(),
        );
        let transport = Transport::new(address, 64, random);
        let completions = Arc::new(CompletionQueue::new(1024, Box::new(|_| ())));
        let mut host = Self {
            transport,
            address,
            key: 0,
            original: vec![],
            shared_queue: None,
            words,
            completions,
        };
        host.key = host.register(DOMAIN, Access::all(), sharing);
        host.original = host.memory().to_vec();
        host
    }

    pub fn register(&mut self, domain: Handle, access: Access, sharing: Sharing) -> u32 {
        let memory = ptr::slice_from_raw_parts_mut(self.words.cast(), MEMORY);
        // SAFETY: the memory lives as long as the transport.
        unsafe {
            self.transport.memory.register(domain, memory, memory.addr() as u64, access, sharing)
        }
        .unwrap()
    }

    pub fn memory(&self) -> &[u8] {
        // SAFETY: the transport writes only while the host is borrowed mutably.
        unsafe { std::slice::from_raw_parts(self.words.cast(), MEMORY) }
    }

    pub fn is_untouched(&self) -> bool {
        self.memory() == self.original
    }

    pub fn at(&self, range: Range<usize>) -> Segment {
        let address = (self.words.expose_provenance() + range.start) as u64;
        Segment { address, length: range.len() as u32, local_key: self.key }
    }

    pub fn create(&mut self) -> Qpn {
        self.create_as(false)
    }

    pub fn create_as(&mut self, for_datagrams: bool) -> Qpn {
        let capacity = Capacity {
            sends: 32,
            receives: 32,
            send_segments: 3,
            receive_segments: 3,
            inline_bytes: 600,
        };
        self.transport
            .create(
                DOMAIN,
                [Arc::clone(&self.completions), Arc::clone(&self.completions)],
                self.shared_queue,
                capacity,
                for_datagrams,
                None,
            )
            .unwrap()
    }

    pub fn receive(&mut self, qpn: Qpn, list: &[Segment]) {
        let (segments, segment_count) = (list.as_ptr(), list.len() as i32);
        let request = ReceiveRequest { id: 0, next: ptr::null(), segments, segment_count };
        // SAFETY: the list is alive.
        unsafe { self.transport.post_receive(qpn, &[request]) }.unwrap();
    }

    pub fn post(&mut self, qpn: Qpn, opcode: u32, list: &[Segment], remote: Segment) {
        self.try_post(qpn, opcode, send_flag::SIGNALLED, list, remote).unwrap();
    }

    pub fn try_post(
        &mut self,
        qpn: Qpn,
        opcode: u32,
        flags: u32,
        list: &[Segment],
        remote: Segment,
    ) -> Result<(), Option<i32>> {
        let memory = MemoryTarget { address: remote.address, key: remote.local_key };
        self.submit(qpn, SendRequest { flags, target: Target { memory }, ..request(opcode, list) })
    }

    /// Posts an invalidation, or a send with one.
    pub fn post_key(&mut self, qpn: Qpn, opcode: u32, list: &[Segment], key: u32) {
        self.submit(qpn, SendRequest { immediate_or_key: key, ..request(opcode, list) }).unwrap();
    }

    pub fn submit(&mut self, qpn: Qpn, request: SendRequest) -> Result<(), Option<i32>> {
        // SAFETY: the list is alive, and inline data is in the host's memory.
        let result = unsafe { self.transport.post_send(qpn, &[request]) };
        result.map_err(|refusal| refusal.cause.raw_os_error())
    }

    pub fn completed(&self) -> Vec<WorkCompletion> {
        let mut all = vec![WorkCompletion::default(); 1024];
        let count = self.completions.poll(&mut all).unwrap();
        all.truncate(count);
        all
    }

    pub fn statuses(&self) -> Vec<u32> {
        self.completed().iter().map(|done| done.status).collect()
    }

    pub fn state(&self, qpn: Qpn) -> QpState {
        self.transport.query(qpn).unwrap().state.unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the transport does not run again.
        drop(unsafe { Box::from_raw(self.words) });
    }
}

pub struct Cable {
    pub now: Instant,
    /// The chance of each of loss, duplication and delay.
    pub fault_rate: f64,
    pub loses: Box<dyn FnMut(&Header) -> bool>,
    /// Everything that was sent, and when.
    pub log: Vec<(Instant, Header)>,
    random: StdRng,
    travelling: BTreeMap<(Instant, usize), (IpAddr, Vec<u8>)>,
}

impl Wire for Cable {
    fn send(&mut self, route: &Route, packet: &mut [u8]) {
        let (header, _) = Header::parse(packet).unwrap();
        self.log.push((self.now, header));
        if (self.loses)(&header) || self.random.random_bool(self.fault_rate) {
            return;
        }
        let late = LATENCY * self.random.random_range(2..100);
        let delay = if self.random.random_bool(self.fault_rate) { late } else { LATENCY };
        let repeat = self.random.random_bool(self.fault_rate).then_some(delay + late);
        for delay in repeat.into_iter().chain([delay]) {
            self.travelling
                .insert((self.now + delay, self.log.len()), (route.address, packet.to_vec()));
        }
    }
}

pub struct Network {
    pub client: Host,
    pub server: Host,
    pub cable: Cable,
    pub start: Instant,
}

/// The attributes for INIT, RTR and RTS.
pub fn steps(peer: IpAddr, qpn: Qpn) -> [QpAttributes; 3] {
    let [mut init, mut receive, mut send] =
        [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend].map(QpAttributes::for_state);
    let global = Some(GlobalRoute { gid: peer.into(), ..Default::default() });
    (init.port, init.pkey_index, init.access) = (Some(1), Some(0), Some(Access::all()));
    receive.address = Some(AddressVector { global, ..Default::default() });
    (receive.mtu, receive.peer_qpn) = (Some(Mtu::Bytes256), Some(qpn));
    (receive.receive_psn, receive.responder_resources) = (Some(FIRST_PSN), Some(2));
    receive.rnr_timer = Some(RnrTimer::from_code(20));
    (send.send_psn, send.initiator_depth) = (Some(FIRST_PSN), Some(2));
    (send.retry_count, send.rnr_retry_count) = (Some(7), Some(7));
    send.ack_timeout = Some(Timeout::from_exponent(14));
    [init, receive, send]
}

impl Network {
    pub fn new(fault_rate: f64, seed: u64) -> Self {
        let (now, random) = (Instant::now(), StdRng::seed_from_u64(seed));
        let (loses, travelling) = (Box::new(|_: &Header| false), BTreeMap::new());
        Self {
            client: Host::new(1, Sharing::Exclusive),
            server: Host::new(2, Sharing::Concurrent),
            cable: Cable { now, fault_rate, loses, log: vec![], random, travelling },
            start: now,
        }
    }

    /// Networks with few faults, or many.
    pub fn lossy() -> impl Iterator<Item = Self> {
        (0..30).map(|seed| Self::new([0.02, 0.1, 0.2][seed as usize % 3], seed))
    }

    /// A faultless network with one connection: the client's queue pair, and the server's.
    pub fn connected() -> (Self, Qpn, Qpn) {
        Self::adjusted(|_| ())
    }

    pub fn adjusted(adjust: impl Fn(&mut [QpAttributes; 3])) -> (Self, Qpn, Qpn) {
        let mut network = Self::new(0.0, 0);
        let (ours, theirs) = network.connect(adjust);
        (network, ours, theirs)
    }

    pub fn connect(&mut self, adjust: impl Fn(&mut [QpAttributes; 3])) -> (Qpn, Qpn) {
        let (ours, theirs) = (self.client.create(), self.server.create());
        let plans = [steps(self.server.address, theirs), steps(self.client.address, ours)];
        let ends = [(&mut self.client, ours), (&mut self.server, theirs)];
        for ((host, qpn), mut plan) in ends.into_iter().zip(plans) {
            adjust(&mut plan);
            for step in plan {
                host.transport.modify(qpn, &step, self.cable.now, &mut self.cable).unwrap();
            }
        }
        (ours, theirs)
    }

    /// The client posts one signalled request, between the same range at both ends.
    pub fn post(&mut self, qpn: Qpn, opcode: u32, range: Range<usize>) {
        self.client.post(qpn, opcode, &[self.client.at(range.clone())], self.server.at(range));
    }

    /// Runs until nothing is left to do, not even a timer.
    pub fn settle(&mut self) {
        assert!(self.run_for(Duration::from_secs(60)), "still busy");
    }

    /// Runs for at most `time`, and returns whether the network became idle.
    pub fn run_for(&mut self, time: Duration) -> bool {
        let Self { client, server, cable, .. } = self;
        let end = cable.now + time;
        loop {
            for host in [&mut *client, &mut *server] {
                host.transport.expire(cable.now);
                while host.transport.has_output() {
                    host.transport.transmit(cable.now, cable);
                }
            }
            let arrival = cable.travelling.keys().next().map(|(time, _)| *time);
            let events = [arrival, client.transport.deadline(), server.transport.deadline()];
            let Some(next) = events.into_iter().flatten().min() else { return true };
            cable.now = next.min(end);
            if next > end {
                return false;
            }
            while let Some(entry) = cable.travelling.first_entry().filter(|it| it.key().0 <= next) {
                let (to, packet) = entry.remove();
                let (header, data) = Header::parse(&packet).unwrap();
                let (from, host) = if to == client.address {
                    (server.address, &mut *client)
                } else {
                    (client.address, &mut *server)
                };
                host.transport.receive(from, &header, data, next);
            }
        }
    }

    /// When each packet that is `wanted` was sent.
    pub fn times(&self, wanted: impl Fn(&Header) -> bool) -> Vec<Duration> {
        let log = self.cable.log.iter();
        log.filter(|(_, header)| wanted(header)).map(|(time, _)| *time - self.start).collect()
    }
}
