//! rsockets, which are left out. Programs also use `rpoll` and `rselect` for ordinary descriptors.

use std::ffi::c_int;

use libc::{fd_set, nfds_t, pollfd, timeval};

use crate::entry::status;
use crate::error::Error;

unsafe extern "C-unwind" {
    fn poll(descriptors: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    fn select(
        count: c_int,
        read: *mut fd_set,
        write: *mut fd_set,
        except: *mut fd_set,
        timeout: *mut timeval,
    ) -> c_int;
}

/// C lets a caller pass arguments that the function ignores.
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
