//! Streams the MADs out of a capture.

mod frame;
mod hex;
mod problems;

use std::io::{self, BufReader, Chain, Cursor, Read};
use std::time::Duration;

use frame::{Found, Miss};
use hex::HexDump;
use pcap_file::pcap::{PcapReadError, PcapReader, PcapTsResolution};
use pcap_file::pcapng::{Block, PcapNgReadError, PcapNgReader};
pub use problems::{Error, Warning};

use crate::{Captured, Endpoint};

/// Four times the largest frame that tcpdump and Wireshark write.
const BUFFER: usize = 1 << 20;

/// The input, with the bytes that told its kind put back.
type Input<R> = Chain<Cursor<Vec<u8>>, R>;

enum Source<R: Read> {
    Pcap(PcapReader<Input<R>>),
    PcapNg(PcapNgReader<Input<R>>),
    Hex(HexDump<BufReader<Input<R>>>),
}

/// The MADs of a pcap, a pcapng or a hex dump, of every management class, in the file's order.
///
/// It ends after its first error. A capture with no MAD at all gives an error that says why.
pub struct Reader<R: Read> {
    source: Option<Source<R>>,
    stats: Stats,
}

#[derive(Default)]
struct Stats {
    frames: u64,
    mads: u64,
    start: Option<Duration>,
    time: Duration,
    is_truncated: bool,
    snapped_frames: u64,
    snap_length: usize,
    short_mads: u64,
    unknown_link_type: Option<u32>,
}

#[expect(clippy::large_enum_variant, reason = "it is never stored")]
enum Step {
    Mad(Found),
    Skipped,
    End,
}

impl<R: Read> Reader<R> {
    /// Tells the kind of capture by its first bytes. The input needs no buffer.
    pub fn new(mut input: R) -> Result<Self, Error> {
        let mut magic = Vec::new();
        (&mut input).take(4).read_to_end(&mut magic)?;
        let input = Cursor::new(magic.clone()).chain(input);
        let source = match magic[..] {
            [] => return Err(Error::Empty),
            [0xa1, 0xb2, _, _] | [_, _, 0xb2, 0xa1] => {
                Source::Pcap(PcapReader::with_capacity(input, BUFFER).map_err(|_| Error::Header)?)
            }
            [0x0a, 0x0d, 0x0d, 0x0a] => Source::PcapNg(
                PcapNgReader::with_capacity(input, BUFFER).map_err(|_| Error::Header)?,
            ),
            [0x1f, 0x8b, ..] => return Err(Error::Compressed("zcat")),
            [0x28, 0xb5, 0x2f, 0xfd] => return Err(Error::Compressed("zstdcat")),
            [0xfd, b'7', b'z', b'X'] => return Err(Error::Compressed("xzcat")),
            _ => Source::Hex(HexDump::new(BufReader::new(input))),
        };
        Ok(Self { source: Some(source), stats: Stats::default() })
    }

    /// What the capture has lacked so far. Ask after the last MAD.
    pub fn warnings(&self) -> Vec<Warning> {
        let stats = &self.stats;
        let snap = Warning::SnapLength { length: stats.snap_length, frames: stats.snapped_frames };
        let warnings = [
            (stats.snapped_frames > 0).then_some(snap),
            (stats.short_mads > 0).then_some(Warning::ShortMads(stats.short_mads)),
            stats.unknown_link_type.map(Warning::LinkType),
            stats.is_truncated.then_some(Warning::Truncated(stats.frames)),
        ];
        warnings.into_iter().flatten().collect()
    }

    /// The time of the last frame so far, whatever it held.
    pub fn time(&self) -> Duration {
        self.stats.time
    }

    fn why_no_mads(&self) -> Error {
        self.warnings().first().copied().map_or(Error::NoMads(self.stats.frames), Error::Unusable)
    }
}

impl<R: Read> Iterator for Reader<R> {
    type Item = Result<Captured, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let last = loop {
            match self.source.as_mut()?.step(&mut self.stats) {
                Ok(Step::Mad((bytes, source, destination))) => {
                    self.stats.mads += 1;
                    let Stats { frames: frame, time, .. } = self.stats;
                    return Some(Ok(Captured { frame, time, source, destination, bytes }));
                }
                Ok(Step::Skipped) => {}
                Ok(Step::End) => break (self.stats.mads == 0).then(|| self.why_no_mads()),
                Err(error) => break Some(error),
            }
        };
        self.source = None;
        last.map(Err)
    }
}

impl<R: Read> Source<R> {
    fn step(&mut self, stats: &mut Stats) -> Result<Step, Error> {
        match self {
            Self::Pcap(reader) => Self::pcap(reader, stats),
            Self::PcapNg(reader) => Self::pcapng(reader, stats),
            Self::Hex(dump) => match dump.next_record() {
                Ok(record) => Ok(record.map_or(Step::End, |record| stats.dumped(&record))),
                Err(Error::NotHex(1)) => Err(Error::NotACapture),
                Err(error) => Err(error),
            },
        }
    }

    fn pcap(reader: &mut PcapReader<Input<R>>, stats: &mut Stats) -> Result<Step, Error> {
        let header = reader.header();
        // The upper bits give the length of a frame check sequence.
        let link_type = u32::from(header.datalink) & 0xffff;
        let unit = if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
        match reader.next_raw_packet() {
            None => Ok(Step::End),
            Some(Ok(packet)) => {
                let time = Duration::from_secs(packet.ts_sec.into())
                    + Duration::from_nanos(u64::from(packet.ts_frac) * unit);
                Ok(stats.frame(link_type, Some(time), &packet.data, packet.orig_len))
            }
            Some(Err(PcapReadError::Io(cause))) => stats.failed(cause),
            Some(Err(cause)) => Err(stats.damaged(cause)),
        }
    }

    fn pcapng(reader: &mut PcapNgReader<Input<R>>, stats: &mut Stats) -> Result<Step, Error> {
        let (block, state) = match reader.next_block() {
            None => return Ok(Step::End),
            Some(Ok(next)) => next,
            Some(Err(PcapNgReadError::Io(cause))) => return stats.failed(cause),
            Some(Err(cause)) => return Err(stats.damaged(cause)),
        };
        let (interface, time, data, length) = match block {
            Block::EnhancedPacket(it) => {
                (it.interface_id, Some(it.timestamp), it.data, it.original_len)
            }
            Block::Packet(it) => {
                (it.interface_id.into(), Some(it.timestamp), it.data, it.original_len)
            }
            Block::SimplePacket(it) => (0, None, it.data, it.original_len),
            _ => return Ok(Step::Skipped),
        };
        let interface = state.interfaces().get(interface as usize);
        let interface = interface.ok_or_else(|| stats.damaged("a frame of no interface"))?;
        Ok(stats.frame(interface.linktype.into(), time, &data, length))
    }
}

impl Stats {
    fn frame(&mut self, link_type: u32, time: Option<Duration>, data: &[u8], length: u32) -> Step {
        self.frames += 1;
        if let Some(time) = frame::own_time(link_type, data).or(time) {
            self.time = time.saturating_sub(*self.start.get_or_insert(time));
        }
        match frame::dissect(link_type, data) {
            Ok(found) => return Step::Mad(found),
            Err(Miss::ShortHeaders | Miss::ShortMad) if data.len() < length as usize => {
                self.snapped_frames += 1;
                self.snap_length = data.len();
            }
            Err(Miss::ShortMad) => self.short_mads += 1,
            Err(Miss::LinkType(unknown)) => self.unknown_link_type = Some(unknown),
            Err(Miss::ShortHeaders | Miss::OtherTraffic) => {}
        }
        Step::Skipped
    }

    fn dumped(&mut self, record: &[u8]) -> Step {
        if !hex::starts_a_mad(record) {
            return self.frame(frame::ETHERNET, None, record, 0);
        }
        self.frames += 1;
        self.short_mads += u64::from(record.len() < 256);
        let found = |mad| Step::Mad((mad, Endpoint::Unknown, Endpoint::Unknown));
        record.try_into().map_or(Step::Skipped, found)
    }

    fn failed(&mut self, cause: io::Error) -> Result<Step, Error> {
        self.is_truncated = cause.kind() == io::ErrorKind::UnexpectedEof;
        if self.is_truncated { Ok(Step::End) } else { Err(cause.into()) }
    }

    fn damaged(&self, cause: impl ToString) -> Error {
        Error::Damaged { frame: self.frames, cause: cause.to_string() }
    }
}
