//! The boundary with C. `export!` defines each symbol with its version. Exported functions run
//! their bodies in `enter`, which catches panics, disables thread cancellation, logs failures and
//! sets `errno`.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::error::{Error, Result};

/// Exports functions under a symbol version.
///
/// They may unwind, since that is how a thread is cancelled. It happens only where we wait for an
/// event, outside [`enter`], in frames that have nothing to drop.
macro_rules! export {
    ($version:literal $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)+) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) $(-> $result)? $body

        #[cfg(versioned)]
        std::arch::global_asm!(concat!(".symver ", stringify!($name), ", ", stringify!($name), "@@RDMACM_", $version));
    )+};
}

/// A wait for the program to acknowledge an event is logged once it has lasted this long.
pub const ACK_WARNING_DELAY: Duration = Duration::from_secs(1);

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Runs the body of the function `name`. On a failure it logs why, and sets `errno`.
pub fn enter<T: Copy>(name: &str, body: impl FnOnce() -> Result<T>) -> Option<T> {
    let mut cancel_state = 0;
    // SAFETY: it writes one int.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state) };
    let logged = || {
        crate::log::start();
        body().map_err(|error| error.log(name))
    };
    // A panic has already printed its message. We do not log it, as the log may be what panicked.
    let outcome = catch_unwind(AssertUnwindSafe(logged)).unwrap_or(Err(libc::EIO));
    // SAFETY: it writes one int.
    unsafe { pthread_setcancelstate(cancel_state, &mut cancel_state) };
    outcome.map_err(set_errno).ok()
}

/// Runs the body of a function that returns 0 or -1.
pub fn status(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    enter(name, body).map_or(-1, |()| 0)
}

pub fn errno() -> c_int {
    // SAFETY: each thread has one.
    unsafe { *libc::__errno_location() }
}

pub fn set_errno(errno: c_int) {
    // SAFETY: each thread has one.
    unsafe { *libc::__errno_location() = errno };
}

/// Dereferences a program's pointer, or fails with `EINVAL` if it is null. The program's pointers
/// must be valid.
pub unsafe fn given<'a, T>(what: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: the program's promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| Error::invalid(format!("{what} is null")))
}

/// Dereferences a program's pointer for writing, or fails with `EINVAL` if it is null.
pub unsafe fn given_mut<'a, T>(what: &str, pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: the program's promise.
    unsafe { pointer.as_mut() }.ok_or_else(|| Error::invalid(format!("{what} is null")))
}

/// A program's buffer as a slice. A null pointer gives an empty one.
pub unsafe fn bytes<'a>(pointer: *const std::ffi::c_void, length: usize) -> &'a [u8] {
    if pointer.is_null() {
        return &[];
    }
    // SAFETY: the program's promise.
    unsafe { std::slice::from_raw_parts(pointer.cast(), length) }
}
