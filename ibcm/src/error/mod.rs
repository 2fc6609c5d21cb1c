//! One error type, which names the step, the peer, the cause and, where known, the remedy.

mod causes;

use std::fmt;

use ibcm_cm_core::id::{Address, Rejection};
use ibcm_datapath::WcStatus;
pub use ibcm_host::ErrorKind;
use ibcm_mad::cm::SidrStatus;
use ibcm_sys::Generation;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. It prints as one line.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    cause: String,
    step: Option<(&'static str, Address)>,
    rejection: Option<Rejection>,
    failure: Option<WcStatus>,
    lookup: Option<(SidrStatus, Vec<u8>)>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            cause: cause.to_string(),
            step: None,
            rejection: None,
            failure: None,
            lookup: None,
        }))
    }

    pub(crate) fn stopped() -> Self {
        let or = if Generation::current().is_forked() {
            ", or was inherited through fork; open a new one"
        } else {
            ""
        };
        Self::new(ErrorKind::Stopped, format!("the stack has been shut down{or}"))
    }

    pub(crate) fn unanswered() -> Self {
        let cause = "no answer in time; check that a CM runs at that address, and that no firewall drops UDP 4791";
        Self::new(ErrorKind::TimedOut, cause)
    }

    pub(crate) fn refused_lookup(status: SidrStatus, private_data: Vec<u8>) -> Self {
        let cause = match status {
            SidrStatus::Unsupported => "nothing listens on that port",
            _ => "the peer refused the lookup",
        };
        let mut error = Self::new(
            ErrorKind::Rejected,
            format!("{cause} (SIDR status {}, {status})", u8::from(status)),
        );
        error.0.lookup = Some((status, private_data));
        error
    }

    pub(crate) fn late() -> Self {
        Self::new(ErrorKind::TimedOut, "timed out")
    }

    /// Names the step, such as `connect to`, and the address that it was about.
    pub(crate) fn during(mut self, step: &'static str, address: Address) -> Self {
        self.0.step = Some((step, address));
        self
    }

    /// The same error, printed as that of another step, such as `find a path to`.
    #[must_use]
    pub fn with_step(mut self, step: &'static str) -> Self {
        self.0.step = self.0.step.map(|(_, address)| (step, address));
        self
    }

    pub(crate) fn is_about_reach(&self) -> bool {
        matches!(self.kind(), ErrorKind::UnknownHost | ErrorKind::NoRoute | ErrorKind::NoGid)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What it prints after the step and the address.
    pub fn cause_text(&self) -> &str {
        &self.0.cause
    }

    /// The peer's address or, if binding or listening failed, ours.
    pub fn address(&self) -> Option<Address> {
        Some(self.0.step?.1)
    }

    /// The reason and the bytes with which the peer refused.
    pub fn rejection(&self) -> Option<&Rejection> {
        self.0.rejection.as_ref()
    }

    /// The status and the bytes with which the peer refused to name its datagram service.
    pub fn lookup_refusal(&self) -> Option<(SidrStatus, &[u8])> {
        self.0.lookup.as_ref().map(|(status, bytes)| (*status, &bytes[..]))
    }

    /// The status of the operation that failed.
    pub fn failure(&self) -> Option<WcStatus> {
        self.0.failure
    }

    /// The `errno` that stands for this kind of failure, such as `ETIMEDOUT` for an absent host.
    pub fn errno(&self) -> i32 {
        self.kind().errno()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((step, address)) = self.0.step {
            write!(f, "{step} {address} failed: ")?;
        }
        f.write_str(&self.0.cause)
    }
}

// `main` prints this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
    }
}

impl std::error::Error for Error {}
