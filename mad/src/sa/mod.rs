//! The messages of the subnet administrator (SA), management class 3.
//!
//! A request carries one record, and a mask of the fields in it that count. The answer carries one
//! record, or for [`Method::GetTable`] any number, whole as the kernel reassembles them.
//!
//! [`SaMad`] parses and encodes them, and the crate `ibcm_sa_client` sends them. Each kind of
//! record has a file of its own.

mod class_port_info;
mod fields;
mod member;
mod node;
mod notice;
mod path_record;
mod record;

pub use class_port_info::{ClassPortInfo, Redirection};
pub use fields::{Selector, gigabits};
pub use member::{JoinState, MemberMask, MemberRecord};
pub use node::NodeRecord;
pub use notice::{InformInfo, Notice, Trap};
pub use path_record::{PathMask, PathRecord};
use record::{Shape, encode_records, parse_records};
use zerocopy::big_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::header::{BASE_VERSION, Header, ParseError};
use crate::port::MAD_SIZE;

/// The management class of the SA.
pub const CLASS: u8 = 3;
/// The class version that every SA speaks.
pub const CLASS_VERSION: u8 = 2;

pub(crate) const RMPP_VERSION: u8 = 1;
const RMPP_DATA: u8 = 1;
const RMPP_ACTIVE: u8 = 1;

wire_enum! {
    /// What a MAD asks for, or answers.
    Method(u8) {
        Get = 0x01 => "Get",
        Set = 0x02 => "Set",
        Report = 0x06 => "Report",
        GetTable = 0x12 => "GetTable",
        Delete = 0x15 => "Delete",
        GetResponse = 0x81 => "GetResp",
        ReportResponse = 0x86 => "ReportResp",
        GetTableResponse = 0x92 => "GetTableResp",
        DeleteResponse = 0x95 => "DeleteResp",
    }
}

impl Method {
    const RESPONSE: u8 = 0x80;

    /// Whether it answers another.
    pub fn is_response(self) -> bool {
        u8::from(self) & Self::RESPONSE != 0
    }

    /// The method that answers this one.
    pub fn response(self) -> Self {
        match self {
            Self::Set => Self::GetResponse,
            other => (u8::from(other) | Self::RESPONSE).into(),
        }
    }
}

wire_enum! {
    /// How a request went.
    Status(u16) {
        Success = 0 => "success",
        Busy = 0x0001 => "busy",
        Redirect = 0x0002 => "ask elsewhere",
        BadVersion = 0x0004 => "unsupported class version",
        UnsupportedMethod = 0x0008 => "unsupported method",
        UnsupportedAttribute = 0x000c => "unsupported attribute",
        InvalidField = 0x001c => "invalid field",
        NoResources = 0x0100 => "no resources",
        InvalidRequest = 0x0200 => "invalid request",
        NoRecords = 0x0300 => "no records",
        TooManyRecords = 0x0400 => "too many records",
        InvalidGid = 0x0500 => "invalid GID",
        TooFewComponents = 0x0600 => "too few components",
        Denied = 0x0700 => "request denied",
    }
}

impl Status {
    /// Whether the SA was too busy, whatever else it says.
    pub fn is_busy(self) -> bool {
        u16::from(self) & u16::from(Self::Busy) != 0
    }

    /// Whether the SA names another place to ask, whatever else it says.
    pub fn is_redirect(self) -> bool {
        u16::from(self) & u16::from(Self::Redirect) != 0
    }
}

layout! {
    struct SaHeader {
        rmpp_version: u8,
        rmpp_type: u8,
        rmpp_flags: u8,
        rmpp_rest: [u8; 9],
        sm_key: U64,
        stride_words: U16,
        reserved: U16,
        mask: U64,
    }
}

macro_rules! records {
    ($($(#[$meta:meta])* $variant:ident($record:ty) = $attribute:literal,)+) => {
        /// What a MAD carries. A response that reports a failure has no records.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Records {
            $($(#[$meta])* $variant(Vec<$record>),)+
            /// An attribute that has no type here, by its number.
            Unknown(u16),
        }

        impl Records {
            /// The number of their attribute.
            pub fn attribute(&self) -> u16 {
                match self {
                    $(Self::$variant(_) => $attribute,)+
                    Self::Unknown(attribute) => *attribute,
                }
            }

            fn parse(attribute: u16, data: &[u8], shape: Shape) -> Option<Self> {
                match attribute {
                    $($attribute => parse_records(data, shape).map(Self::$variant),)+
                    other => Some(Self::Unknown(other)),
                }
            }

            fn encode(&self) -> (usize, Vec<u8>) {
                match self {
                    $(Self::$variant(records) => encode_records(records),)+
                    Self::Unknown(_) => (0, Vec::new()),
                }
            }
        }

        $(impl From<$record> for Records {
            fn from(record: $record) -> Self {
                Self::$variant(vec![record])
            }
        })+
    };
}

records! {
    /// ClassPortInfo: what the SA can do, or where to ask instead.
    ClassPortInfo(ClassPortInfo) = 0x01,
    /// Notice: something happened.
    Notices(Notice) = 0x02,
    /// InformInfo: a subscription to notices.
    InformInfo(InformInfo) = 0x03,
    /// NodeRecord: a port that exists.
    Nodes(NodeRecord) = 0x11,
    /// PathRecord.
    Paths(PathRecord) = 0x35,
    /// MCMemberRecord: a multicast group, and a port's part in it.
    Members(MemberRecord) = 0x38,
}

/// A request, response or Report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SaMad {
    /// Only the low 32 bits of a request's come back as they were sent.
    pub transaction_id: u64,
    /// What is asked for, or answered.
    pub method: Method,
    /// In a response, how the request went.
    pub status: Status,
    /// The fields of a request's record that count, such as the bits of a [`PathMask`].
    pub mask: u64,
    /// Only a [`Method::GetTableResponse`] has room for more than one.
    pub records: Records,
}

impl SaMad {
    /// A request or Report.
    pub fn request(
        transaction_id: u64,
        method: Method,
        mask: u64,
        record: impl Into<Records>,
    ) -> Self {
        Self { transaction_id, method, status: Status::Success, mask, records: record.into() }
    }

    /// The answer to this request or Report.
    #[must_use]
    pub fn response(&self, status: Status, records: impl Into<Records>) -> Self {
        Self { method: self.method.response(), status, records: records.into(), ..*self }
    }

    /// Reads a MAD, which may end with its last record.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let wrong_length = ParseError::Length(bytes.len());
        let (header, rest) = Header::parse(bytes, CLASS)?;
        let (sa, data) = SaHeader::ref_from_prefix(rest).map_err(|_| wrong_length)?;
        let (method, status) = (Method::from(header.method), Status::from(header.status.get()));
        let attribute = header.attribute.get();
        let stride = usize::from(sa.stride_words.get()) * 8;
        let records = match method {
            Method::Unknown(other) => return Err(ParseError::Method(other)),
            // Whichever attribute was asked for.
            _ if method.is_response() && status.is_redirect() => {
                parse_records(data, Shape::One).map(Records::ClassPortInfo)
            }
            _ if method.is_response() && status != Status::Success => {
                Records::parse(attribute, data, Shape::None)
            }
            Method::GetTableResponse => Records::parse(attribute, data, Shape::Table { stride }),
            _ => Records::parse(attribute, data, Shape::One),
        };
        Ok(Self {
            transaction_id: header.transaction_id.get(),
            method,
            status,
            mask: sa.mask.get(),
            records: records.ok_or(wrong_length)?,
        })
    }

    /// The bytes to send: 256, or for a table as many as it takes, for RMPP to cut up.
    pub fn encode(&self) -> Vec<u8> {
        let header = Header {
            base_version: BASE_VERSION,
            class: CLASS,
            class_version: CLASS_VERSION,
            method: self.method.into(),
            status: u16::from(self.status).into(),
            transaction_id: self.transaction_id.into(),
            attribute: self.records.attribute().into(),
            ..FromZeros::new_zeroed()
        };
        let (stride, data) = self.records.encode();
        let mut sa = SaHeader { mask: self.mask.into(), ..FromZeros::new_zeroed() };
        if self.method.is_response() && self.method != Method::ReportResponse {
            sa.stride_words = ((stride / 8) as u16).into();
        }
        let is_table = self.method == Method::GetTableResponse;
        if is_table {
            (sa.rmpp_version, sa.rmpp_type, sa.rmpp_flags) = (RMPP_VERSION, RMPP_DATA, RMPP_ACTIVE);
        }
        let mut bytes = [header.as_bytes(), sa.as_bytes(), &data].concat();
        if !is_table {
            bytes.resize(MAD_SIZE, 0);
        }
        bytes
    }
}
