//! The queues between a port and the simulator, and the thread that keeps them moving.
//!
//! ibsim stops for everybody while one client's socket is full, so the thread always reads,
//! whatever the port's user does.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use ibcm_sys::{Mutex, Private, Wakeup};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromZeros, IntoBytes};

use super::packet::{NODE_INFO, Packet};
use super::sa_throttle::SaThrottle;

/// The most packets that wait in each direction.
const MAX_QUEUED: usize = 16_384;
const BATCH: usize = 64;
/// How long a closing port waits for the simulator to take what is queued.
const LINGER: Duration = Duration::from_secs(2);

pub struct Worker {
    socket: Private<UnixDatagram>,
    /// Readable while MADs wait to be taken.
    pub arrived: Wakeup,
    wake: Wakeup,
    queues: Mutex<Queues>,
}

#[derive(Default)]
struct Queues {
    incoming: VecDeque<Packet>,
    outgoing: VecDeque<Packet>,
    throttle: SaThrottle,
    overflows: u64,
    closing_by: Option<Instant>,
}

impl Queues {
    fn is_idle(&self) -> bool {
        self.outgoing.is_empty() && self.throttle.held.is_empty()
    }
}

impl Worker {
    /// A worker for a socket that must be non-blocking.
    pub fn new(socket: &UnixDatagram) -> io::Result<Self> {
        let socket = Private::open(|| socket.try_clone())?;
        Ok(Self { socket, arrived: Wakeup::new()?, wake: Wakeup::new()?, queues: Mutex::default() })
    }

    pub fn overflows(&self) -> u64 {
        self.queues.lock().overflows
    }

    /// Queues a packet, and writes what fits. If the queue is full, the packet is lost with no
    /// error.
    pub fn send(&self, packet: Packet) -> io::Result<()> {
        let mut queues = self.queues.lock();
        if queues.outgoing.len() + queues.throttle.held.len() >= MAX_QUEUED {
            queues.overflows += 1;
            return Ok(());
        }
        let was_idle = queues.is_idle();
        if packet.is_sa() && !packet.is_response() {
            queues.throttle.held.push_back(packet);
        } else {
            queues.outgoing.push_back(packet);
        }
        // With more queued, the thread is already waiting for room or for an answer.
        let can_write = was_idle || queues.outgoing.len() == 1;
        let result = if can_write { self.write(&mut queues) } else { Ok(()) };
        if can_write && !queues.is_idle() {
            self.wake.raise();
        }
        result
    }

    pub fn take(&self) -> Option<Packet> {
        let mut queues = self.queues.lock();
        let packet = queues.incoming.pop_front()?;
        if queues.incoming.is_empty() {
            self.arrived.clear();
        }
        Some(packet)
    }

    /// Ends [`run`](Self::run) once the simulator has read everything, which its answer to one last
    /// packet shows. The simulator would discard the unread packets of a client that has left.
    pub fn finish(&self) {
        let mut queues = self.queues.lock();
        queues.throttle.held.push_back(Packet::local_get(NODE_INFO));
        queues.closing_by = Some(Instant::now() + LINGER);
        self.wake.raise();
    }

    pub fn run(&self) {
        loop {
            let mut queues = self.queues.lock();
            let is_gone = self.write(&mut queues).is_err();
            if queues.closing_by.is_some_and(|end| is_gone || end <= Instant::now()) {
                return;
            }
            let is_backed_up = !queues.outgoing.is_empty();
            let next_query = queues.throttle.deadline().filter(|_| !is_backed_up);
            let deadline = queues.closing_by.into_iter().chain(next_query).min();
            drop(queues);
            let left = deadline.map(|end| end.saturating_duration_since(Instant::now()));
            let room = if is_backed_up { PollFlags::OUT } else { PollFlags::empty() };
            let mut sources = [
                PollFd::new(&self.socket, PollFlags::IN | room),
                PollFd::new(&self.wake, PollFlags::IN),
            ];
            let wait = left.and_then(|left| Timespec::try_from(left).ok());
            if poll(&mut sources, wait.as_ref()).is_err() {
                // A signal, or a limit that has been lowered: go on, but do not spin.
                std::thread::sleep(Duration::from_micros(100));
            }
            self.wake.clear();
            let mut packet = Packet::new_zeroed();
            for _ in 0..BATCH {
                match self.socket.recv(packet.as_mut_bytes()) {
                    Ok(length) if length != size_of::<Packet>() => {}
                    Ok(_) if !packet.ends_local_get(NODE_INFO) => self.dispatch(packet),
                    Ok(_) if self.queues.lock().closing_by.is_some() => return,
                    Ok(_) => {}
                    Err(_) => break,
                }
            }
        }
    }

    /// Sends what fits. An error means that the simulator is gone.
    fn write(&self, queues: &mut Queues) -> io::Result<()> {
        let mut result = Ok(());
        while let Some(packet) =
            queues.outgoing.pop_front().or_else(|| queues.throttle.release(Instant::now()))
        {
            match self.socket.send(packet.bytes()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    queues.outgoing.push_front(packet);
                    break;
                }
                sent => result = sent.map(drop),
            }
        }
        result
    }

    fn dispatch(&self, packet: Packet) {
        if packet.is_sa() && (packet.is_response() || packet.was_returned()) {
            self.queues.lock().throttle.complete(packet.transaction());
        }
        if packet.was_returned() {
            return;
        }
        if packet.is_smp_request() {
            if let Some(refusal) = packet.refusal() {
                // The simulator may be gone.
                let _ = self.send(refusal);
            }
            return;
        }
        let mut queues = self.queues.lock();
        if queues.incoming.is_empty() {
            self.arrived.raise();
        }
        if queues.incoming.len() < MAX_QUEUED {
            queues.incoming.push_back(packet);
        } else {
            queues.overflows += 1;
        }
    }
}
