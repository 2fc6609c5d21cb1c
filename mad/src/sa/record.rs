//! The trait that each of the SA's records implements, and how records lie in a MAD: one alone, or
//! a table with a stride. `SaMad` parses and encodes its records through this.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// One of the SA's attributes.
pub(super) trait Record: Sized {
    type Layout: FromBytes + IntoBytes + Immutable;
    const SIZE: usize = size_of::<Self::Layout>();

    fn parse(wire: &Self::Layout) -> Self;
    fn encode(&self) -> Self::Layout;
}

/// How the records lie in a MAD.
#[derive(Clone, Copy)]
pub(super) enum Shape {
    None,
    One,
    Table { stride: usize },
}

pub(super) fn parse_records<R: Record>(data: &[u8], shape: Shape) -> Option<Vec<R>> {
    let parse = |bytes| R::Layout::read_from_prefix(bytes).ok().map(|(wire, _)| R::parse(&wire));
    match shape {
        Shape::None | Shape::Table { stride: 0 } => Some(Vec::new()),
        Shape::One => Some(vec![parse(data)?]),
        Shape::Table { stride } if stride < R::SIZE => None,
        Shape::Table { stride } => Some(data.chunks(stride).map_while(parse).collect()),
    }
}

/// Gives the stride, and the records at that distance.
pub(super) fn encode_records<R: Record>(records: &[R]) -> (usize, Vec<u8>) {
    let stride = R::SIZE.next_multiple_of(8);
    let mut data = vec![0; stride * records.len()];
    for (record, slot) in records.iter().zip(data.chunks_mut(stride)) {
        slot[..R::SIZE].copy_from_slice(record.encode().as_bytes());
    }
    (stride, data)
}
