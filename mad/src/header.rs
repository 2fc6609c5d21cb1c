//! The 24-byte header that every MAD starts with (Linux: `struct ib_mad_hdr`). The parsers in `cm`
//! and `sa` both begin here, and share its `ParseError`.

use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32, U64};

pub(crate) const BASE_VERSION: u8 = 1;

layout! {
    pub(crate) struct Header {
        pub base_version: u8,
        pub class: u8,
        pub class_version: u8,
        pub method: u8,
        pub status: U16,
        pub class_specific: U16,
        pub transaction_id: U64,
        pub attribute: U16,
        pub reserved: U16,
        pub modifier: U32,
    }
}

impl Header {
    /// Splits a MAD of this class into its header and the rest.
    pub fn parse(bytes: &[u8], class: u8) -> Result<(&Self, &[u8]), ParseError> {
        let (header, rest) =
            Self::ref_from_prefix(bytes).map_err(|_| ParseError::Length(bytes.len()))?;
        if header.base_version != BASE_VERSION {
            return Err(ParseError::BaseVersion(header.base_version));
        }
        if header.class != class {
            return Err(ParseError::Class(header.class));
        }
        Ok((header, rest))
    }
}

/// Why some bytes are not the MAD that was expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseError {
    /// Too short or too long.
    #[error("a MAD cannot have {0} bytes")]
    Length(usize),
    /// Not base version 1.
    #[error("unknown MAD base version {0}")]
    BaseVersion(u8),
    /// Another management class.
    #[error("unexpected management class {0:#04x}")]
    Class(u8),
    /// A method that the class does not have.
    #[error("unexpected method {0:#04x}")]
    Method(u8),
    /// An attribute that the class does not have.
    #[error("unknown attribute {0:#06x}")]
    Attribute(u16),
}
