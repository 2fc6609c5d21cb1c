//! Streams the MADs out of a capture.
//!
//! [`Reader`] tells the format by the first bytes. `binary` splits a pcap or pcapng into frames,
//! and `hex` rebuilds them from the `row`s of a dump. `frames` numbers and times them, and `frame`
//! finds the MAD in each, with `tunnel` for encapsulated traffic.

mod binary;
mod frame;
mod frames;
mod headers;
mod hex;
mod problems;
mod row;
mod tunnel;

use std::io::{Cursor, ErrorKind, Read};

use binary::{Records, has_magic_number};
use flate2::read::MultiGzDecoder;
use frames::{Frames, starts_a_mad};
use hex::HexDump;
pub use problems::{Error, Warning};

use crate::{Captured, Time};

type Input<'a> = Box<dyn Read + 'a>;

enum Source<'a> {
    Binary(Records<Input<'a>>),
    Text(Box<HexDump<Input<'a>>>),
}

/// The MADs of a pcap, a pcapng, a hex dump or a file of bare MADs, which may be gzipped. They are
/// of every management class, and in the file's order.
///
/// It ends after its first error. A capture with no MAD at all gives an error that says why.
pub struct Reader<'a> {
    source: Option<Source<'a>>,
    frames: Frames,
    has_header: bool,
}

/// An input's first bytes, and the whole input again.
fn peek(mut input: Input<'_>) -> Result<(Vec<u8>, Input<'_>), Error> {
    let mut magic = Vec::new();
    (&mut input).take(4).read_to_end(&mut magic)?;
    Ok((magic.clone(), Box::new(Cursor::new(magic).chain(input))))
}

impl<'a> Reader<'a> {
    /// Tells the kind of capture by its first bytes. The input needs no buffer.
    pub fn new(input: impl Read + 'a) -> Result<Self, Error> {
        let (magic, input) = match peek(Box::new(input))? {
            (magic, input) if magic.starts_with(&[0x1f, 0x8b]) => {
                peek(Box::new(MultiGzDecoder::new(input)))?
            }
            uncompressed => uncompressed,
        };
        let has_header = has_magic_number(&magic);
        let source = match magic[..] {
            [] => return Err(Error::Empty),
            [0x1f, 0x8b, ..] => return Err(Error::Compressed("zcat")),
            [0x28, 0xb5, 0x2f, 0xfd] => return Err(Error::Compressed("zstdcat")),
            [0xfd, b'7', b'z', b'X'] => return Err(Error::Compressed("xzcat")),
            _ if has_header || starts_a_mad(&magic) => Source::Binary(Records::new(input)),
            _ => Source::Text(Box::new(HexDump::new(input))),
        };
        Ok(Self { source: Some(source), frames: Frames::default(), has_header })
    }

    /// What the capture has lacked so far. Ask after the last MAD.
    pub fn warnings(&self) -> Vec<Warning> {
        if self.frames.mads > 0 { self.frames.warnings() } else { Vec::new() }
    }

    /// The time of the first frame by the capture's own clock.
    pub(crate) fn start(&self) -> Time {
        self.frames.start.unwrap_or_default()
    }

    /// The time of the latest frame so far, whatever it held.
    pub(crate) fn latest(&self) -> Time {
        self.frames.time
    }

    fn why_no_mads(&self) -> Error {
        self.frames
            .warnings()
            .first()
            .copied()
            .map_or(Error::NoMads(self.frames.count), Error::Unusable)
    }
}

impl Iterator for Reader<'_> {
    type Item = Result<Captured, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = match self.source.as_mut()? {
            Source::Binary(records) => records.next_mad(&mut self.frames),
            Source::Text(dump) => dump.next_mad(&mut self.frames),
        };
        let error = match next {
            Ok(Some(mad)) => return Some(Ok(mad)),
            Ok(None) => None,
            // The gzip decoder reports a truncated file in this way.
            Err(Error::Io(cause)) if cause.kind() == ErrorKind::UnexpectedEof => {
                self.frames.is_truncated = true;
                None
            }
            Err(error) => Some(error),
        };
        self.source = None;
        match error {
            Some(Error::Damaged { .. }) | None if self.has_header && self.frames.headers == 0 => {
                Some(Error::Header)
            }
            None if self.frames.mads == 0 => Some(self.why_no_mads()),
            error => error,
        }
        .map(Err)
    }
}
