//! The messages of the communication manager (CM), management class 7.
//!
//! In each, `sender` and `receiver` are the two ends' comm IDs. Private data has no length on the
//! wire: all of its room arrives, zeros included. Reserved bits are ignored, and sent as zero.

mod alternate;
mod answers;
mod endings;
mod ip_header;
mod request;
mod sidr;

pub use alternate::{AlternatePathResponse, AlternatePathStatus, LoadAlternatePath};
pub use answers::{Answered, Receipt, Reject, RejectReason, Reply};
pub use endings::{Confirmation, DisconnectRequest};
pub use ip_header::{IpHeader, IpHeaderError, PortSpace};
pub use request::{Request, RequestedPath, Transport};
pub use sidr::{SidrReply, SidrRequest, SidrStatus};
use zerocopy::FromZeros;

use crate::header::{BASE_VERSION, Header, ParseError};

/// The management class of the CM.
pub const CLASS: u8 = 7;
/// The class version that Linux speaks.
pub const CLASS_VERSION: u8 = 2;
/// The method of every CM message.
pub const METHOD_SEND: u8 = 3;

type Body = [u8; 232];

layout! {
    struct Whole {
        header: Header,
        body: Body,
    }
}

/// Enhanced connection establishment: a vendor's own options for a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ece {
    /// The vendor's OUI, or 0 for none.
    pub vendor: u32,
    /// Its options, which travel as the attribute modifier.
    pub options: u32,
}

/// A CM message and its header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CmMad {
    /// [`CLASS_VERSION`], unless both ends agreed otherwise.
    pub class_version: u8,
    /// Never match by it: umad overwrites its upper half.
    pub transaction_id: u64,
    /// The message.
    pub message: Message,
}

macro_rules! messages {
    ($($(#[$meta:meta])* $variant:ident($body:ty) = $attribute:literal $name:literal,)+) => {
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

            fn parse(attribute: u16, body: &Body) -> Result<Self, ParseError> {
                match attribute {
                    $($attribute => Ok(Self::$variant(<$body>::parse(zerocopy::transmute_ref!(body)))),)+
                    other => Err(ParseError::Attribute(other)),
                }
            }

            fn encode(&self) -> (u16, Body) {
                match self {
                    $(Self::$variant(body) => ($attribute, zerocopy::transmute!(body.encode())),)+
                }
            }
        }
    };
}

messages! {
    /// REQ asks for a connection.
    Request(Request) = 0x10 "REQ",
    /// MRA says that an answer will take longer.
    Receipt(Receipt) = 0x11 "MRA",
    /// REJ refuses, or gives up.
    Reject(Reject) = 0x12 "REJ",
    /// REP accepts a request.
    Reply(Reply) = 0x13 "REP",
    /// RTU confirms a reply: the connection is ready to use.
    Ready(Confirmation) = 0x14 "RTU",
    /// DREQ ends a connection.
    DisconnectRequest(DisconnectRequest) = 0x15 "DREQ",
    /// DREP confirms the end.
    DisconnectReply(Confirmation) = 0x16 "DREP",
    /// SIDR_REQ asks which queue pair serves datagrams.
    SidrRequest(SidrRequest) = 0x17 "SIDR_REQ",
    /// SIDR_REP answers it.
    SidrReply(SidrReply) = 0x18 "SIDR_REP",
    /// LAP proposes an alternate path.
    LoadAlternatePath(LoadAlternatePath) = 0x19 "LAP",
    /// APR answers it.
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
        let mut message = Message::parse(header.attribute.get(), body)?;
        if let Message::Request(Request { ece, .. })
        | Message::Reply(Reply { ece, .. })
        | Message::SidrReply(SidrReply { ece, .. }) = &mut message
        {
            ece.options = header.modifier.get();
        }
        Ok(Self {
            class_version: header.class_version,
            transaction_id: header.transaction_id.get(),
            message,
        })
    }

    /// The 256 bytes to send.
    pub fn encode(&self) -> Vec<u8> {
        self.to_bytes().to_vec()
    }

    /// Likewise, without allocating.
    pub fn to_bytes(&self) -> [u8; 256] {
        let (attribute, body) = self.message.encode();
        let modifier = match &self.message {
            Message::Request(Request { ece, .. })
            | Message::Reply(Reply { ece, .. })
            | Message::SidrReply(SidrReply { ece, .. }) => ece.options,
            _ => 0,
        };
        let header = Header {
            base_version: BASE_VERSION,
            class: CLASS,
            class_version: self.class_version,
            method: METHOD_SEND,
            transaction_id: self.transaction_id.into(),
            attribute: attribute.into(),
            modifier: modifier.into(),
            ..FromZeros::new_zeroed()
        };
        zerocopy::transmute!(Whole { header, body })
    }
}

/// Private data that does not fit its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{length} bytes of private data exceed the limit of {limit}; send the rest once connected")]
pub struct PrivateDataTooLong {
    /// What was given.
    pub length: usize,
    /// What fits.
    pub limit: usize,
}

/// Pads `bytes` with zeros to fill a private-data field.
pub fn private_data<const N: usize>(bytes: &[u8]) -> Result<[u8; N], PrivateDataTooLong> {
    let mut field = [0; N];
    let start =
        field.get_mut(..bytes.len()).ok_or(PrivateDataTooLong { length: bytes.len(), limit: N })?;
    start.copy_from_slice(bytes);
    Ok(field)
}

/// The 72 bytes in which REJ, APR and SIDR_REP can say more, such as where to go instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AdditionalInfo {
    length: u8,
    room: [u8; 72],
}

impl AdditionalInfo {
    /// None at all.
    pub const EMPTY: Self = Self { length: 0, room: [0; 72] };

    /// Holds `bytes`, if there are at most 72.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        Some(Self { room: private_data(bytes).ok()?, length: bytes.len() as u8 })
    }

    /// The bytes that the sender says it filled.
    pub fn bytes(&self) -> &[u8] {
        self.room.get(..self.length.into()).unwrap_or(&self.room)
    }
}
