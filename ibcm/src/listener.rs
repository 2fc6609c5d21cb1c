//! The server's side: from a port to a connection. A `Listener` is a listening ID with its own
//! event channel. Each REQ becomes a `Request`, which makes the queues and then accepts or rejects.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use ibcm_datapath::QpControl;
use ibcm_mad::Path;
use rustix::process::{Resource, getrlimit};

use crate::address::try_each;
use crate::cm::{EventChannel, EventKind, Id, IdState};
use crate::connection::Handshake;
use crate::deadline::Deadline;
use crate::{
    Address, ConnParams, Connection, Domain, Error, ErrorKind, IbAddress, Messages, Options,
    Pending, QueueSizes, Queues, Result, Stack, ToAddresses,
};

/// Takes requests on an address and port. Dropping it refuses those that are unread, and leaves
/// its connections open.
///
/// On a wildcard it takes devices and addresses as they come. On one address, a wait for a request
/// fails once with [`ErrorKind::AddressChanged`] when that is removed or its bond fails over, and
/// for good with [`ErrorKind::DeviceRemoved`].
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// let stack = ibcm::Stack::on("soft")?;
/// let listener = stack.listen("0.0.0.0:0")?;
/// let address = listener.addresses()[0];
/// let server = std::thread::spawn(move || -> ibcm::Result<()> {
///     let connection = listener.accept()?;
///     while let Some(message) = connection.recv()? {
///         connection.send(&message)?;
///     }
///     Ok(())
/// });
///
/// let client = stack.connect(address)?;
/// client.send(b"echo")?;
/// assert_eq!(client.recv()?.unwrap(), b"echo");
/// # drop(client);
/// # let _ = server.join();
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Listener {
    id: Id,
    pub(crate) channel: EventChannel,
    address: Address,
    options: Options,
}

/// A client's request for a connection (a REQ). It may be answered on any thread, and dropping it
/// refuses it.
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// let stack = ibcm::Stack::on("soft")?;
/// let listener = stack.listen("0.0.0.0:0")?;
/// let address = listener.addresses()[0];
/// let options = ibcm::Options::new().private_data(b"v1");
/// let client = std::thread::spawn(move || stack.connect_with(address, &options));
///
/// let request = listener.next_request()?;
/// assert!(request.private_data().starts_with(b"v1"));
/// request.reject(b"use v2")?;
///
/// let error = client.join().unwrap().unwrap_err();
/// assert!(error.rejection().unwrap().private_data.starts_with(b"use v2"));
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Request {
    pub(crate) handshake: Box<Handshake>,
    params: ConnParams,
}

impl Stack {
    /// Listens with the default options. `0.0.0.0` takes IPv4 on every usable port, `[::]` both
    /// families, `[gid:::]` AF_IB and IP alike, and port 0 picks a free one.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::AddressInUse`] if the port is taken, [`ErrorKind::NoGid`] if no RDMA port has
    /// the address, and [`ErrorKind::DeviceBusy`] or [`ErrorKind::PermissionDenied`] if the port's
    /// CM class cannot be claimed. A name fails as in [`ToAddresses::to_addresses`].
    #[doc(alias("rdma_listen", "rdma_bind_addr", "rdma_create_ep"))]
    pub fn listen(&self, address: impl ToAddresses) -> Result<Listener> {
        self.listen_with(address, &Options::default())
    }

    /// Listens, with options for the listener and for each of its connections.
    ///
    /// It fails as [`listen`](Self::listen) does, or with [`ErrorKind::InvalidInput`] if an option
    /// is out of range.
    pub fn listen_with(&self, address: impl ToAddresses, options: &Options) -> Result<Listener> {
        try_each(self, address, |address| {
            let channel = self.event_channel();
            let id = options.create_id(self, Some(channel.queue().key))?;
            self.runtime().lock().ids.count_unconfirmed(id.key())?;
            id.bind(address)
                .and_then(|()| id.listen(affordable(options.backlog)))
                .map_err(|error| error.during("listen on", address))?;
            let address = id.local_address().ok_or_else(Error::stopped)?;
            Ok(Listener { id, channel, address, options: options.clone() })
        })
    }
}

impl Listener {
    /// The address and port that it listens on.
    pub fn local_address(&self) -> Address {
        self.address
    }

    /// Where peers can reach it now: for a wildcard, each address of the stack that it covers.
    pub fn addresses(&self) -> Vec<Address> {
        let stack = self.id.stack();
        let all: Vec<Address> = match self.address {
            _ if !self.address.is_wildcard() => vec![self.address],
            Address::Ip(any) => {
                stack.addresses().into_iter().map(|ip| (ip, any.port()).into()).collect()
            }
            Address::Ib(any) => {
                let usable = stack.ports().into_iter().filter(|port| port.obstacle.is_none());
                usable
                    .flat_map(|port| port.gids)
                    .map(|entry| IbAddress { gid: entry.gid, ..any }.into())
                    .collect()
            }
        };
        let binding = stack.runtime().lock().ids.binding(self.id.key());
        all.into_iter().filter(|address| binding.is_some_and(|ours| ours.covers(address))).collect()
    }

    /// For poll, epoll or mio: it is readable while a request waits, or once the stack has stopped.
    ///
    /// It fails as [`EventChannel::descriptor`] does.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.channel.descriptor()
    }

    /// Waits for a request and [accepts](Request::accept) it, passing over those that were given
    /// up.
    ///
    /// It fails as [`next_request`](Self::next_request) and [`Request::accept`] do, except that no
    /// client's failure ends the wait.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self) -> Result<Connection> {
        self.accept_timeout(Duration::MAX)
    }

    /// Accepts a request, or fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn accept_timeout(&self, timeout: Duration) -> Result<Connection> {
        self.first_accepted(timeout, Request::accept)
    }

    /// Accepts a request if one waits, or fails with [`ErrorKind::WouldBlock`].
    pub fn try_accept(&self) -> Result<Connection> {
        self.accept_timeout(Duration::ZERO).map_err(Error::of_try)
    }

    /// Takes a request if one waits, or fails with [`ErrorKind::WouldBlock`].
    pub fn try_next_request(&self) -> Result<Request> {
        self.next_request_timeout(Duration::ZERO).map_err(Error::of_try)
    }

    /// Waits for a request, so that you can look at it before you answer.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::AddressChanged`] or [`ErrorKind::DeviceRemoved`] as described for the
    /// [`Listener`], and [`ErrorKind::Stopped`] after a shutdown.
    #[doc(alias = "rdma_get_request")]
    pub fn next_request(&self) -> Result<Request> {
        self.next_request_timeout(Duration::MAX)
    }

    /// Waits for a request, or fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn next_request_timeout(&self, timeout: Duration) -> Result<Request> {
        let deadline = Deadline::after(timeout);
        let next = || loop {
            // Once the device has gone we must not wait: its one event may have been taken.
            let is_removed = self.is_removed();
            let event = self.channel.queue().next_by(if is_removed {
                Deadline::after(Duration::ZERO)
            } else {
                deadline
            })?;
            let kind = match event {
                // This is a later event of a request that another thread has just taken. That
                // thread learns of it when it answers the request.
                Some(event) if event.id != self.id.key() => continue,
                Some(event) => event.kind,
                None if is_removed => EventKind::DeviceRemoval,
                None => return Err(Error::late()),
            };
            if let EventKind::ConnectRequest(id, params) = kind.into_result()?
                && let Some(begun) = ignore_peer_errors(Handshake::new(id, &self.options))
            {
                return Ok(Request { handshake: begun?, params });
            }
        };
        next().map_err(|error: Error| error.during("accept on", self.address))
    }

    /// Frees the port now, whoever still has the listener.
    #[cfg(feature = "tokio")]
    pub(crate) fn unbind(&self) {
        self.id.destroy();
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.id.state() == IdState::Removed
    }

    pub(crate) fn first_accepted<T>(
        &self,
        timeout: Duration,
        accept: impl Fn(Request) -> Result<T>,
    ) -> Result<T> {
        let deadline = Deadline::after(timeout);
        loop {
            let outcome = accept(self.next_request_timeout(deadline.left())?);
            if let Some(outcome) = ignore_peer_errors(outcome) {
                return outcome;
            }
        }
    }
}

/// Logs and drops a failure to accept one client, which is no reason for a server to stop. That
/// includes a removed device: if it is the listener's own, the next wait reports it.
pub(crate) fn ignore_peer_errors<T>(outcome: Result<T>) -> Option<Result<T>> {
    use ErrorKind::{Closed, DeviceRemoved, Protocol, WrongState};
    match outcome {
        Err(error) if matches!(error.kind(), Closed | DeviceRemoved | Protocol | WrongState) => {
            tracing::info!("{error}");
            None
        }
        outcome => Some(outcome),
    }
}

impl Request {
    /// The client's address and port.
    pub fn peer_address(&self) -> Address {
        self.handshake.peer
    }

    /// The address and port that the client asked for.
    pub fn local_address(&self) -> Address {
        self.handshake.local
    }

    /// The client's 56 bytes, or at an AF_IB listener all 92, with any IP header. A REQ carries no
    /// length for them, so they are padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.params.private_data
    }

    /// The client's parameters, such as its queue pair number and read depths.
    #[doc(alias = "rdma_conn_param")]
    pub fn terms(&self) -> &ConnParams {
        &self.params
    }

    /// The path back to the client.
    pub fn path(&self) -> Path {
        self.handshake.path
    }

    /// The connection's own domain, for its buffers and queues. No other peer can reach what is
    /// exposed there. With [`Options::shared_domain`] it is the device's shared one.
    pub fn domain(&self) -> &Domain {
        self.handshake.domain()
    }

    /// Answers with these options in place of the listener's.
    ///
    /// It fails with [`ErrorKind::InvalidInput`] if an option is out of range, and the request is
    /// then refused.
    pub fn options(mut self, options: &Options) -> Result<Self> {
        self.handshake.set_options(options).map(|()| self)
    }

    /// Refuses, with at most 148 bytes for the client's application.
    ///
    /// It fails with [`ErrorKind::InvalidInput`] if there are more. A client that has given up is
    /// no error.
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        match self.handshake.id.reject(private_data) {
            Err(error) if error.kind() != ErrorKind::Closed => {
                Err(error.during("reject", self.handshake.peer))
            }
            _ => Ok(()),
        }
    }

    /// Accepts, for messages by copy. It does not wait for the client to confirm, so that a silent
    /// one delays nobody: the connection's first call does.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Closed`] if the client has given up, [`ErrorKind::InvalidInput`] if an option
    /// is past the device's limits, and [`ErrorKind::OutOfResources`] if the queues or their
    /// buffers cannot be made.
    #[doc(alias = "rdma_accept")]
    pub fn accept(mut self) -> Result<Connection> {
        let queues = Messages::new(&mut self.handshake).map_err(|error| self.failed(error))?;
        Pending::new(self, queues).accept_unconfirmed()
    }

    /// Makes queues for your own buffers, with tags of type `T`. Post receives, then accept.
    /// They are in a domain of their own, unless the program shares one: see [`Stack::domain`].
    ///
    /// It fails as [`accept`](Self::accept) does, or with [`ErrorKind::InvalidInput`] if the device
    /// does not allow `sizes`.
    #[doc(alias = "rdma_create_qp")]
    pub fn prepare<T: Send + 'static>(
        mut self,
        sizes: &QueueSizes,
    ) -> Result<Pending<Self, Queues<T>>> {
        let queues =
            Queues::new(&mut self.handshake, sizes, true).map_err(|error| self.failed(error))?;
        Ok(Pending::new(self, queues))
    }

    /// Takes a new queue pair of your own making, and moves it to INIT. Post receives, then accept.
    ///
    /// It fails with [`ErrorKind::InvalidInput`] if the queue pair is of another device or is not
    /// RC.
    pub fn adopt(mut self, queue_pair: QpControl) -> Result<Pending<Self, ()>> {
        self.handshake.adopt(queue_pair).map_err(|error| self.failed(error))?;
        Ok(Pending::new(self, ()))
    }

    pub(crate) fn failed(&self, error: Error) -> Error {
        error.during("accept from", self.handshake.peer)
    }
}

impl<Q> Pending<Request, Q> {
    /// The bytes for the client's application, at most 196, in place of the options'.
    pub fn private_data(mut self, bytes: &[u8]) -> Self {
        self.side.handshake.options.private_data = bytes.to_vec();
        self
    }

    /// Accepts, and waits for the client to confirm.
    ///
    /// It fails as [`accept_unconfirmed`](Self::accept_unconfirmed) and
    /// [`Connection::wait_confirmed`] do.
    #[doc(alias = "rdma_accept")]
    pub fn accept(self) -> Result<Connection<Q>> {
        let connection = self.accept_unconfirmed()?;
        connection.wait_confirmed()?;
        Ok(connection)
    }

    /// Accepts, and returns at once. Until a message has come or [`Connection::wait_confirmed`] has
    /// returned, the client may not be ready, and what is sent to it then costs an ACK timeout.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Closed`] if the client has given up, and [`ErrorKind::InvalidInput`] if the
    /// private data or a read depth is past its limit.
    pub fn accept_unconfirmed(self) -> Result<Connection<Q>> {
        let Request { handshake, params } = self.side;
        let (peer, parameters) = (handshake.peer, handshake.parameters(Some(&params)));
        let accepted = handshake.open(params, false).and_then(|control| {
            let connection = Connection { control, queues: self.queues };
            let id = &connection.control.id;
            id.runtime().accept(id.key(), &parameters).map(|()| connection)
        });
        accepted.map_err(|error| error.during("accept from", peer))
    }

    /// Refuses after all, with at most 148 bytes for the client's application.
    ///
    /// It fails as [`Request::reject`] does.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.side.reject(private_data)
    }
}

/// Lowers a backlog to what the limit on descriptors allows. An accepted but unconfirmed request
/// takes two descriptors, so a full backlog leaves half of them to the rest of the program.
fn affordable(backlog: usize) -> usize {
    let most = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize / 4);
    if backlog == 0 { most } else { backlog.min(most) }
}
