//! Turns the results of libibverbs' functions into `io::Error`s. Providers differ in how they
//! report an errno, and the back end accepts each way.

use std::ffi::c_int;
use std::io;

/// For verbs that return null and set errno.
pub(super) fn non_null<T>(object: *mut T) -> io::Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(object) }
}

/// For verbs that return an error number. Some negate it, and some return -1 and set errno.
#[inline]
pub(super) fn check(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(cause(result)) }
}

#[cold]
pub(crate) fn cause(result: c_int) -> io::Error {
    match result {
        -1 => io::Error::last_os_error(),
        number => io::Error::from_raw_os_error(number.saturating_abs()),
    }
}
