//! Parses a captured MAD as a CM message, an SA message or part of an RMPP transfer.
//!
//! The crate `ibcm_mad` does the parsing. This module adds what the kernel hides from a live port
//! but a capture shows: RMPP segments, and the padding after a table.

use ibcm_mad::ParseError;
use ibcm_mad::cm::{self, CmMad, Message};
use ibcm_mad::sa::{self, Method, SaMad};

use crate::table::{HEADERS, Rmpp};

pub enum Content {
    Cm(CmMad),
    Sa(SaMad),
    /// The rest of an SA's long answer, or an RMPP control message.
    Transfer {
        name: &'static str,
        segment: u32,
        /// With the last segment, the whole answer, or the number of a segment that is missing.
        whole: Option<Result<SaMad, u32>>,
    },
    /// Another management class, such as the subnet manager's.
    Foreign,
    Malformed(ParseError),
}

/// The header that every class has.
pub struct Header {
    pub class: u8,
    pub class_version: u8,
    pub method: u8,
    pub status: u16,
    pub transaction_id: u64,
    pub attribute: u16,
    pub modifier: u32,
}

fn at<const N: usize>(bytes: &[u8; 256], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}

impl Header {
    pub const SIZE: usize = 24;

    pub fn of(bytes: &[u8; 256]) -> Self {
        Self {
            class: bytes[1],
            class_version: bytes[2],
            method: bytes[3],
            status: u16::from_be_bytes(at(bytes, 4)),
            transaction_id: u64::from_be_bytes(at(bytes, 8)),
            attribute: u16::from_be_bytes(at(bytes, 16)),
            modifier: u32::from_be_bytes(at(bytes, 20)),
        }
    }

    pub fn is_response(&self) -> bool {
        Method::from(self.method).is_response()
    }
}

impl Content {
    pub fn of(bytes: &[u8; 256]) -> Self {
        match Header::of(bytes).class {
            cm::CLASS => CmMad::parse(bytes).map_or_else(Self::Malformed, Self::Cm),
            sa::CLASS => Self::of_sa(bytes),
            _ => Self::Foreign,
        }
    }

    fn of_sa(bytes: &[u8; 256]) -> Self {
        let rmpp = Rmpp::of(bytes);
        let transfer = |name, segment| Self::Transfer { name, segment, whole: None };
        match rmpp.as_ref().map(|it| (it.kind, it.segment)) {
            Some((Rmpp::DATA, segment @ 2..)) => return transfer("RMPP_DATA", segment),
            Some((Rmpp::ACK, segment)) => return transfer("RMPP_ACK", segment),
            Some((Rmpp::STOP, segment)) => return transfer("RMPP_STOP", segment),
            Some((Rmpp::ABORT, segment)) => return transfer("RMPP_ABORT", segment),
            _ => {}
        }
        let mut length = bytes.len();
        if Method::from(bytes[3]) == Method::GetTableResponse {
            // A table ends where RMPP says, or else where its padding starts.
            let stride = usize::from(u16::from_be_bytes(at(bytes, 44))).max(1) * 8;
            let before_padding =
                HEADERS + unpadded(&bytes[HEADERS..]).len().next_multiple_of(stride);
            length = length.min(rmpp.and_then(|it| it.whole_length()).unwrap_or(before_padding));
        }
        SaMad::parse(&bytes[..length]).map_or_else(Self::Malformed, Self::Sa)
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Cm(mad) => mad.message.name(),
            Self::Sa(mad) => match mad.method {
                Method::Get => "SA_GET",
                Method::Set => "SA_SET",
                Method::Report => "SA_REPORT",
                Method::GetTable => "SA_GET_TABLE",
                Method::Delete => "SA_DELETE",
                Method::GetResponse => "SA_GET_RESP",
                Method::ReportResponse => "SA_REPORT_RESP",
                Method::GetTableResponse => "SA_GET_TABLE_RESP",
                Method::DeleteResponse => "SA_DELETE_RESP",
                _ => "SA",
            },
            Self::Transfer { name, .. } => name,
            Self::Foreign => "MAD",
            Self::Malformed(_) => "MALFORMED",
        }
    }

    pub fn message(&self) -> Option<&Message> {
        if let Self::Cm(mad) = self { Some(&mad.message) } else { None }
    }
}

/// Returns the bytes without their trailing zeros.
pub fn unpadded(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)]
}
