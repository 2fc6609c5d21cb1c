//! The byte stream whose calls block. Each call hands `Flow` an attempt, and repeats it in
//! `Shared::wait` until it succeeds or its timeout comes.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::time::Duration;

use ibcm_datapath::QueuePair;
use ibcm_sys::Mutex;

use super::{Flow, LINGER, cut_short, lingered_in_vain};
use crate::connection::Shared;
use crate::deadline::Deadline;
use crate::{Address, Connection, Error, Result};

/// A reliable stream of bytes in both directions, with flow control, as a `TcpStream` is.
///
/// `&Stream` reads and writes too, so one thread can do each. At least 256 KiB can be unread
/// before a write waits. Small writes may be gathered, and then leave within 20 ms. It locks
/// 112 KiB of memory, and 1.2 MiB while it is busy both ways.
///
/// Dropping it ends the writing half and waits up to 5 s for that to reach the peer, unless the
/// thread is panicking. Only [`finish`](Self::finish) tells whether the peer has read everything.
///
/// ```
/// # fn main() -> std::io::Result<()> {
/// use std::io::{Read, Write};
///
/// let stack = ibcm::Stack::on("soft")?;
/// let listener = stack.listen("0.0.0.0:0")?;
/// let address = listener.addresses()[0];
/// let server = std::thread::spawn(move || -> std::io::Result<String> {
///     let mut text = String::new();
///     listener.accept_stream()?.read_to_string(&mut text)?;
///     Ok(text)
/// });
///
/// let mut stream = stack.connect_stream(address, &ibcm::Options::new())?;
/// stream.write_all(b"hello")?;
/// stream.shutdown_write()?;
/// assert_eq!(server.join().unwrap()?, "hello");
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// Reads and writes give an `io::Error`, which converts back to an [`Error`]. Its kind is
/// `ConnectionReset` if the connection was closed before the end of file, `TimedOut` after a
/// timeout or if the peer is dead, `BrokenPipe` for a write after a shutdown, and `InvalidData` if
/// the peer breaks the stream's protocol.
#[doc(alias = "rsocket")]
pub struct Stream {
    pub(super) connection: Connection<Shared<Flow>>,
    read_timeout: Mutex<Option<Duration>>,
    write_timeout: Mutex<Option<Duration>>,
}

impl Stream {
    pub(super) fn new(connection: Connection<Shared<Flow>>) -> Self {
        let control = &connection.control;
        connection.queues.serve_between_calls(&control.state);
        control.id.runtime().catch_up_soon(control.id.key());
        Self { connection, read_timeout: Mutex::default(), write_timeout: Mutex::default() }
    }

    /// Our address and port.
    pub fn local_address(&self) -> Address {
        self.connection.local_address()
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> Address {
        self.connection.peer_address()
    }

    /// Sets both timeouts.
    pub fn set_timeout(&self, timeout: Duration) {
        (*self.read_timeout.lock(), *self.write_timeout.lock()) = (Some(timeout), Some(timeout));
    }

    /// How long each later read or peek may wait before it fails as timed out. At first there is no
    /// limit. It never fails, and has the signature of `TcpStream`'s.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        *self.read_timeout.lock() = timeout;
        Ok(())
    }

    /// How long each later write, flush, shutdown or finish may wait before it fails as timed out.
    /// At first there is no limit. It never fails, and has the signature of `TcpStream`'s.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        *self.write_timeout.lock() = timeout;
        Ok(())
    }

    /// What [`set_read_timeout`](Self::set_read_timeout) has set. It never fails.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(*self.read_timeout.lock())
    }

    /// What [`set_write_timeout`](Self::set_write_timeout) has set. It never fails.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(*self.write_timeout.lock())
    }

    /// Waits and fails as a read does, and copies bytes that the next read gives again.
    pub fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        Ok(self.receive(&mut [IoSliceMut::new(into)], true, deadline(&self.read_timeout))?)
    }

    /// Reads what has come, or fails with `WouldBlock`.
    pub fn try_read(&self, into: &mut [u8]) -> io::Result<usize> {
        let now = Deadline::after(Duration::ZERO);
        Ok(self.receive(&mut [IoSliceMut::new(into)], false, now).map_err(Error::of_try)?)
    }

    /// Writes what there is room for, or fails with `WouldBlock`.
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        let now = Deadline::after(Duration::ZERO);
        Ok(self.send(&[IoSlice::new(bytes)], now).map_err(Error::of_try)?)
    }

    /// Ends the writing half, and waits until the peer's device has all that was written and the
    /// end of file. Reading goes on. A peer that has closed the stream needs no end of file.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut) after the write timeout,
    /// [`Closed`](crate::ErrorKind::Closed) if the connection was closed too early, and
    /// [`Transfer`](crate::ErrorKind::Transfer) if it has failed.
    pub fn shutdown_write(&self) -> Result<()> {
        self.connection.queues.change(Flow::end);
        let ended = self.wait_as_writer(|flow, _, _| Ok(flow.has_delivered_end().then_some(())));
        self.connection.queues.excuse(ended)
    }

    /// Ends the writing half, and waits until the peer's application has read up to that end.
    ///
    /// It fails as [`shutdown_write`](Self::shutdown_write) does.
    pub fn finish(&self) -> Result<()> {
        self.connection.queues.change(Flow::end);
        self.wait_as_writer(|flow, _, _| {
            flow.reach_end();
            Ok(flow.peer_has_read_all().then_some(()))
        })
    }

    /// Waits until some thread has ended the writing half, and the peer's application has read up
    /// to that end.
    ///
    /// It fails as [`shutdown_write`](Self::shutdown_write) does.
    pub fn wait_all_read(&self) -> Result<()> {
        self.wait_as_writer(|flow, _, _| Ok(flow.peer_has_read_all().then_some(())))
    }

    /// Closes the stream as dropping it does, and gives the outcome.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if the peer's device has not taken everything
    /// within 5 s, [`Closed`](crate::ErrorKind::Closed) if the connection was closed too early, and
    /// [`Transfer`](crate::ErrorKind::Transfer) if it has failed.
    pub fn close(&self) -> Result<()> {
        self.connection.queues.change(Flow::end);
        let settled = self.wait(Deadline::after(LINGER), |flow, _, _| {
            flow.reach_end();
            Ok(flow.is_settled().then_some(()))
        });
        let settled = self.connection.queues.excuse(settled);
        self.connection.disconnect();
        settled
            .map_err(|error| if error.is_late() { lingered_in_vain() } else { error })
            .map_err(|error| error.during("disconnect from", self.peer_address()))
    }

    /// Ends both halves at once. The peer gets an error in place of end of file, so that it cannot
    /// take a part for the whole.
    pub fn abort(&self) {
        self.connection.queues.change(Flow::abort);
        self.connection.disconnect();
    }

    /// Ends the writing half without waiting. The stack sends what cannot leave now.
    pub(super) fn begin_shutdown(&self) {
        self.connection.queues.change(Flow::end);
        // A failure is for the reading half to find.
        let _ = self.wait(Deadline::NEVER, |_, _, _| Ok(Some(())));
    }

    fn receive(&self, into: &mut [IoSliceMut<'_>], peeks: bool, by: Deadline) -> Result<usize> {
        let room = into.iter().map(|part| part.len()).sum();
        let mut parts = into.iter_mut().map(|part| &mut **part);
        let mut part: &mut [u8] = &mut [];
        let mut put = |mut bytes: &[u8]| {
            while !bytes.is_empty() {
                if part.is_empty() {
                    part = parts.next().expect("no more comes than there is room for");
                }
                bytes = &bytes[part.write(bytes).expect("a slice takes what fits")..];
            }
        };
        self.wait(by, |flow, queue_pair, can_send| {
            flow.read((room, peeks), &mut put, queue_pair, can_send)
        })
        .map_err(|error| cut_short(error, "read from", self.peer_address()))
    }

    fn send(&self, parts: &[IoSlice<'_>], by: Deadline) -> Result<usize> {
        self.wait(by, |flow, queue_pair, can_send| flow.write(parts, queue_pair, can_send))
            .map_err(|error| cut_short(error, "write to", self.peer_address()))
    }

    fn wait_as_writer(
        &self,
        attempt: impl FnMut(&mut Flow, &mut QueuePair<()>, bool) -> Result<Option<()>>,
    ) -> Result<()> {
        self.wait(deadline(&self.write_timeout), attempt)
            .map_err(|error| cut_short(error, "write to", self.peer_address()))
    }

    /// Waits until `attempt` gives something, and keeps up the control messages meanwhile.
    fn wait<R>(
        &self,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut Flow, &mut QueuePair<()>, bool) -> Result<Option<R>>,
    ) -> Result<R> {
        self.connection.queues.wait(&self.connection.control, deadline, |view| {
            view.protocol.with_control(view.queue_pair, view.can_send, &mut attempt)
        })
    }
}

fn deadline(timeout: &Mutex<Option<Duration>>) -> Deadline {
    timeout.lock().map_or(Deadline::NEVER, Deadline::after)
}

impl io::Read for &Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(into)])
    }

    fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        Ok(self.receive(into, false, deadline(&self.read_timeout))?)
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(self.send(parts, deadline(&self.write_timeout))?)
    }

    /// Waits until the peer's device has all that was written.
    fn flush(&mut self) -> io::Result<()> {
        Ok(self.wait_as_writer(Flow::flush)?)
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

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use crate::{Options, Stack};

    #[test]
    fn it_has_extra_memory_only_while_it_is_busy() {
        let (stack, options) = (Stack::on("soft").unwrap(), Options::new());
        let listener = stack.listen("0.0.0.0:0").unwrap();
        let address = listener.addresses()[0];
        let server = std::thread::spawn(move || listener.accept_stream().unwrap());
        let (near, far) =
            (stack.connect_stream(address, &options).unwrap(), server.join().unwrap());
        let extra =
            || [&near, &far].map(|end| end.connection.queues.change(|flow| flow.has_extra()));
        let transfer = |length: usize| {
            let sent: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
            let mut read = vec![0; length];
            std::thread::scope(|scope| {
                scope.spawn(|| (&near).write_all(&sent).and_then(|()| (&near).flush()).unwrap());
                (&far).read_exact(&mut read).unwrap();
            });
            assert!(read == sent);
        };
        (0..100).for_each(|_| transfer(96));
        assert_eq!(extra(), [[false; 2]; 2]);
        for trickles in [false, true] {
            transfer(4 << 20);
            assert_eq!(extra(), [[true, false], [false, true]]);
            let deadline = Deadline::after(Duration::from_secs(60));
            while extra() != [[false; 2]; 2] {
                assert!(!deadline.has_passed(), "{:?}", extra());
                std::thread::sleep(Duration::from_millis(10));
                if trickles {
                    transfer(96);
                }
            }
        }
    }
}
