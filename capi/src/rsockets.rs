//! Stubs for rsockets, which we do not implement: the calls fail with `ENOSYS`. Programs also use
//! `rpoll`, `rselect` and the `repoll` calls on ordinary descriptors, so those pass through to
//! libc.

use std::ffi::c_int;

use libc::{epoll_event, fd_set, nfds_t, pollfd, timeval};

use crate::entry::status;
use crate::error::Error;

unsafe extern "C-unwind" {
    fn poll(descriptors: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    fn epoll_wait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int;
    fn select(
        count: c_int,
        read: *mut fd_set,
        write: *mut fd_set,
        except: *mut fd_set,
        timeout: *mut timeval,
    ) -> c_int;
}

/// Exports stubs. They declare no arguments, as the C calling convention lets a function ignore
/// them.
macro_rules! left_out {
    ($($result:ty: $($name:ident)+;)+) => {
        export! { "1.0" $($(
            fn $name() -> $result {
                status(stringify!($name), || Err(Error::new(libc::ENOSYS, "ibcm has no rsockets"))) as $result
            }
        )+)+ }
    };
}

left_out! {
    c_int: rsocket rbind rlisten raccept rconnect rshutdown rclose rgetpeername rgetsockname
        rsetsockopt rgetsockopt rfcntl riounmap;
    isize: rrecv rrecvfrom rrecvmsg rsend rsendto rsendmsg rread rreadv rwrite rwritev riowrite;
    libc::off_t: riomap;
}

export! { "1.0"
    fn rpoll(descriptors: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
        // SAFETY: the program's promise.
        unsafe { poll(descriptors, count, timeout) }
    }

    fn rselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int {
        // SAFETY: the program's promise.
        unsafe { select(count, read, write, except, timeout) }
    }
}

export! { "1.5"
    fn repoll_create(flags: c_int) -> c_int {
        // SAFETY: it takes no pointer.
        unsafe { libc::epoll_create1(flags) }
    }

    fn repoll_ctl(set: c_int, operation: c_int, descriptor: c_int, event: *mut epoll_event) -> c_int {
        // SAFETY: the program's promise.
        unsafe { libc::epoll_ctl(set, operation, descriptor, event) }
    }

    fn repoll_wait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int {
        // SAFETY: the program's promise.
        unsafe { epoll_wait(set, events, room, timeout) }
    }
}
