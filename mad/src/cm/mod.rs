//! The messages of the communication manager (CM), management class 7.
//!
//! In each, `sender` and `receiver` are the two ends' comm IDs. Private data has no length on the
//! wire: all of its room arrives, zeros included. Reserved bits are ignored, and sent as zero.
//!
//! Each message has a value type, and a private layout that gives its bytes. Linux describes the
//! same layouts in `include/rdma/ibta_vol1_c12.h`. [`CmMad`] parses and encodes them all.

mod alternate;
mod fields;
mod ip_header;
mod rep_rej_mra;
mod request;
mod rtu_dreq;
mod sidr;

pub use alternate::{AlternatePathResponse, AlternatePathStatus, LoadAlternatePath};
pub use fields::{AdditionalInfo, Ece, PrivateDataTooLong, private_data};
pub use ip_header::{IpHeader, IpHeaderError, PortSpace};
pub use rep_rej_mra::{Answered, Mra, Reject, RejectReason, Reply};
pub use request::{Request, RequestedPath, Transport};
pub use rtu_dreq::{DisconnectRequest, Rtu};
pub use sidr::{SidrReply, SidrRequest, SidrStatus};
use zerocopy::FromZeros;

use crate::CommId;
use crate::header::{BASE_VERSION, Header, ParseError};

/// The management class of the CM.
pub const CLASS: u8 = 7;
/// The class version that Linux speaks.
pub const CLASS_VERSION: u8 = 2;
/// A class version of our own, with the same messages. The kernel's CM does not claim it.
pub const BESIDE_KERNEL_VERSION: u8 = 0x42;
/// The method of every CM message.
pub const METHOD_SEND: u8 = 3;

type Body = [u8; 232];

layout! {
    struct MadLayout {
        header: Header,
        body: Body,
    }
}

impl Message {
    /// The sender's and the receiver's comm ID, where it has them. A lookup's request ID counts as
    /// the requester's.
    pub fn comm_ids(&self) -> [Option<CommId>; 2] {
        let both = |sender, receiver| [Some(sender), Some(receiver)];
        let if_chosen = |id: CommId| (id.0 != 0).then_some(id);
        match self {
            Self::Request(it) => [Some(it.sender), None],
            Self::Mra(it) => [if_chosen(it.sender), Some(it.receiver)],
            Self::Reject(it) => [it.sender, it.receiver].map(if_chosen),
            Self::Reply(it) => both(it.sender, it.receiver),
            Self::Rtu(it) | Self::DisconnectReply(it) => both(it.sender, it.receiver),
            Self::DisconnectRequest(it) => both(it.sender, it.receiver),
            Self::LoadAlternatePath(it) => both(it.sender, it.receiver),
            Self::AlternatePathResponse(it) => both(it.sender, it.receiver),
            Self::SidrRequest(it) => [Some(CommId(it.request_id)), None],
            Self::SidrReply(it) => [None, Some(CommId(it.request_id))],
        }
    }
}

/// A CM message and its header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CmMad {
    /// [`CLASS_VERSION`] or [`BESIDE_KERNEL_VERSION`]. A connection keeps that of its REQ.
    pub class_version: u8,
    /// The transaction ID. Do not match messages by all of it: umad overwrites its upper half.
    pub transaction_id: u64,
    /// The message.
    pub message: Message,
}

impl CmMad {
    /// Whether it has one of the two class versions that we speak.
    #[inline]
    pub fn has_known_version(&self) -> bool {
        matches!(self.class_version, CLASS_VERSION | BESIDE_KERNEL_VERSION)
    }

    /// The MRA for a REQ in [`BESIDE_KERNEL_VERSION`] that is held or dropped. Without it, the
    /// sender would conclude that nothing listens. It asks for no more time than the REQ announces.
    #[doc(hidden)]
    pub fn mra_if_delayed(&self) -> Option<Self> {
        let Message::Request(request) = &self.message else { return None };
        let mra = Mra::of_request(request.sender, request.remote_cm_timeout);
        (self.class_version == BESIDE_KERNEL_VERSION)
            .then_some(Self { message: Message::Mra(mra), ..*self })
    }
}

macro_rules! messages {
    ($($(#[$meta:meta])* $variant:ident($body:ty) = $attribute:literal $name:literal $(with ECE as $body_with_ece:ident)?,)+) => {
        /// One of the CM's messages.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Message {
            $($(#[$meta])* $variant($body),)+
        }

        impl Message {
            /// Its name in the specification, such as `REQ`.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $name,)+
                }
            }
        }

        // A message is large, so each arm builds it where it stays.
        impl CmMad {
            #[inline(always)]
            fn from_parts(header: &Header, body: &Body) -> Result<Self, ParseError> {
                let class_version = header.class_version;
                let transaction_id = header.transaction_id.get();
                match header.attribute.get() {
                    $($attribute => {
                        let body = <$body>::parse(zerocopy::transmute_ref!(body));
                        $(let body = $body_with_ece { ece: Ece { options: header.modifier.get(), ..body.ece }, ..body };)?
                        Ok(Self { class_version, transaction_id, message: Message::$variant(body) })
                    })+
                    other => Err(ParseError::Attribute(other)),
                }
            }

            /// The 256 bytes to send, without allocating.
            pub fn to_bytes(&self) -> [u8; 256] {
                match &self.message {
                    $(Message::$variant(body) => zerocopy::transmute!(MadLayout {
                        header: self.header($attribute),
                        body: zerocopy::transmute!(body.encode()),
                    }),)+
                }
            }
        }
    };
}

messages! {
    /// REQ asks for a connection.
    Request(Request) = 0x10 "REQ" with ECE as Request,
    /// MRA says that an answer will take longer.
    Mra(Mra) = 0x11 "MRA",
    /// REJ refuses, or gives up.
    Reject(Reject) = 0x12 "REJ",
    /// REP accepts a request.
    Reply(Reply) = 0x13 "REP" with ECE as Reply,
    /// RTU confirms a reply: the connection is ready to use.
    Rtu(Rtu) = 0x14 "RTU",
    /// DREQ ends a connection.
    DisconnectRequest(DisconnectRequest) = 0x15 "DREQ",
    /// DREP confirms the end.
    DisconnectReply(Rtu) = 0x16 "DREP",
    /// SIDR_REQ asks which queue pair serves datagrams.
    SidrRequest(SidrRequest) = 0x17 "SIDR_REQ",
    /// SIDR_REP answers a SIDR_REQ.
    SidrReply(SidrReply) = 0x18 "SIDR_REP" with ECE as SidrReply,
    /// LAP proposes an alternate path.
    LoadAlternatePath(LoadAlternatePath) = 0x19 "LAP",
    /// APR answers a LAP.
    AlternatePathResponse(AlternatePathResponse) = 0x1a "APR",
}

impl CmMad {
    /// Reads a whole MAD of any class version.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let (header, body) = Header::parse(bytes, CLASS)?;
        let body = body.try_into().map_err(|_| ParseError::Length(bytes.len()))?;
        if header.method != METHOD_SEND {
            return Err(ParseError::Method(header.method));
        }
        Self::from_parts(header, body)
    }

    /// The 256 bytes to send.
    pub fn encode(&self) -> Vec<u8> {
        self.to_bytes().to_vec()
    }

    /// Replaces the contents of `bytes` with the 256 bytes to send, and reuses its memory.
    #[inline]
    pub fn encode_into(&self, bytes: &mut Vec<u8>) {
        bytes.clear();
        bytes.extend_from_slice(&self.to_bytes());
    }

    #[inline(always)]
    fn header(&self, attribute: u16) -> Header {
        let modifier = match &self.message {
            Message::Request(Request { ece, .. })
            | Message::Reply(Reply { ece, .. })
            | Message::SidrReply(SidrReply { ece, .. }) => ece.options,
            _ => 0,
        };
        Header {
            base_version: BASE_VERSION,
            class: CLASS,
            class_version: self.class_version,
            method: METHOD_SEND,
            transaction_id: self.transaction_id.into(),
            attribute: attribute.into(),
            modifier: modifier.into(),
            ..FromZeros::new_zeroed()
        }
    }
}
