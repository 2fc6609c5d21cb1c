//! Decodes the private data of NVMe over Fabrics, so that `summary` can name a REQ's queue and
//! `diagnosis` the reason of a REJ.

use crate::content::unpadded;

pub const PORT: u16 = 4420;

/// The little-endian word at `index` after the record format, if that format is 0.
fn word(data: &[u8], index: usize) -> Option<u16> {
    let words = data.strip_prefix(&[0, 0])?;
    words.get(2 * index..)?.first_chunk().copied().map(u16::from_le_bytes)
}

pub fn queue(data: &[u8]) -> Option<String> {
    let (id, receives, sends) = (word(data, 0)?, word(data, 1)?, u32::from(word(data, 2)?) + 1);
    (receives != 0).then(|| format!("NVMe-oF queue {id} of {sends} commands"))
}

pub fn refusal(data: &[u8]) -> Option<&'static str> {
    const REASONS: [&str; 9] = [
        "invalid private data length",
        "invalid record format",
        "invalid queue ID",
        "invalid host send queue size",
        "invalid host receive queue size",
        "no resources",
        "invalid IRD",
        "invalid ORD",
        "invalid controller ID",
    ];
    let status = word(data, 0).filter(|_| unpadded(data).len() <= 4)?;
    REASONS.get(usize::from(status).checked_sub(1)?).copied()
}
