//! The pcap file, which the stacks of a process share.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use ibcm_mad::port::Direction;
use ibcm_sys::{Mutex, without_fork};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, ioctl_fionbio};

use super::frame::{Ends, segments};

/// How many sent MADs are recognised if they arrive at a port that writes the same file.
const REMEMBERED: usize = 4096;

/// By device and inode. They stay, so that a later stack adds to what an earlier one wrote.
static OPEN: Mutex<BTreeMap<(u64, u64), Arc<Capture>>> = Mutex::new(BTreeMap::new());

/// A pcap file that MADs are written to.
pub struct Capture {
    path: PathBuf,
    hasher: RandomState,
    writer: Mutex<Writer>,
}

struct Writer {
    file: File,
    /// Up to the end of the last whole record.
    length: u64,
    has_failed: bool,
    sent: VecDeque<u64>,
}

impl Writer {
    /// One system call and no buffer, so that a crash loses nothing.
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes).inspect_err(|_| {
            // A pipe cannot be cut, but it takes a record whole or not at all.
            self.file.set_len(self.length).ok();
        })?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    fn write(&mut self, ends: &Ends, bytes: &[u8]) -> io::Result<()> {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        for mad in segments(bytes) {
            let record = ends.record(time, &mad);
            let packet =
                PcapPacket::new(time, record.len() as u32, record).map_err(io::Error::other)?;
            // PcapWriter writes a record field by field, so it gets a buffer.
            let mut pcap = start_pcap()?;
            let length = pcap.write_packet(&packet).map_err(io::Error::other)?;
            let bytes = pcap.into_inner();
            self.append(&bytes[bytes.len() - length..])?;
        }
        Ok(())
    }
}

fn start_pcap() -> io::Result<PcapWriter<Vec<u8>>> {
    let header = PcapHeader { datalink: DataLink::ERF, ..PcapHeader::default() };
    PcapWriter::with_header(Vec::new(), header).map_err(io::Error::other)
}

impl Capture {
    /// Replaces the file, unless this process is writing it already.
    pub fn open(path: &Path) -> io::Result<Arc<Self>> {
        let file = File::options().append(true).create(true).open(path)?;
        without_fork(|| Self::of_file(path, file))
    }

    fn of_file(path: &Path, file: File) -> io::Result<Arc<Self>> {
        let metadata = file.metadata()?;
        let (mut open, identity) = (OPEN.lock(), (metadata.dev(), metadata.ino()));
        if let Some(capture) = open.get(&identity) {
            return Ok(capture.clone());
        }
        if metadata.is_file() {
            flock(&file, FlockOperation::NonBlockingLockExclusive).map_err(
                |errno| match errno {
                    Errno::WOULDBLOCK => io::Error::other("another process is writing it"),
                    _ => errno.into(),
                },
            )?;
            file.set_len(0)?;
        }
        // A pipe's reader must not be able to hold up the stack.
        ioctl_fionbio(&file, true)?;
        let mut writer = Writer { file, length: 0, has_failed: false, sent: VecDeque::new() };
        writer.append(&start_pcap()?.into_inner())?;
        let (hasher, writer) = (RandomState::new(), Mutex::new(writer));
        let capture = Arc::new(Self { path: path.to_owned(), hasher, writer });
        open.insert(identity, capture.clone());
        Ok(capture)
    }

    pub(super) fn record(&self, direction: Direction, ends: &Ends, bytes: &[u8]) {
        // A child of `fork` may go on writing it.
        without_fork(|| self.record_alone(direction, ends, bytes));
    }

    fn record_alone(&self, direction: Direction, ends: &Ends, bytes: &[u8]) {
        let writer = &mut *self.writer.lock();
        // A MAD between two of our ports crossed the wire once, and a second copy would look like
        // a resend. umad changes the upper half of its transaction ID on the way.
        let print = self.hasher.hash_one((ends.lids, ends.gids, bytes.get(12..)));
        if direction == Direction::Sent {
            writer.sent.truncate(REMEMBERED - 1);
            writer.sent.push_front(print);
        } else if let Some(at) = writer.sent.iter().position(|&sent| sent == print) {
            writer.sent.remove(at);
            return;
        }
        if let Err(cause) = writer.write(ends, bytes)
            && !std::mem::replace(&mut writer.has_failed, true)
        {
            tracing::warn!("the capture {:?} is missing MADs: {cause}", self.path);
        }
    }
}
