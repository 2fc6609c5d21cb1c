//! A byte stream over a connection: the one part of ibcm with a framing of its own.

mod flow;

use std::time::Duration;
use std::{fmt, io};

pub(crate) use flow::Flow;
use flow::foreign;
use ibcm_datapath::QueuePair;
use ibcm_mad::cm::IpHeader;
use ibcm_sys::Mutex;

use crate::connection::{Handshake, Shared};
use crate::deadline::Deadline;
use crate::{
    Address, Connection, Error, ErrorKind, Listener, Options, Pending, Request, Result, Stack,
    ToAddresses,
};

/// Both ends put this in their private data. By AF_IB, zeros stand for the IP header before it.
const HELLO: &[u8] = b"ibcm stream 1\n";
/// How long a drop waits for what was written to reach the peer's device.
pub(crate) const LINGER: Duration = Duration::from_secs(5);

/// A reliable stream of bytes in both directions, with flow control, in constant memory.
///
/// `&Stream` reads and writes too, so one thread can do each. At least 256 KiB can be unread
/// before a write waits. Small writes may be gathered, and then leave within 20 ms.
///
/// Dropping it ends the writing half and waits up to 5 s for that to reach the peer, unless the
/// thread is panicking. Only [`finish`](Self::finish) tells whether the peer has read everything.
pub struct Stream {
    connection: Connection<Shared<Flow>>,
    timeout: Mutex<Duration>,
}

impl Stack {
    /// Opens a byte stream to a listener that [accepts one](Listener::accept_stream).
    /// The options' private data and message settings do not apply.
    pub fn connect_stream(&self, peer: impl ToAddresses, options: &Options) -> Result<Stream> {
        require_hello(self.dial(peer, options, prepare)?).map(Stream::new)
    }
}

/// Makes a client's queues.
pub(crate) fn prepare(handshake: &mut Handshake) -> Result<Shared<Flow>> {
    let header = if handshake.peer.ip().is_some() { &[][..] } else { &[0; IpHeader::SIZE] };
    handshake.options.private_data = [header, HELLO].concat();
    Flow::open(handshake)
}

pub(crate) fn require_hello<Q>(connection: Connection<Q>) -> Result<Connection<Q>> {
    if !connection.private_data().starts_with(HELLO) {
        let error = foreign("the server speaks another protocol");
        return Err(error.during("connect to", connection.peer_address()));
    }
    Ok(connection)
}

/// Words an error for a reader or writer, to whom an end of the connection is no orderly one.
pub(crate) fn cut_short(error: Error, step: &'static str, peer: Address) -> Error {
    let early = "the connection was closed before the stream's end";
    let is_early = error.kind() == ErrorKind::Closed;
    if is_early { Error::new(ErrorKind::Closed, early) } else { error }.during(step, peer)
}

impl Listener {
    /// Waits for a client that asks for a byte stream, and refuses any others meanwhile.
    pub fn accept_stream(&self) -> Result<Stream> {
        self.accept_stream_timeout(Duration::MAX)
    }

    /// Accepts a stream, or fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn accept_stream_timeout(&self, timeout: Duration) -> Result<Stream> {
        self.first_accepted(timeout, Request::accept_stream)
    }
}

impl Request {
    /// Accepts a request for a byte stream, or refuses any other with [`ErrorKind::Protocol`].
    pub fn accept_stream(self) -> Result<Stream> {
        self.accept_flow().map(Stream::new)
    }

    pub(crate) fn accept_flow(mut self) -> Result<Connection<Shared<Flow>>> {
        let header = self.local_address().ip().map_or(IpHeader::SIZE, |_| 0);
        if !self.private_data()[header..].starts_with(HELLO) {
            let error = self.failed(foreign("the client speaks another protocol"));
            self.reject(HELLO)?;
            return Err(error);
        }
        let flow = Flow::open(&mut self.handshake).map_err(|error| self.failed(error))?;
        Pending::new(self, flow).private_data(HELLO).accept_unconfirmed()
    }
}

impl Stream {
    fn new(connection: Connection<Shared<Flow>>) -> Self {
        let control = &connection.control;
        connection.queues.serve_between_calls(&control.state);
        control.id.runtime().catch_up_soon(control.id.key());
        Self { connection, timeout: Mutex::new(Duration::MAX) }
    }

    /// Our address and port.
    pub fn local_address(&self) -> Address {
        self.connection.local_address()
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> Address {
        self.connection.peer_address()
    }

    /// How long each later call may wait before it fails as timed out. At first there is no limit.
    pub fn set_timeout(&self, timeout: Duration) {
        *self.timeout.lock() = timeout;
    }

    /// Ends the writing half, and waits until the peer's device has all that was written and the
    /// end of file. Reading goes on.
    pub fn shutdown_write(&self) -> Result<()> {
        self.connection.queues.change(Flow::end);
        self.wait("write to", |flow, _, _| Ok(flow.has_delivered_end().then_some(())))
    }

    /// Ends the writing half, and waits until the peer's application has read up to that end.
    pub fn finish(&self) -> Result<()> {
        self.connection.queues.change(Flow::end);
        self.wait("write to", |flow, _, _| {
            flow.reach_end();
            Ok(flow.peer_has_read_all().then_some(()))
        })
    }

    /// Waits until some thread has ended the writing half, and the peer's application has read up
    /// to that end.
    pub fn wait_all_read(&self) -> Result<()> {
        self.wait("write to", |flow, _, _| Ok(flow.peer_has_read_all().then_some(())))
    }

    /// What dropping it does, but with the outcome.
    pub fn close(&self) -> Result<()> {
        self.connection.queues.change(Flow::end);
        let settled = self.wait_by(Deadline::after(LINGER), |flow, _, _| {
            flow.reach_end();
            Ok(flow.is_settled().then_some(()))
        });
        self.abort();
        settled.map_err(|error| error.during("disconnect from", self.peer_address()))
    }

    /// Ends both halves at once. The peer gets an error in place of end of file, so that it cannot
    /// take a part for the whole.
    pub fn abort(&self) {
        self.connection.disconnect();
    }

    /// Waits until `attempt` gives something, and keeps up the control messages meanwhile.
    fn wait<R>(
        &self,
        step: &'static str,
        attempt: impl FnMut(&mut Flow, &mut QueuePair<()>, bool) -> Result<Option<R>>,
    ) -> Result<R> {
        let deadline = Deadline::after(*self.timeout.lock());
        self.wait_by(deadline, attempt).map_err(|error| cut_short(error, step, self.peer_address()))
    }

    fn wait_by<R>(
        &self,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut Flow, &mut QueuePair<()>, bool) -> Result<Option<R>>,
    ) -> Result<R> {
        self.connection.queues.wait(&self.connection.control, deadline, |view| {
            view.protocol.with_control(view.queue_pair, view.can_send, &mut attempt)
        })
    }
}

impl io::Read for &Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        Ok(self.wait("read from", |flow, queue_pair, can_send| {
            flow.read(into, queue_pair, can_send)
        })?)
    }
}

impl io::Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.is_empty() {
            return Ok(0);
        }
        Ok(self.wait("write to", |flow, queue_pair, can_send| {
            flow.write(bytes, queue_pair, can_send)
        })?)
    }

    /// Waits until the peer's device has all that was written.
    fn flush(&mut self) -> io::Result<()> {
        Ok(self.wait("write to", Flow::flush)?)
    }
}

impl io::Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self).read(into)
    }
}

impl io::Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        (&*self).flush()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // There is nobody to tell of a failure.
            let _ = self.close();
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.connection).finish()
    }
}
