//! The library's error type: an `errno` for the program, and a cause in words for the log.
//! `entry::enter` delivers both. The conversions here pick the `errno` that Linux would give.

use std::ffi::c_int;
use std::io;

use ibcm::ErrorKind;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct Error {
    pub errno: c_int,
    cause: String,
}

impl Error {
    pub fn new(errno: c_int, cause: impl ToString) -> Self {
        Self { errno, cause: cause.to_string() }
    }

    pub fn invalid(cause: impl ToString) -> Self {
        Self::new(libc::EINVAL, cause)
    }

    /// The error of a call to libibverbs or libc that has just failed and set `errno`.
    pub fn last(call: &str) -> Self {
        Self::of(
            call,
            io::Error::last_os_error()
                .raw_os_error()
                .filter(|&errno| errno != 0)
                .unwrap_or(libc::ENOMEM),
        )
    }

    pub fn of(call: &str, errno: c_int) -> Self {
        Self::new(errno, format!("{call} failed"))
    }

    /// Logs the error, and returns its `errno`.
    pub fn log(self, what: &str) -> c_int {
        let name = io::Error::from_raw_os_error(self.errno);
        // A program that polls gets `EAGAIN` all the time, so that is logged at a lower level.
        match self.errno {
            libc::EAGAIN => tracing::debug!("{what}: {} [{name}]", self.cause),
            _ => tracing::info!("{what}: {} [{name}]", self.cause),
        }
        self.errno
    }
}

/// Fails with `EINVAL` and the cause `otherwise`, unless `holds`.
pub fn require(holds: bool, otherwise: &str) -> Result<()> {
    holds.then_some(()).ok_or_else(|| Error::invalid(otherwise))
}

/// The result of a verbs call that returns an `errno`.
pub fn check(call: &str, errno: c_int) -> Result<()> {
    (errno == 0).then_some(()).ok_or_else(|| Error::of(call, errno.abs()))
}

/// The result of a call that returns a pointer, or null with `errno` set.
pub fn non_null<T>(call: &str, object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(Error::last(call)) } else { Ok(object) }
}

impl From<ibcm::Error> for Error {
    fn from(error: ibcm::Error) -> Self {
        let errno = match error.kind() {
            // Linux treats each of these as a call in the wrong state.
            ErrorKind::Closed | ErrorKind::Stopped | ErrorKind::Unsupported => libc::EINVAL,
            // A broker passes on only an error's kind and text, so we have to match the text.
            ErrorKind::OutOfResources
                if error.to_string().ends_with(&ibcm::PortError::NoFreePort.to_string()) =>
            {
                libc::EADDRNOTAVAIL
            }
            _ => error.errno(),
        };
        Self::new(errno, error)
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::new(errno.raw_os_error(), "a system call failed")
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let is_invalid = error.kind() == io::ErrorKind::InvalidInput;
        let fallback = if is_invalid { libc::EINVAL } else { libc::EIO };
        Self::new(error.raw_os_error().unwrap_or(fallback), error)
    }
}
