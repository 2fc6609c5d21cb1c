//! Joins the transport to its sockets and the clock. Whoever holds the lock drives it: the engine
//! thread, or a caller that posts or polls.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcm_datapath::Incident;
use ibcm_mad::Qpn;
use ibcm_mad::port::Envelope;
use ibcm_process::{Mutex, MutexGuard, Private};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;

use super::datagram::{Arrival, Socket};
use super::groups::Groups;
use super::mailbox::{Bell, Mailbox};
use super::management;
use super::outlet::Outlet;
use crate::packet::{Header, LARGEST_PACKET, Operation};
use crate::transport::{Delivery, Transport};
use crate::{Config, icrc};

/// Datagrams that are read before answers go out.
const BATCH: usize = 32;
/// The least that the kernel charges a socket for a datagram, beyond its bytes.
const DATAGRAM_OVERHEAD: usize = 512;
const MAD_BATCH: usize = 256;
const MOST_MADS_WAITING: usize = 4096;
/// For a device whose incidents nobody reads.
const MOST_INCIDENTS_WAITING: usize = 65_536;

pub struct Sockets {
    pub data: Socket,
    /// Apart, so that no flood of data can crowd a MAD out.
    pub mads: Socket,
    /// The index of the interface that has their address.
    pub interface: u32,
}

pub struct Engine {
    /// Replaced only under the lock of the state.
    sockets: Mutex<Arc<Sockets>>,
    pub mads: Mailbox<Envelope>,
    pub incidents: Arc<Mailbox<(Qpn, Incident)>>,
    receive_buffer: usize,
    state: Mutex<State>,
    bell: Bell,
    any_group: Arc<Private<OwnedFd>>,
}

pub struct State {
    pub transport: Transport,
    pub outlet: Outlet,
    pub groups: Groups,
    /// One byte too long for any packet, so that a datagram that was cut short is refused.
    buffer: Box<[u8; LARGEST_PACKET + 1]>,
    /// Since when the socket has not been empty, and how much may be left from before then.
    backlog: Option<(Instant, usize)>,
    /// MADs wait for the data that came before them, or a disconnect could overtake the last ACK.
    held_mads: Vec<Envelope>,
    /// How much of that data may be left.
    ahead_of_mads: usize,
    thread: Thread,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Thread {
    Awake,
    AsleepUntil(Option<Instant>),
    Stopping,
}

impl Engine {
    pub fn new(sockets: Sockets, mtu: usize, config: &Config) -> io::Result<Self> {
        let socket = &sockets.data;
        let receive_buffer = sockopt::socket_recv_buffer_size(socket)?;
        // A peer's buffer is taken to be like ours, and a third of it is left for ACKs.
        // The kernel rounds a packet's memory up to a power of two.
        let window = receive_buffer * 2 / 3 / (2 * mtu + DATAGRAM_OVERHEAD);
        let seeds = StdRng::try_from_os_rng().map_err(io::Error::other)?;
        let mut state = State {
            transport: Transport::new(socket.local.ip(), window as u64, seeds),
            outlet: Outlet::new(socket.local, sockets.interface, config)?,
            groups: Groups::new(config.receive_buffer)?,
            buffer: Box::new([0; LARGEST_PACKET + 1]),
            backlog: None,
            held_mads: Vec::new(),
            ahead_of_mads: 0,
            thread: Thread::Awake,
        };
        let (mads, bell, incidents) = (Mailbox::new()?, Bell::new()?, Arc::new(Mailbox::new()?));
        let waiting = Arc::clone(&incidents);
        state.transport.report = Box::new(move |qpn, incident| {
            if waiting.len() < MOST_INCIDENTS_WAITING {
                waiting.push((qpn, incident));
            }
        });
        let sockets = Mutex::new(Arc::new(sockets));
        let any_group = Arc::clone(&state.groups.any);
        Ok(Self {
            sockets,
            mads,
            incidents,
            receive_buffer,
            state: Mutex::new(state),
            bell,
            any_group,
        })
    }

    pub fn sockets(&self) -> Arc<Sockets> {
        Arc::clone(&self.sockets.lock())
    }

    /// Gives up its address for that of `sockets`.
    pub fn move_to(&self, sockets: Sockets) -> io::Result<()> {
        let mut state = self.lock();
        state.outlet.move_to(sockets.data.local)?;
        *self.sockets.lock() = Arc::new(sockets);
        self.bell.ring();
        Ok(())
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Runs `act`, and sends what it has made ready.
    pub fn with<R>(&self, act: impl FnOnce(&mut State, Instant) -> R) -> R {
        let mut state = self.lock();
        let now = Instant::now();
        state.outlet.now = now;
        let result = act(&mut state, now);
        self.transmit(&mut state);
        result
    }

    /// Does a round of the engine's work, unless somebody else is at it.
    pub fn drive_if_free(&self) {
        if let Some(mut state) = self.state.try_lock() {
            self.drive(&mut state);
        }
    }

    /// The engine thread.
    pub fn run(&self) {
        let mut state = self.lock();
        while state.thread != Thread::Stopping {
            state.thread = Thread::Awake;
            self.read_mads(&mut state);
            self.drive(&mut state);
            self.release_mads(&mut state);
            if state.backlog.is_some() || state.transport.has_output() {
                MutexGuard::bump(&mut state);
            } else {
                let deadline = state.transport.deadline();
                state.thread = Thread::AsleepUntil(deadline);
                MutexGuard::unlocked(&mut state, || self.sleep(deadline));
            }
        }
    }

    pub fn stop(&self) {
        self.lock().thread = Thread::Stopping;
        self.bell.ring();
    }

    fn sleep(&self, deadline: Option<Instant>) {
        let wait = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let wait = wait.and_then(|wait| Timespec::try_from(wait).ok());
        let sockets = self.sockets();
        let mut sources =
            [sockets.data.as_fd(), self.bell.as_fd(), sockets.mads.as_fd(), self.any_group.as_fd()]
                .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        if poll(&mut sources, wait.as_ref()).is_err() {
            // A signal, or a limit that has been lowered: go on, but do not spin.
            std::thread::sleep(Duration::from_micros(100));
        }
        if !sources[1].revents().is_empty() {
            self.bell.silence();
        }
    }

    fn read_mads(&self, state: &mut State) {
        if !state.held_mads.is_empty() {
            return;
        }
        state.outlet.now = Instant::now();
        let sockets = self.sockets();
        for _ in 0..MAD_BATCH {
            let Some(arrival) = sockets.mads.receive(&mut *state.buffer) else { break };
            self.deliver(state, &arrival, state.outlet.now);
        }
        state.ahead_of_mads = self.receive_buffer;
    }

    fn release_mads(&self, state: &mut State) {
        if state.backlog.is_some() && state.ahead_of_mads > 0 {
            return;
        }
        for mad in state.held_mads.drain(..) {
            if self.mads.len() < MOST_MADS_WAITING {
                self.mads.push(mad);
            } else {
                state.transport.counters.dropped_mad_overflow += 1;
            }
        }
    }

    /// A timer fires only once everything that came before it was due has been read.
    fn drive(&self, state: &mut State) {
        let now = Instant::now();
        state.outlet.now = now;
        let (since, mut unread) = state.backlog.take().unwrap_or((now, self.receive_buffer));
        let sockets = self.sockets();
        let emptied = (0..BATCH).any(|_| {
            let Some(arrival) = sockets.data.receive(&mut *state.buffer) else { return true };
            for left in [&mut unread, &mut state.ahead_of_mads] {
                *left = left.saturating_sub(arrival.length + DATAGRAM_OVERHEAD);
            }
            self.deliver(state, &arrival, now);
            false
        });
        self.read_groups(state, now);
        if emptied {
            state.transport.expire(now);
        } else if unread == 0 {
            state.transport.expire(since);
            state.backlog = Some((now, self.receive_buffer));
        } else {
            state.backlog = Some((since, unread));
        }
        self.transmit(state);
    }

    fn read_groups(&self, state: &mut State, now: Instant) {
        for key in state.groups.readable() {
            for _ in 0..BATCH {
                let Some(arrival) = state.groups.socket(key).receive(&mut *state.buffer) else {
                    break;
                };
                self.deliver(state, &arrival, now);
            }
        }
    }

    fn deliver(&self, state: &mut State, arrival: &Arrival, now: Instant) {
        let datagram = &state.buffer[..arrival.length];
        let counters = &mut state.transport.counters;
        counters.packets_received += 1;
        let Some((header, data)) = Header::parse(datagram) else {
            counters.dropped_malformed += 1;
            return;
        };
        if !icrc::verify(arrival.from, arrival.to, datagram) {
            counters.dropped_icrc += 1;
            return;
        }
        state.outlet.heard_from(arrival.from.ip());
        let Arrival { from, to, length, traffic_class, hop_limit } = *arrival;
        let is_for_group = to.ip().is_multicast();
        // A sender cannot leave one member of a group out.
        if is_for_group && state.outlet.is_cut_off_from(from.ip()) {
            return;
        }
        if header.destination == Qpn::GENERAL_SERVICES && !is_for_group {
            state.held_mads.extend(management::unwrap(arrival, &header, data, counters));
        } else if header.opcode.operation == Operation::Datagram || is_for_group {
            let delivery =
                Delivery { from: from.ip(), to: to.ip(), traffic_class, hop_limit, length };
            state.transport.receive_datagram(&delivery, &header, data);
        } else {
            state.transport.receive(arrival.from.ip(), &header, data, now);
        }
    }

    /// Sends some of what is ready, and wakes the thread if it would be late for the rest.
    fn transmit(&self, state: &mut State) {
        if state.transport.has_output() {
            state.transport.transmit(Instant::now(), &mut state.outlet);
        }
        let Thread::AsleepUntil(waking) = state.thread else { return };
        let too_late = |deadline| waking.is_none_or(|waking| deadline < waking);
        if state.transport.has_output() || state.transport.deadline().is_some_and(too_late) {
            state.thread = Thread::Awake;
            self.bell.ring();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use ibcm_mad::port::{MadAddress, MadPort};
    use ibcm_mad::{AddressVector, GlobalRoute};

    use super::*;
    use crate::SoftDevice;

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

        let stranger = UdpSocket::bind((sender.address(), 0)).unwrap();
        for _ in 0..FLOOD {
            stranger.send_to(&[0xff; 280], state.outlet.local).unwrap();
        }
        let global = Some(GlobalRoute { gid: device.address().into(), ..Default::default() });
        let vector = AddressVector { global, ..Default::default() };
        let peer = MadAddress { vector, qpn: Qpn::GENERAL_SERVICES, pkey_index: 0 };
        sender.send(&Envelope { peer, bytes: vec![7; 256] }).unwrap();
        let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
        let sockets = engine.sockets();
        let source = PollFd::new(&sockets.mads, PollFlags::IN);
        assert_eq!(poll(&mut [source], Some(&patience)), Ok(1));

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
