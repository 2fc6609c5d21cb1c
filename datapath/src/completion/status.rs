//! The statuses of failed work completions.

use crate::backend::status;

macro_rules! statuses {
    ($($variant:ident = $code:expr => $text:literal,)+) => {
        /// Why a request failed (`ibv_wc_status`).
        #[doc(alias = "ibv_wc_status")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
        #[non_exhaustive]
        pub enum WcStatus {
            $(#[doc = concat!("Shown as: ", $text, ".")] #[error($text)] $variant,)+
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

statuses! {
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
