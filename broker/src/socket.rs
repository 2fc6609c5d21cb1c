//! The `SOCK_SEQPACKET` Unix sockets that both the client and the server use.
//!
//! They are all non-blocking: `Inbox` reads a batch of packets, and `Backlog` queues what a socket
//! cannot take yet. Only `wait` and `BlockingConn`, which does the handshake, block.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ibcm_sys::{Private, time_until, without_fork};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::Error;
use crate::protocol::{self, FromBroker, MAX_BROKER_PACKET, VERSION, decode};

/// How long a call waits for a broker that is stopped or restarting.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(15);
pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const SENDING: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::DONTWAIT);

/// `IBCM_SOCKET`, or else where ibcmd listens by default.
pub fn socket_path() -> PathBuf {
    let named = std::env::var_os("IBCM_SOCKET").filter(|path| !path.is_empty());
    named.map_or("/run/ibcm/ibcmd.sock".into(), PathBuf::from)
}

pub(crate) fn new() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

pub(crate) fn send(socket: impl AsFd, packet: &[u8]) -> Result<()> {
    net::send(socket, packet, SENDING).map(drop)
}

pub(crate) fn send_with(socket: impl AsFd, packet: &[u8], passed: &[BorrowedFd<'_>]) -> Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(passed));
    net::sendmsg(socket, &[IoSlice::new(packet)], &mut control, SENDING).map(drop)
}

/// What a socket has for us.
pub(crate) enum Received<'a> {
    Packet(&'a [u8]),
    Oversized(usize),
    Closed,
}

/// Room for the `COUNT` packets that one system call takes from a socket.
pub(crate) struct Inbox<const COUNT: usize>(Vec<u8>);

impl<const COUNT: usize> Inbox<COUNT> {
    pub fn new(longest_packet: usize) -> Self {
        Self(vec![0; COUNT * longest_packet])
    }

    /// Reads up to `COUNT` packets; fewer mean that the socket is drained. Any descriptors that
    /// come with them are closed.
    pub fn receive<'a>(
        &'a mut self,
        socket: BorrowedFd<'_>,
    ) -> impl ExactSizeIterator<Item = Received<'a>> + use<'a, COUNT> {
        let (longest, start) = (self.0.len() / COUNT, self.0.as_mut_ptr());
        let mut parts: [libc::iovec; COUNT] = std::array::from_fn(|index| libc::iovec {
            iov_base: start.wrapping_add(index * longest).cast(),
            iov_len: longest,
        });
        // SAFETY: a header is integers and pointers, for which zero is a value.
        let mut headers: [libc::mmsghdr; COUNT] = unsafe { std::mem::zeroed() };
        for (header, part) in headers.iter_mut().zip(&mut parts) {
            (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (part, 1);
        }
        let (socket, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT | libc::MSG_TRUNC);
        let count = loop {
            // SAFETY: each header names one of `parts`, which are disjoint ranges of `self.0`.
            let count = unsafe {
                libc::recvmmsg(
                    socket,
                    headers.as_mut_ptr(),
                    COUNT as _,
                    flags as _,
                    std::ptr::null_mut(),
                )
            };
            match usize::try_from(count)
                .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()))
            {
                Ok(count) => break count,
                // A peer that closed with packets unread causes a reset. Its last packets can still
                // be read after that.
                Err(Some(Errno::INTR | Errno::CONNRESET)) => {}
                Err(Some(Errno::AGAIN)) => break 0,
                // The first header still has a length of 0, as at the end of the stream.
                Err(_) => break 1,
            }
        };
        let lengths = headers.map(|header| header.msg_len as usize);
        self.0.chunks_exact(longest).zip(lengths).take(count).map(|(room, length)| match length {
            0 => Received::Closed,
            _ => room.get(..length).map_or(Received::Oversized(length), Received::Packet),
        })
    }
}

/// Polls until `deadline`. Returns false only if the deadline has passed with nothing ready.
pub(crate) fn wait(watched: &mut [PollFd<'_>], deadline: Instant) -> bool {
    let _ = poll(watched, time_until(Some(deadline)).as_ref());
    Instant::now() < deadline || watched.iter().any(|one| !one.revents().is_empty())
}

/// The peer's process, or 0 if our PID namespace does not have it, and its user.
pub(crate) fn credentials(socket: &OwnedFd) -> Option<(u32, u32)> {
    // rustix's type for this cannot hold a process ID of 0.
    let [pid, uid, _] = option::<3>(socket, libc::SO_PEERCRED)?;
    Some((pid, uid))
}

/// Names the network namespace in which a socket, or the client of an accepted one, was made.
/// Linux before 5.14 does not say.
pub(crate) fn network_namespace(socket: &OwnedFd) -> Option<[u32; 2]> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    option(socket, SO_NETNS_COOKIE)
}

fn option<const WORDS: usize>(socket: &OwnedFd, name: libc::c_int) -> Option<[u32; WORDS]> {
    let (mut value, mut length) = ([0; WORDS], size_of::<[u32; WORDS]>() as libc::socklen_t);
    let (socket, place) = (socket.as_raw_fd(), value.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `length` bytes, which `value` has.
    let outcome = unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, name, place, &mut length) };
    (outcome == 0).then_some(value)
}

/// Packets that a socket has not taken yet.
#[derive(Default)]
pub(crate) struct Backlog {
    packets: VecDeque<Vec<u8>>,
    /// A buffer that is reused to encode each message.
    latest: Vec<u8>,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.packets.len()
    }

    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub fn send(&mut self, socket: impl AsFd, message: &impl serde::Serialize) {
        protocol::encode_into(message, &mut self.latest);
        if !self.is_empty() || send(socket, &self.latest) == Err(Errno::AGAIN) {
            self.packets.push_back(self.latest.clone());
        }
    }

    /// Sends as many packets as the socket takes. On a closed socket they are all dropped, and the
    /// code that reads the socket handles the close.
    pub fn flush(&mut self, socket: impl AsFd) {
        while self.packets.front().is_some_and(|packet| send(&socket, packet) != Err(Errno::AGAIN))
        {
            self.packets.pop_front();
        }
    }
}

/// A connection to a broker that has not entered yet. Its calls wait, until its deadline.
pub(crate) struct BlockingConn {
    pub socket: Private<OwnedFd>,
    pub deadline: Instant,
}

impl BlockingConn {
    /// Connects, exchanges preambles and reads the greeting. Returns `None` if no broker listens.
    pub fn start(path: &Path, deadline: Instant) -> crate::Result<Option<(Self, FromBroker)>> {
        let unusable = |cause: Errno| Error::Path { path: path.into(), cause: cause.into() };
        let (socket, address) = (Private::open(new)?, SocketAddrUnix::new(path).map_err(unusable)?);
        loop {
            match net::connect(&socket, &address) {
                Ok(()) => break,
                Err(Errno::NOENT | Errno::CONNREFUSED | Errno::NOTDIR) => return Ok(None),
                Err(Errno::ACCESS | Errno::PERM) => return Err(Error::Denied(path.into())),
                Err(Errno::PROTOTYPE) => return Err(Error::Garbled),
                Err(Errno::AGAIN) if Instant::now() >= deadline => return Err(Error::Silent),
                Err(Errno::AGAIN) => std::thread::sleep(Duration::from_millis(10)),
                Err(other) => return Err(unusable(other)),
            }
        }
        let conn = Self { socket, deadline };
        let _ = send(&conn.socket, &protocol::preamble());
        match protocol::version_in(&conn.next_packet()?.0).ok_or(Error::Garbled)? {
            VERSION => {}
            theirs => return Err(Error::Version { theirs }),
        }
        let (greeting, _) = conn.next()?;
        Ok(Some((conn, greeting)))
    }

    pub fn send_message(&self, message: &protocol::FromClient) {
        let _ = send(&self.socket, &protocol::encode(message));
    }

    pub fn next(&self) -> crate::Result<(FromBroker, Vec<Private<OwnedFd>>)> {
        let (packet, passed) = self.next_packet()?;
        match decode(&packet).ok_or(Error::Garbled)? {
            FromBroker::Dismissed(why) => Err(Error::Dismissed(why)),
            message => Ok((message, passed)),
        }
    }

    fn next_packet(&self) -> crate::Result<(Vec<u8>, Vec<Private<OwnedFd>>)> {
        let mut packet = vec![0; MAX_BROKER_PACKET];
        loop {
            match without_fork(|| self.receive_with_descriptors(&mut packet)) {
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => {}
                Ok((0, _)) => return Err(Error::Silent),
                outcome => {
                    return Ok(outcome.map(|(length, passed)| (packet[..length].to_vec(), passed))?);
                }
            }
            if !wait(&mut [PollFd::new(&self.socket, PollFlags::IN)], self.deadline) {
                return Err(Error::Silent);
            }
        }
    }

    fn receive_with_descriptors(
        &self,
        packet: &mut [u8],
    ) -> Result<(usize, Vec<Private<OwnedFd>>)> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let parts = &mut [IoSliceMut::new(packet)];
        let received = net::recvmsg(&self.socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        if received.flags.contains(net::ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE);
        }
        let passed = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(passed) => Some(passed),
            _ => None,
        });
        let passed: Result<_> = passed.flatten().map(|one| Private::open(|| Ok(one))).collect();
        Ok((received.bytes, passed?))
    }
}
