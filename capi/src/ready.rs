//! The descriptor that a program sees for a channel, which is readable while an event waits. Event
//! channels use it, and so do the soft device's completion channels and asynchronous events.

use std::ffi::{c_int, c_void};
use std::os::fd::OwnedFd;
use std::ptr;

use ibcm_sys::Private;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::entry::errno;
use crate::error::Result;

unsafe extern "C-unwind" {
    fn recv(socket: c_int, room: *mut c_void, length: usize, flags: c_int) -> isize;
    fn pthread_testcancel();
}

/// A point at which the thread can be cancelled. No frame of ours may have anything to drop.
pub fn test_cancel() {
    // SAFETY: it takes nothing.
    unsafe { pthread_testcancel() };
}

/// Waits until a [`ReadySocket`] has its byte, or gives `errno`. The thread can be cancelled here
/// too.
pub fn await_readable(socket: c_int) -> Result<(), c_int> {
    // SAFETY: there is room for no bytes.
    if unsafe { recv(socket, ptr::null_mut(), 0, libc::MSG_PEEK) } < 0 {
        Err(errno())
    } else {
        Ok(())
    }
}

/// A socket that is connected to itself, and holds a byte while an event waits.
///
/// A peek at it waits as a read of Linux's channel does: it obeys `O_NONBLOCK` and `SA_RESTART`,
/// and the thread can be cancelled there.
pub struct ReadySocket {
    pub socket: Private<OwnedFd>,
}

impl ReadySocket {
    pub fn new() -> Result<Self> {
        let socket = Private::open(|| {
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        })?;
        net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
        net::connect(&socket, &net::getsockname(&socket)?)?;
        let ready = Self { socket };
        // Until it was connected, anyone could send to it.
        while ready.take() {}
        Ok(ready)
    }

    /// Whether the descriptor blocks, which it does unless the program has set `O_NONBLOCK`.
    pub fn blocks(&self) -> Result<bool> {
        Ok(!rustix::fs::fcntl_getfl(&self.socket)?.contains(rustix::fs::OFlags::NONBLOCK))
    }

    pub fn put(&self) {
        net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).ok();
    }

    /// Wakes an edge-triggered epoll, or one more waiter.
    pub fn make_edge(&self) {
        self.put();
        self.take();
    }

    pub fn take(&self) -> bool {
        net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT).is_ok()
    }
}
