//! Helpers for the wire layouts in `cm` and `sa`: 24-bit numbers, bit fields and the `layout!`
//! macro. Bit fields are counted from the most significant bit, as IBTA counts them.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// A big-endian number of three bytes.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(transparent)]
pub(crate) struct U24(pub [u8; 3]);

impl U24 {
    pub fn get(self) -> u32 {
        let [high, middle, low] = self.0;
        u32::from_be_bytes([0, high, middle, low])
    }
}

impl From<u32> for U24 {
    fn from(value: u32) -> Self {
        let [_, low_bytes @ ..] = value.to_be_bytes();
        Self(low_bytes)
    }
}

/// Cuts fields of these widths from the top of a byte.
#[inline(always)]
pub(crate) fn split<const N: usize>(byte: u8, widths: [u8; N]) -> [u8; N] {
    let (mut fields, mut left) = ([0; N], 8);
    for (field, width) in fields.iter_mut().zip(widths) {
        left -= width;
        *field = (byte >> left) & (u8::MAX >> (8 - width));
    }
    fields
}

/// The reverse of [`split`]. A value that is too wide cannot spill into its neighbour.
#[inline(always)]
pub(crate) fn join<const N: usize>(values: [u8; N], widths: [u8; N]) -> u8 {
    let mut left = 8;
    values.into_iter().zip(widths).fold(0, |byte, (value, width)| {
        left -= width;
        byte | (value & (u8::MAX >> (8 - width))) << left
    })
}

/// Declares the layout of bytes on the wire.
macro_rules! layout {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident $fields:tt) => {
        $(#[$meta])*
        #[derive(
            Clone,
            Copy,
            zerocopy::FromBytes,
            zerocopy::IntoBytes,
            zerocopy::KnownLayout,
            zerocopy::Immutable,
            zerocopy::Unaligned,
        )]
        #[repr(C)]
        $visibility struct $name $fields
    };
}
