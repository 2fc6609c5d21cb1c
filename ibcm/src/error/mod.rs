//! The crate's one error type, which names the step, the peer and the cause. `causes` converts the
//! errors of the crates below, and `remedy` says what a program can do about each.

mod causes;
mod remedy;

use std::fmt;

use ibcm_cm_core::id::{Address, Rejection};
use ibcm_datapath::{AsyncEvent, WcStatus};
pub use ibcm_host::ErrorKind;
use ibcm_mad::cm::SidrStatus;
use ibcm_sys::Generation;
pub use remedy::Remedy;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. It prints as one line.
///
/// It converts to `std::io::Error`, with the kind that TCP would give, and back without loss.
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// use ibcm::{ErrorKind, RejectReason, Remedy};
///
/// let stack = ibcm::Stack::on("soft")?;
/// // Nobody listens on this port.
/// let error = stack.connect((stack.addresses()[0], 7471)).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Rejected);
/// assert_eq!(error.rejection().unwrap().reason, RejectReason::InvalidServiceId);
/// assert_eq!(error.remedy(), Remedy::ConnectAgain);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    cause: String,
    step: Option<(&'static str, Address)>,
    detail: Detail,
}

/// What is known beside the kind.
#[derive(Clone)]
enum Detail {
    None,
    Rejection(Rejection),
    Lookup(SidrStatus, Vec<u8>),
    Status(WcStatus),
    Event(AsyncEvent),
    /// The caller's own timeout has come, and not the peer's.
    WaitEnded,
    WriteAfterShutdown,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self(Box::new(Details { kind, cause: cause.to_string(), step: None, detail: Detail::None }))
    }

    fn with(mut self, detail: Detail) -> Self {
        self.0.detail = detail;
        self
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
        let cause = format!("{cause} (SIDR status {}, {status})", u8::from(status));
        Self::new(ErrorKind::Rejected, cause).with(Detail::Lookup(status, private_data))
    }

    /// The error of a wait that the caller's own timeout has ended.
    pub(crate) fn late() -> Self {
        Self::new(ErrorKind::TimedOut, "timed out").with(Detail::WaitEnded)
    }

    /// Whether it only says that the caller's timeout has come.
    pub(crate) fn is_late(&self) -> bool {
        matches!(self.0.detail, Detail::WaitEnded)
    }

    /// The error of a `try_` call, from that of its form with a timeout of zero.
    pub(crate) fn of_try(mut self) -> Self {
        if self.is_late() {
            (self.0.kind, self.0.cause) = (ErrorKind::WouldBlock, "it would have to wait".into());
        }
        self
    }

    pub(crate) fn write_after_shutdown() -> Self {
        Self::new(ErrorKind::WrongState, "the writing half has been shut down")
            .with(Detail::WriteAfterShutdown)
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

    /// Whether no way to the peer was found, so that the peer itself was never asked.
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
        if let Detail::Rejection(rejection) = &self.0.detail { Some(rejection) } else { None }
    }

    /// The status and the bytes with which the peer refused to name its datagram service.
    pub fn lookup_refusal(&self) -> Option<(SidrStatus, &[u8])> {
        if let Detail::Lookup(status, bytes) = &self.0.detail {
            Some((*status, bytes))
        } else {
            None
        }
    }

    /// The completion status of the operation that failed, if the error came from one.
    #[doc(alias = "ibv_wc_status")]
    pub fn failure(&self) -> Option<WcStatus> {
        if let Detail::Status(status) = self.0.detail { Some(status) } else { None }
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
