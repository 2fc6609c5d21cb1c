//! The engine joins the transport to its sockets and the clock: it reads packets, fires timers and
//! sends the output. One lock guards all its state. Whoever holds the lock drives the engine, be it
//! the engine thread or a caller that posts, polls or sleeps.

mod callers;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

pub use callers::Channel;
use ibcm_datapath::AsyncEvent;
use ibcm_mad::Qpn;
use ibcm_mad::port::Envelope;
use ibcm_sys::{Mutex, MutexGuard, Private, Wakeup};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;

use super::arbiter::Arbiter;
use super::event_queue::EventQueue;
use super::faults::Faults;
use super::groups::Groups;
use super::send_port::SendPort;
use super::socket::{Arrival, Socket};
use super::{batch, qp1};
use crate::icrc;
use crate::packet::{Header, Operation};
use crate::transport::{IpHeader, Transport};

/// Packets that are read before answers go out.
const BATCH: usize = 60;
/// The least that the kernel charges a socket for a datagram, beyond its bytes.
const DATAGRAM_OVERHEAD: usize = 512;
const MAD_BATCH: usize = 256;
const MAX_MADS_WAITING: usize = 4096;
/// For a device whose asynchronous events nobody reads.
const MAX_ASYNC_EVENTS_WAITING: usize = 65_536;

pub struct Sockets {
    pub data: Socket,
    /// MADs have a socket of their own, so that a flood of data cannot crowd them out.
    pub mads: Socket,
    /// The index of the interface that has their address.
    pub interface: u32,
}

pub struct Engine {
    /// Replaced only under the lock of the state.
    sockets: Mutex<Arc<Sockets>>,
    pub mads: EventQueue<Envelope>,
    pub async_events: Arc<EventQueue<(Qpn, AsyncEvent)>>,
    receive_buffer: usize,
    state: Mutex<State>,
    wakeup: Wakeup,
    any_group: Arc<Private<OwnedFd>>,
    /// A copy of the arbiter's decision, which can be read without the lock.
    callers_drive: AtomicBool,
    sleepers: AtomicUsize,
    /// Polls in a row that found the lock held.
    failed_locks: AtomicUsize,
}

pub struct State {
    pub transport: Transport,
    pub send_port: SendPort,
    pub groups: Groups,
    pub arbiter: Arbiter,
    /// Room for any datagram, or for those that GRO has joined.
    buffer: Box<[u8]>,
    /// Set while the data socket has not been emptied: since when, and at most how many bytes from
    /// before that time are unread.
    backlog: Option<(Instant, usize)>,
    /// MADs wait for the data that came before them, or a disconnect could overtake the last ACK.
    held_mads: Vec<Envelope>,
    /// At most how many bytes of data that arrived before the held MADs are unread.
    ahead_of_mads: usize,
    thread: Thread,
}

impl State {
    fn deadline(&self) -> Option<Instant> {
        self.transport.deadline().into_iter().chain(self.send_port.deadline()).min()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Thread {
    Awake,
    AsleepUntil(Option<Instant>),
    Stopping,
}

impl Engine {
    /// `group_buffer` is the receive buffer to ask for, for each multicast group.
    pub fn new(
        sockets: Sockets,
        mtu: usize,
        group_buffer: usize,
        faults: Faults,
    ) -> io::Result<Self> {
        let socket = &sockets.data;
        let receive_buffer = sockopt::socket_recv_buffer_size(socket)?;
        // We assume that a peer's buffer is as large as ours, and leave a third of it for ACKs. A
        // packet counts double, because the kernel rounds its memory up to a power of two.
        let window = receive_buffer * 2 / 3 / (2 * mtu + DATAGRAM_OVERHEAD);
        let seeds = StdRng::try_from_os_rng().map_err(io::Error::other)?;
        let mut state = State {
            transport: Transport::new(socket.local.ip(), window as u64, seeds),
            send_port: SendPort::new(socket.local, sockets.interface, faults)?,
            groups: Groups::new(group_buffer)?,
            arbiter: Arbiter::new(Instant::now()),
            buffer: vec![0; 1 << 16].into(),
            backlog: None,
            held_mads: Vec::new(),
            ahead_of_mads: 0,
            thread: Thread::Awake,
        };
        let (mads, wakeup, async_events) =
            (EventQueue::new()?, Wakeup::new()?, Arc::new(EventQueue::new()?));
        let waiting = Arc::clone(&async_events);
        state.transport.report = Box::new(move |qpn, event| {
            if waiting.len() < MAX_ASYNC_EVENTS_WAITING {
                waiting.push((qpn, event));
            }
        });
        let sockets = Mutex::new(Arc::new(sockets));
        let any_group = Arc::clone(&state.groups.any);
        Ok(Self {
            sockets,
            mads,
            async_events,
            receive_buffer,
            state: Mutex::new(state),
            wakeup,
            any_group,
            callers_drive: AtomicBool::new(false),
            sleepers: AtomicUsize::new(0),
            failed_locks: AtomicUsize::new(0),
        })
    }

    pub fn sockets(&self) -> Arc<Sockets> {
        Arc::clone(&self.sockets.lock())
    }

    /// Moves the device to the address of `sockets`, and frees its old one.
    pub fn move_to(&self, sockets: Sockets) -> io::Result<()> {
        let mut state = self.lock();
        state.send_port.move_to(sockets.data.local)?;
        *self.sockets.lock() = Arc::new(sockets);
        self.wakeup.raise();
        Ok(())
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Runs `act`, and sends what it has made ready.
    pub fn with<R>(&self, act: impl FnOnce(&mut State, Instant) -> R) -> R {
        let mut state = self.lock();
        let now = Instant::now();
        state.send_port.now = now;
        let result = act(&mut state, now);
        self.transmit(&mut state, now);
        result
    }

    /// The engine thread's loop, which runs until `stop`.
    pub fn run(&self) {
        let mut state = self.lock();
        while state.thread != Thread::Stopping {
            state.thread = Thread::Awake;
            if state.send_port.is_paused {
                let woken = || poll(&mut [PollFd::new(&self.wakeup, PollFlags::IN)], None);
                // If a signal interrupts the wait, the loop just checks again.
                let _ = MutexGuard::unlocked(&mut state, woken);
                self.wakeup.clear();
                continue;
            }
            self.read_mads(&mut state);
            self.drive(&mut state);
            state.send_port.send_due();
            self.release_mads(&mut state);
            if state.backlog.is_some() || state.transport.has_output() {
                MutexGuard::bump(&mut state);
            } else {
                state.arbiter.decide(Instant::now());
                self.publish_driver(&mut state);
                let standby = state.arbiter.standby();
                let deadline = state.deadline().into_iter().chain(standby).min();
                state.thread = Thread::AsleepUntil(deadline);
                MutexGuard::unlocked(&mut state, || self.sleep(deadline, standby.is_some()));
            }
        }
    }

    /// Pauses or resumes the engine. A paused engine reads nothing, sends nothing and fires no
    /// timer.
    pub fn set_paused(&self, is_paused: bool) {
        let state = &mut *self.lock();
        state.send_port.is_paused = is_paused;
        state.arbiter.hand_to_thread(Instant::now());
        self.publish_driver(state);
        self.wakeup.raise();
    }

    pub fn stop(&self) {
        self.lock().thread = Thread::Stopping;
        self.wakeup.raise();
    }

    fn sleep(&self, deadline: Option<Instant>, stands_by: bool) {
        let wait = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let wait = wait.and_then(|wait| Timespec::try_from(wait).ok());
        let sockets = self.sockets();
        let mut sources = [
            self.wakeup.as_fd(),
            sockets.mads.as_fd(),
            self.any_group.as_fd(),
            sockets.data.as_fd(),
        ]
        .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        if poll(&mut sources[..if stands_by { 3 } else { 4 }], wait.as_ref()).is_err() {
            // A signal came, or the limit on descriptors was lowered. Carry on, but do not spin.
            std::thread::sleep(Duration::from_micros(100));
        }
        if !sources[0].revents().is_empty() {
            self.wakeup.clear();
        }
    }

    fn read_mads(&self, state: &mut State) {
        if !state.held_mads.is_empty() {
            return;
        }
        state.send_port.now = Instant::now();
        let sockets = self.sockets();
        for _ in 0..MAD_BATCH {
            let Some(arrival) = sockets.mads.receive(&mut state.buffer) else { break };
            self.deliver(state, &arrival, state.send_port.now);
        }
        state.ahead_of_mads = self.receive_buffer;
    }

    /// Hands the held MADs to the MAD port, once the data that came before them has been read.
    fn release_mads(&self, state: &mut State) {
        if state.backlog.is_some() && state.ahead_of_mads > 0 {
            return;
        }
        for mad in state.held_mads.drain(..) {
            if self.mads.len() < MAX_MADS_WAITING {
                self.mads.push(mad);
            } else {
                state.transport.counters.dropped_mad_overflow += 1;
            }
        }
    }

    fn drive(&self, state: &mut State) {
        self.read(state, Instant::now(), || false);
        self.answer(state);
    }

    /// Reads a batch of packets, and fires timers. A timer fires only once every packet that
    /// arrived before its deadline has been read, since the awaited ACK may be among them.
    fn read(&self, state: &mut State, now: Instant, is_enough: impl Fn() -> bool) {
        state.send_port.now = now;
        let (since, mut unread) = state.backlog.take().unwrap_or((now, self.receive_buffer));
        let sockets = self.sockets();
        let end = state.transport.counters.packets_received + BATCH as u64;
        let emptied = loop {
            let Some(arrival) = sockets.data.receive(&mut state.buffer) else { break true };
            for left in [&mut unread, &mut state.ahead_of_mads] {
                *left = left.saturating_sub(arrival.length + DATAGRAM_OVERHEAD);
            }
            self.deliver(state, &arrival, now);
            if state.transport.counters.packets_received >= end || is_enough() {
                break false;
            }
        };
        self.read_groups(state, now);
        if emptied {
            state.transport.expire(now);
        } else if unread == 0 {
            state.transport.expire(since);
            state.backlog = Some((now, self.receive_buffer));
        } else {
            state.backlog = Some((since, unread));
        }
    }

    fn read_groups(&self, state: &mut State, now: Instant) {
        for key in state.groups.readable() {
            for _ in 0..BATCH {
                let Some(arrival) = state.groups.socket(key).receive(&mut state.buffer) else {
                    break;
                };
                self.deliver(state, &arrival, now);
            }
        }
    }

    /// Parses and verifies each packet of an arrival, and passes it to QP1 or to the transport.
    fn deliver(&self, state: &mut State, arrival: &Arrival, now: Instant) {
        let State { transport, send_port, buffer, held_mads, .. } = state;
        let Arrival { from, to, length, segment, traffic_class, hop_limit } = *arrival;
        let is_for_group = to.ip().is_multicast();
        for (index, datagram) in batch::split(&buffer[..length], segment.map_or(length, Into::into))
        {
            let counters = &mut transport.counters;
            counters.packets_received += 1;
            let Some((header, data)) = Header::parse(datagram) else {
                counters.dropped_malformed += 1;
                continue;
            };
            if !icrc::verify(from, to, index, datagram) {
                counters.dropped_icrc += 1;
                continue;
            }
            send_port.on_packet_from(from.ip());
            if is_for_group && send_port.ignores_multicast_from(from.ip()) {
                continue;
            }
            if header.destination == Qpn::GENERAL_SERVICES && !is_for_group {
                held_mads.extend(qp1::parse_mad(arrival, &header, data, counters));
            } else if header.opcode.operation == Operation::Datagram || is_for_group {
                let (from, to, length) = (from.ip(), to.ip(), datagram.len());
                let ip = IpHeader { from, to, traffic_class, hop_limit, length };
                transport.receive_datagram(&ip, &header, data);
            } else {
                transport.receive(from.ip(), &header, data, now);
            }
        }
    }

    /// Sends the output that reading has caused. It reads the clock again, as reading may have
    /// taken a while.
    fn answer(&self, state: &mut State) {
        if state.transport.has_output() {
            self.transmit(state, Instant::now());
        } else {
            self.wake_thread_if_needed(state, false);
        }
    }

    /// Sends some of what is ready, and leaves the rest to the thread.
    pub fn transmit(&self, state: &mut State, now: Instant) {
        if state.transport.has_output() && !state.send_port.is_paused {
            state.transport.transmit(now, &mut state.send_port);
        }
        state.send_port.flush();
        self.wake_thread_if_needed(state, state.transport.has_output());
    }

    fn wake_thread_if_needed(&self, state: &mut State, has_output: bool) {
        let Thread::AsleepUntil(waking) = state.thread else { return };
        let too_late = |deadline| waking.is_none_or(|waking| deadline < waking);
        // While callers drive, they send the remaining output at their next poll. Only the thread
        // releases MADs, and a caller can read one if the network card's GRO has joined it to the
        // data before it.
        let has_work = has_output && !self.callers_drive() || !state.held_mads.is_empty();
        if has_work || state.deadline().is_some_and(too_late) {
            state.thread = Thread::Awake;
            self.wakeup.raise();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use ibcm_mad::port::{MadAddress, MadPort};
    use ibcm_mad::{AddressVector, GlobalRoute};

    use super::*;
    use crate::{Config, SoftDevice};

    #[test]
    fn a_mad_survives_a_full_data_buffer_and_waits_for_the_data_before_it() {
        const FLOOD: u64 = 1000;
        let config = Config::loopback().udp_port(14791).receive_buffer(212_992);
        let sender = SoftDevice::open(config.clone()).unwrap();
        // Its own thread is stopped, so that the test says when it reads.
        let device = SoftDevice::open(config).unwrap();
        let engine = &device.engine;
        engine.stop();
        let state = &mut *engine.lock();

        let flooder = UdpSocket::bind((sender.address(), 0)).unwrap();
        for _ in 0..FLOOD {
            flooder.send_to(&[0xff; 280], state.send_port.local).unwrap();
        }
        let global = Some(GlobalRoute { gid: device.address().into(), ..Default::default() });
        let vector = AddressVector { global, ..Default::default() };
        let peer = MadAddress { vector, qpn: Qpn::GENERAL_SERVICES, pkey_index: 0 };
        sender.send(&Envelope { peer, bytes: vec![7; 256] }).unwrap();
        let timeout = Timespec { tv_sec: 60, tv_nsec: 0 };
        let sockets = engine.sockets();
        let source = PollFd::new(&sockets.mads, PollFlags::IN);
        assert_eq!(poll(&mut [source], Some(&timeout)), Ok(1));

        engine.read_mads(state);
        while !state.held_mads.is_empty() {
            engine.drive(state);
            engine.release_mads(state);
        }
        assert_eq!(engine.mads.pop().unwrap().bytes, [7; 256]);
        let data_read = state.transport.counters.dropped_malformed;
        assert!((2 * BATCH as u64..FLOOD).contains(&data_read), "{data_read}");
    }
}
