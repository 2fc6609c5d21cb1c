//! Length-checked steps through a frame's headers, for `frame` and `tunnel`.

/// Why a frame gives no MAD.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Miss {
    OtherTraffic,
    /// The frame ends before its headers say what it holds.
    ShortHeaders,
    ShortMad,
    LinkType(u32),
    TooManyTunnels,
}

pub fn split<const N: usize>(bytes: &[u8]) -> Result<(&[u8; N], &[u8]), Miss> {
    bytes.split_first_chunk().ok_or(Miss::ShortHeaders)
}

pub fn skip(bytes: &[u8], count: usize) -> Result<&[u8], Miss> {
    bytes.get(count..).ok_or(Miss::ShortHeaders)
}
