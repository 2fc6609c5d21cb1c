//! The async datagram socket. It wraps the blocking socket, whose completion queue a driver task
//! polls. Workers make the address handles, as that is slow. `lookups` has the rest of its calls.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ibcm_datapath::{AddressHandle, Bell, Destination};
use ibcm_mad::{AddressVector, Qpn};
use ibcm_sys::{Cache, Mutex, workers};
use tokio::sync::Notify;

use super::driver::{Driven, Driver, until};
use super::pool::{self, DropOnWorker};
use super::support::{addresses, runtime};
use crate::datagram::first_with_params;
use crate::datagram::queues::{CACHED_ADDRESSES, Inner};
use crate::deadline::Deadline;
use crate::{Address, Error, Gid, Options, Peer, PortSpace, Result, Stack, ToAddresses, ToPeer};

/// On RoCE a handle holds the neighbour's MAC address, which may change.
const HANDLE_LIFETIME: Duration = Duration::from_secs(10);

/// A socket for unreliable datagrams, as [`crate::Datagram`] is, for any number of tasks.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> ibcm::Result<()> {
/// use ibcm::tokio::Datagram;
///
/// let stack = ibcm::Stack::on("soft")?;
/// let server = Datagram::bind(&stack, "0.0.0.0:7471").await?;
/// let client = Datagram::bind(&stack, "0.0.0.0:0").await?;
/// client.send_to(b"ping", server.reachable_address()).await?;
///
/// let mut bytes = vec![0; server.mtu()];
/// let (length, _sender) = server.recv_from(&mut bytes).await?;
/// assert_eq!(&bytes[..length], b"ping");
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// Each call fails as that of the same name on [`crate::Datagram`] does, or [for want of a
/// runtime](crate::tokio#errors).
pub struct Datagram {
    pub(super) socket: Arc<Driver<Socket>>,
    /// Lets one join at a time wait for its outcome.
    pub(super) joins: Arc<tokio::sync::Mutex<()>>,
}

type Handle = Arc<DropOnWorker<AddressHandle>>;
/// A peer's address, and the GID of ours that it wrote to.
type Way = (AddressVector, Option<Gid>);

pub(super) struct Socket {
    pub inner: crate::Datagram,
    handles: Mutex<Cache<Way, Handle>>,
    /// Each send's handle until it completes, so that no poll has to destroy one.
    in_flight: Mutex<VecDeque<(u64, Handle)>>,
    /// These two wake one waiter, which wakes the next if it leaves something.
    arrival: Notify,
    room: Notify,
}

impl Socket {
    fn wake_all(&self) {
        [&self.arrival, &self.room].into_iter().for_each(Notify::notify_waiters);
        let senders = self.inner.queues.queue_lock.lock().map(|mut it| it.sends.take_wakers());
        senders.into_iter().flatten().for_each(Waker::wake);
    }
}

impl Driven for Socket {
    fn bell(&self) -> &Bell {
        self.inner.queues.queue_lock.bell()
    }

    fn turn(this: &Arc<Driver<Self>>, arm: bool) -> Result<(bool, Deadline)> {
        let mut queues = this.inner.queues.queue_lock.lock()?;
        if arm {
            queues.completions.arm()?;
        }
        let has_completed = queues.drain();
        let mut in_flight = this.in_flight.lock();
        let before = in_flight.len();
        in_flight.retain(|&(number, _)| !queues.sends.has_completed(number));
        let (has_sent, has_received) = (in_flight.len() < before, !queues.inbox.is_empty());
        let (has_failed, woken) =
            (queues.failure.is_some(), std::mem::take(&mut queues.sends.woken));
        drop((in_flight, queues));
        woken.into_iter().for_each(Waker::wake);
        if has_sent {
            this.room.notify_one();
        }
        if has_received {
            this.arrival.notify_one();
        }
        if has_failed || this.inner.state.has_ended() {
            this.wake_all();
        }
        Ok((has_completed, Deadline::NEVER))
    }

    fn halt(this: &Arc<Driver<Self>>, _: Error) {
        this.wake_all();
    }
}

/// Forgets the outcome of a send, once nobody waits for it.
struct PendingCall<'a>(&'a Socket, u64);

impl Drop for PendingCall<'_> {
    fn drop(&mut self) {
        let _waker = self.0.inner.queues.queue_lock.lock().map(|mut it| it.sends.forget(self.1));
    }
}

impl Datagram {
    /// Takes an address as [`crate::Datagram::bind`] does.
    pub async fn bind(stack: &Stack, address: impl ToAddresses) -> Result<Self> {
        Self::bind_with(stack, address, &Options::default()).await
    }

    /// Takes an address, with options. Its private data goes with each lookup and each answer to
    /// one.
    pub async fn bind_with(
        stack: &Stack,
        address: impl ToAddresses,
        options: &Options,
    ) -> Result<Self> {
        let found = addresses(stack, &address);
        let (mut found, stack, options) = (found.await?, stack.clone(), options.clone());
        if options.port_space == Some(PortSpace::IpOverIb) {
            let (stack, options) = (stack.clone(), options.clone());
            let asked =
                pool::wait_for(&runtime()?, move || first_with_params(&stack, &found, &options));
            found = vec![asked.await?.into_inner()];
        }
        let bound = pool::bind(move || {
            let inner = crate::Datagram::bind_with(&stack, &found[..], &options)?;
            let handles = Mutex::new(Cache::new(CACHED_ADDRESSES));
            let (in_flight, arrival, room) = Default::default();
            Ok(Socket { inner, handles, in_flight, arrival, room })
        });
        let socket = Driver::start(bound.await?)?;
        Ok(Self { socket, joins: Arc::default() })
    }

    /// The address and port that it is bound to.
    pub fn local_address(&self) -> Address {
        self.socket.inner.local_address()
    }

    /// An address at which peers can look it up, even if it is bound to a wildcard.
    pub fn reachable_address(&self) -> Address {
        self.socket.inner.reachable_address()
    }

    /// The number of its queue pair.
    pub fn qpn(&self) -> Qpn {
        self.socket.inner.qpn()
    }

    /// The longest datagram on its port. A path or a group may allow less.
    pub fn mtu(&self) -> usize {
        self.socket.inner.mtu()
    }

    /// Sends one datagram to a [`peer`](Self::peer), and waits until it has left.
    pub async fn send_to(&self, bytes: &[u8], to: impl ToPeer) -> Result<()> {
        self.send(bytes, &self.peer(to).await?, None).await
    }

    /// Sends a datagram with immediate data.
    pub async fn send_to_with_immediate(
        &self,
        bytes: &[u8],
        to: impl ToPeer,
        immediate: u32,
    ) -> Result<()> {
        self.send(bytes, &self.peer(to).await?, Some(immediate)).await
    }

    /// Waits for a datagram, and gives its length and a peer to reply to. What does not fit in
    /// `into` is lost. Dropping the future loses nothing.
    pub async fn recv_from(&self, into: &mut [u8]) -> Result<(usize, Peer)> {
        let arrival = &self.socket.arrival;
        let received = self.wait(arrival, |queues| {
            let taken = queues.take(&self.socket.inner.state, into);
            if !queues.inbox.is_empty() {
                arrival.notify_one();
            }
            Ok(taken)
        });
        let (length, sender) =
            received.await.map_err(|error| error.during("receive on", self.local_address()))?;
        Ok((length, Peer::of_sender(sender, self.socket.inner.params.mtu)))
    }

    async fn send(&self, bytes: &[u8], to: &Peer, immediate: Option<u32>) -> Result<()> {
        let socket: &Socket = &self.socket;
        socket.inner.require_fit(bytes, to)?;
        let send = async {
            socket.inner.state.require_open()?;
            self.socket.require_running()?;
            let handle = self.handle(to).await?;
            let posted = self.wait(&socket.room, |queues| {
                let (qpn, qkey) = (to.qpn(), socket.inner.params.qkey);
                let to = Destination { handle: AddressHandle::clone(&handle), qpn, qkey };
                let posted = socket.inner.queues.post(queues, bytes, &to, immediate);
                if !matches!(posted, Ok(None)) {
                    socket.room.notify_one();
                }
                let keep =
                    |&number: &u64| socket.in_flight.lock().push_back((number, handle.clone()));
                Ok(posted?.inspect(keep))
            });
            let pending = PendingCall(socket, posted.await?);
            poll_fn(|context| {
                let waker = Some(context.waker());
                let sent =
                    self.attempt(|queues| Ok(queues.sends.take(pending.1, waker).transpose()?));
                sent.transpose().map_or(Poll::Pending, Poll::Ready)
            })
            .await
        };
        send.await.map_err(|error| error.during("send from", self.local_address()))
    }

    async fn handle(&self, to: &Peer) -> Result<Handle> {
        let way = (to.address, to.reached);
        if let Some(handle) = self.socket.handles.lock().get(Instant::now(), &way) {
            return Ok(handle.clone());
        }
        let (socket, peer) = (self.socket.clone(), to.clone());
        let make = move || {
            let inner = &socket.inner;
            Ok(inner
                .member
                .domain()?
                .address_handle(inner.params.port, &inner.address_of(&peer))?)
        };
        // A lookup has found its peer's link address, but a sender may never give its own.
        let made =
            if to.reached.is_some() { pool::wait_for(&runtime()?, make) } else { pool::run(make) };
        let handle = Arc::new(made.await?);
        self.socket.handles.lock().insert(way, handle.clone(), Instant::now() + HANDLE_LIFETIME);
        Ok(handle)
    }

    async fn wait<R>(
        &self,
        changed: &Notify,
        mut attempt: impl FnMut(&mut Inner) -> Result<Option<R>>,
    ) -> Result<R> {
        until(changed, || self.attempt(&mut attempt)).await
    }

    /// Gives `None` if it must wait, and an error if waiting would be in vain.
    fn attempt<R>(
        &self,
        attempt: impl FnOnce(&mut Inner) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        let inner = &self.socket.inner;
        let mut queues = inner.queues.queue_lock.lock()?;
        let outcome = attempt(&mut queues);
        if !matches!(outcome, Ok(Some(_))) {
            inner.state.require_open()?;
            self.socket.require_running()?;
            queues.failure.map_or(Ok(()), Err)?;
        }
        outcome
    }
}

impl Drop for Datagram {
    fn drop(&mut self) {
        // Its driver or a job may hold it for a while yet.
        let socket = self.socket.clone();
        workers::submit_in_order(move || socket.inner.unbind());
    }
}

impl fmt::Debug for Datagram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.inner.fmt(f)
    }
}
