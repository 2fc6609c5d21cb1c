//! The statuses of failed work completions, each with a message that says what to check. One table
//! gives the enum, its messages, and its numbers as `ibv_wc_status`.

use crate::backend::status;

macro_rules! statuses {
    ($($variant:ident as $c_name:literal = $code:expr => $text:literal,)+) => {
        /// Why a request failed (`ibv_wc_status`).
        #[doc(alias = "ibv_wc_status")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
        #[non_exhaustive]
        pub enum WcStatus {
            $(
                #[doc = concat!("`", $c_name, "`: ", $text, ".")]
                #[doc(alias = $c_name)]
                #[error($text)]
                $variant,
            )+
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
    LocalLength as "IBV_WC_LOC_LEN_ERR" = status::LOCAL_LENGTH =>
        "the message is longer than the receive's buffers or the port allow",
    LocalOperation as "IBV_WC_LOC_QP_OP_ERR" = status::LOCAL_OPERATION =>
        "the queue pair cannot carry out this request",
    LocalContextOperation as "IBV_WC_LOC_EEC_OP_ERR" = 3 =>
        "the end-to-end context cannot carry out this request",
    LocalProtection as "IBV_WC_LOC_PROT_ERR" = status::LOCAL_PROTECTION =>
        "a buffer is not registered for this use",
    Flushed as "IBV_WC_WR_FLUSH_ERR" = status::FLUSHED =>
        "flushed: the connection ended or failed first",
    WindowBind as "IBV_WC_MW_BIND_ERR" = status::WINDOW_BIND =>
        "the memory window cannot be bound to that range",
    BadResponse as "IBV_WC_BAD_RESP_ERR" = status::BAD_RESPONSE =>
        "the peer's response does not fit the request",
    LocalAccess as "IBV_WC_LOC_ACCESS_ERR" = status::LOCAL_ACCESS =>
        "the peer wrote to memory that it has no right to",
    RemoteInvalidRequest as "IBV_WC_REM_INV_REQ_ERR" = status::REMOTE_INVALID_REQUEST =>
        "the peer found the request invalid: its receive is too short, or it allows no such request",
    RemoteAccess as "IBV_WC_REM_ACCESS_ERR" = status::REMOTE_ACCESS =>
        "the peer refused access to its memory: check the key, the range and the rights",
    RemoteOperation as "IBV_WC_REM_OP_ERR" = status::REMOTE_OPERATION =>
        "the peer failed to carry out the request",
    RetriesExceeded as "IBV_WC_RETRY_EXC_ERR" = status::RETRIES_EXCEEDED =>
        "retries exceeded: the peer is dead or out of reach, or it or the path lacks our MTU",
    RnrRetriesExceeded as "IBV_WC_RNR_RETRY_EXC_ERR" = status::RNR_RETRIES_EXCEEDED =>
        "the peer posted no receive in time: post them earlier, or allow more RNR retries",
    LocalDatagramDomain as "IBV_WC_LOC_RDD_VIOL_ERR" = 14 =>
        "the reliable datagram domain does not match",
    RemoteInvalidDatagram as "IBV_WC_REM_INV_RD_REQ_ERR" = 15 =>
        "the peer found the reliable datagram invalid",
    RemoteAborted as "IBV_WC_REM_ABORT_ERR" = 16 => "the peer aborted the operation",
    InvalidContextNumber as "IBV_WC_INV_EECN_ERR" = 17 => "no end-to-end context has that number",
    InvalidContextState as "IBV_WC_INV_EEC_STATE_ERR" = 18 =>
        "the end-to-end context is in the wrong state",
    Fatal as "IBV_WC_FATAL_ERR" = 19 => "the device has failed: see the kernel's log",
    ResponseTimeout as "IBV_WC_RESP_TIMEOUT_ERR" = 20 => "no response came in time",
    General as "IBV_WC_GENERAL_ERR" = 21 =>
        "the device reported an error without a cause: see the kernel's log",
    TagMatching as "IBV_WC_TM_ERR" = 22 => "tag matching failed",
    RendezvousIncomplete as "IBV_WC_TM_RNDV_INCOMPLETE" = 23 =>
        "a tag matching rendezvous is incomplete",
}
