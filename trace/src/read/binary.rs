//! Reads binary captures: pcap, pcapng, or bare MADs of 256 bytes. A new file header may come at
//! any record, so files that were joined by `cat` work too. Each frame goes to `Frames`.

use std::io::{self, Read};
use std::time::Duration;

use pcap_file::pcap::{PcapParseError, PcapParser, PcapTsResolution};
use pcap_file::pcapng::{Block, PcapNgParseError, PcapNgParser};

use super::frames::{Frames, starts_a_mad};
use super::problems::Error;
use crate::{Captured, Time};

const FIRST_BUFFER: usize = 1 << 16;
/// Sixteen times the largest frame that tcpdump and Wireshark write.
const MAX_RECORD: usize = 4 << 20;

pub struct Records<R> {
    input: R,
    /// What is between `start` and `end` has been read, and not yet parsed.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    format: Format,
}

enum Format {
    /// Bare MADs. This is also the state before a file's header has been read.
    Mads,
    Pcap(PcapParser),
    PcapNg(Box<PcapNgParser>),
}

enum Unparsed {
    Incomplete,
    Damaged(String),
}

impl From<PcapParseError> for Unparsed {
    fn from(cause: PcapParseError) -> Self {
        match cause {
            PcapParseError::IncompleteBuffer(..) => Self::Incomplete,
            cause => Self::Damaged(cause.to_string()),
        }
    }
}

impl From<PcapNgParseError> for Unparsed {
    fn from(cause: PcapNgParseError) -> Self {
        match cause {
            PcapNgParseError::IncompleteBuffer(..) => Self::Incomplete,
            cause => Self::Damaged(cause.to_string()),
        }
    }
}

/// Whether these are the first bytes of a pcap or a pcapng.
pub fn has_magic_number(bytes: &[u8]) -> bool {
    matches!(bytes, [0xa1, 0xb2, _, _, ..] | [_, _, 0xb2, 0xa1, ..] | [0x0a, 0x0d, 0x0d, 0x0a, ..])
}

impl<R: Read> Records<R> {
    pub fn new(input: R) -> Self {
        Self { input, buffer: vec![0; FIRST_BUFFER], start: 0, end: 0, format: Format::Mads }
    }

    pub fn next_mad(&mut self, frames: &mut Frames) -> Result<Option<Captured>, Error> {
        loop {
            match self.format.parse(&self.buffer[self.start..self.end], frames) {
                Ok((rest, mad)) => {
                    self.start = self.end - rest.len();
                    if mad.is_some() {
                        return Ok(mad);
                    }
                }
                Err(Unparsed::Damaged(cause)) => return Err(frames.damaged(cause)),
                Err(Unparsed::Incomplete) => {
                    let is_too_long = self.end - self.start == MAX_RECORD;
                    if !is_too_long && self.read_more()? {
                        continue;
                    } else if self.buffer[self.start..self.end].starts_with(&[0x1f, 0x8b, 8]) {
                        return Err(frames.damaged("a gzipped file follows; give it separately"));
                    } else if is_too_long {
                        return Err(frames.damaged("a record is longer than 4 MiB"));
                    }
                    frames.is_truncated = self.start < self.end;
                    return Ok(None);
                }
            }
        }
    }

    fn read_more(&mut self) -> io::Result<bool> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        if self.end == self.buffer.len() {
            self.buffer.resize(2 * self.end, 0);
        }
        let count = self.input.read(&mut self.buffer[self.end..])?;
        self.end += count;
        Ok(count > 0)
    }
}

impl Format {
    /// Takes one header or record. Gives the bytes after it, and its MAD if it has one.
    fn parse<'a>(
        &mut self,
        bytes: &'a [u8],
        frames: &mut Frames,
    ) -> Result<(&'a [u8], Option<Captured>), Unparsed> {
        // A record's time could look like a magic number, but not with the version after it too.
        let (rest, format) =
            match (bytes.first_chunk::<12>().ok_or(Unparsed::Incomplete)?, &mut *self) {
                ([0xa1, 0xb2, _, _, 0, 2, 0, _, ..] | [_, _, 0xb2, 0xa1, 2, 0, _, 0, ..], _) => {
                    PcapParser::new(bytes).map(|(rest, parser)| (rest, Self::Pcap(parser)))?
                }
                ([0x0a, 0x0d, 0x0d, 0x0a, .., 0x1a, 0x2b, 0x3c, 0x4d], _)
                | ([0x0a, 0x0d, 0x0d, 0x0a, .., 0x4d, 0x3c, 0x2b, 0x1a], _) => {
                    PcapNgParser::new(bytes)
                        .map(|(rest, parser)| (rest, Self::PcapNg(parser.into())))?
                }
                (_, Self::Pcap(parser)) => return pcap(parser, bytes, frames),
                (_, Self::PcapNg(parser)) => return pcapng(parser, bytes, frames),
                (_, Self::Mads) if starts_a_mad(bytes) => {
                    let (mad, rest) = bytes.split_at_checked(256).ok_or(Unparsed::Incomplete)?;
                    return Ok((rest, frames.dumped(None, mad)));
                }
                (_, Self::Mads) => {
                    return Err(Unparsed::Damaged("no MAD of 256 bytes follows".into()));
                }
            };
        *self = format;
        frames.headers = frames.headers.wrapping_add(1);
        Ok((rest, None))
    }
}

fn pcap<'a>(
    parser: &PcapParser,
    bytes: &'a [u8],
    frames: &mut Frames,
) -> Result<(&'a [u8], Option<Captured>), Unparsed> {
    let (header, (rest, packet)) = (parser.header(), parser.next_raw_packet(bytes)?);
    // The upper bits give the length of a frame check sequence.
    let link_type = u32::from(header.datalink) & 0xffff;
    let unit = if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
    let time = Time(i64::from(packet.ts_frac) * unit) + Duration::from_secs(packet.ts_sec.into());
    Ok((rest, frames.captured(link_type, Some((time, Time(unit))), &packet.data, packet.orig_len)))
}

fn pcapng<'a>(
    parser: &mut PcapNgParser,
    bytes: &'a [u8],
    frames: &mut Frames,
) -> Result<(&'a [u8], Option<Captured>), Unparsed> {
    let (rest, block) = parser.next_block(bytes)?;
    let (interface, time, data, length) = match block {
        Block::EnhancedPacket(it) => {
            (it.interface_id, Some(it.timestamp), it.data, it.original_len)
        }
        Block::Packet(it) => (it.interface_id.into(), Some(it.timestamp), it.data, it.original_len),
        Block::SimplePacket(it) => (0, None, it.data, it.original_len),
        _ => return Ok((rest, None)),
    };
    let interface = parser.interfaces().get(interface as usize);
    let interface = interface.ok_or_else(|| Unparsed::Damaged("a frame of no interface".into()))?;
    let time = time.map(|time| (time.into(), interface.ts_resolution().decode_timestamp(1).into()));
    Ok((rest, frames.captured(interface.linktype.into(), time, &data, length)))
}
