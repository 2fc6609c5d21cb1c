//! What became of one request.

use ibcm_mad::Qpn;

use crate::seam::status;
use crate::{Buffer, Buffers, Sender};

/// The end of one request. Every request that a queue took has exactly one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion<T> {
    /// The tag that it was posted with.
    pub tag: T,
    /// Whether it worked. After a failure an RC queue pair is in ERR, and flushes the rest.
    pub status: Result<(), WcStatus>,
    /// What it was.
    pub kind: Kind,
    /// The queue pair that it was posted to.
    pub qpn: Qpn,
    /// The bytes that it moved; 0 after a failure.
    pub length: usize,
    /// The immediate data that a receive brought, in host order.
    pub immediate: Option<u32>,
    /// The key of ours that a receive's message invalidated.
    pub invalidated: Option<u32>,
    /// Its buffers, whatever the status. A receive's are cut to the bytes that came.
    pub buffers: Buffers,
    pub(super) sender: Option<Sender>,
}

impl<T> Completion<T> {
    #[inline]
    pub(crate) fn new(
        tag: T,
        kind: Kind,
        qpn: Qpn,
        buffers: Buffers,
        outcome: Result<u32, WcStatus>,
    ) -> Self {
        let (status, length) = (outcome.map(drop), outcome.unwrap_or(0) as usize);
        Self {
            tag,
            status,
            kind,
            qpn,
            length,
            immediate: None,
            invalidated: None,
            buffers,
            sender: None,
        }
    }

    /// Who sent the datagram that a receive brought. Its buffers and its length still include
    /// the [`HEADER_ROOM`](crate::HEADER_ROOM).
    pub fn sender(&self) -> Option<Sender> {
        self.sender
    }

    /// What an atomic operation found, before it changed anything.
    pub fn fetched(&self) -> Option<u64> {
        let bytes =
            self.buffers.first().filter(|_| self.kind == Kind::Atomic && self.status.is_ok());
        Some(u64::from_ne_bytes(*bytes?.first_chunk()?))
    }

    /// Takes out the last buffer, which for most requests is the only one.
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.buffers.pop()
    }
}

/// What a request was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A send.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A receive.
    Receive,
    /// A receive that a peer's write with immediate data used up. Its buffers come back empty,
    /// and the length is that of the write.
    ReceiveOfWrite,
    /// A fetch-and-add, or a compare-and-swap.
    Atomic,
    /// A loan, whose key is now dead. Its length is that of the buffer, whatever the peer did.
    Loan,
    /// The binding of a window.
    Bind,
    /// The invalidation of a window.
    Invalidate,
}

impl Kind {
    /// Whether the request was posted to the receive queue.
    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::ReceiveOfWrite)
    }
}

macro_rules! failures {
    ($($variant:ident = $code:expr => $words:literal,)+) => {
        /// Why a request failed.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
        #[non_exhaustive]
        pub enum WcStatus {
            $(#[doc = concat!("Shown as: ", $words, ".")] #[error($words)] $variant,)+
            /// A status that has no name here.
            #[error("the device reported the unknown status {0}")]
            Unknown(u32),
        }

        impl WcStatus {
            /// The failure with this `ibv_wc_status`, which is not that of success.
            pub(crate) fn from_code(code: u32) -> Self {
                $(if code == $code { return Self::$variant; })+
                Self::Unknown(code)
            }

            /// Its number as an `ibv_wc_status`.
            pub fn code(self) -> u32 {
                match self {
                    $(Self::$variant => $code,)+
                    Self::Unknown(code) => code,
                }
            }
        }
    };
}

failures! {
    LocalLength = status::LOCAL_LENGTH =>
        "the message is longer than the receive's buffers or the port allow",
    LocalOperation = status::LOCAL_OPERATION => "the queue pair cannot carry out this request",
    LocalContextOperation = 3 => "the end-to-end context cannot carry out this request",
    LocalProtection = status::LOCAL_PROTECTION => "a buffer is not registered for this use",
    Flushed = status::FLUSHED => "flushed: the connection ended or failed first",
    WindowBind = status::WINDOW_BIND => "the memory window cannot be bound to that range",
    BadResponse = status::BAD_RESPONSE => "the peer's response does not fit the request",
    LocalAccess = status::LOCAL_ACCESS => "the peer wrote to memory that it has no right to",
    RemoteInvalidRequest = status::REMOTE_INVALID_REQUEST =>
        "the peer found the request invalid: its receive is too short, or it allows no such request",
    RemoteAccess = status::REMOTE_ACCESS =>
        "the peer refused access to its memory: check the key, the range and the rights",
    RemoteOperation = status::REMOTE_OPERATION => "the peer failed to carry out the request",
    RetriesExceeded = status::RETRIES_EXCEEDED =>
        "retries exceeded: the peer is dead or out of reach, or it or the path lacks our MTU",
    RnrRetriesExceeded = status::RNR_RETRIES_EXCEEDED =>
        "the peer posted no receive in time: post them earlier, or allow more RNR retries",
    LocalDatagramDomain = 14 => "the reliable datagram domain does not match",
    RemoteInvalidDatagram = 15 => "the peer found the reliable datagram invalid",
    RemoteAborted = 16 => "the peer aborted the operation",
    InvalidContextNumber = 17 => "no end-to-end context has that number",
    InvalidContextState = 18 => "the end-to-end context is in the wrong state",
    Fatal = 19 => "the device has failed: see the kernel's log",
    ResponseTimeout = 20 => "no response came in time",
    General = 21 => "the device reported an error without a cause: see the kernel's log",
    TagMatching = 22 => "tag matching failed",
    RendezvousIncomplete = 23 => "a tag matching rendezvous is incomplete",
}
