//! Writes the pcap file. All stacks of a process that name the same file share one [`Capture`].

use std::collections::{BTreeMap, VecDeque};
use std::fs::{File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ibcm_mad::port::Direction;
use ibcm_sys::{Mutex, without_fork};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, ioctl_fionbio};

use super::frame::{Ends, segments};

/// How many sent MADs are recognised if they arrive at a port that writes the same file.
const REMEMBERED: usize = 4096;

/// Only the owner may read a capture, which has all that it takes to forge a connection's packets.
const MODE: u32 = 0o600;
/// The magic numbers of pcap with microseconds, pcap with nanoseconds, and pcapng.
const MAGIC_NUMBERS: [u32; 3] = [0xa1b2_c3d4, 0xa1b2_3c4d, 0x0a0d_0d0a];

/// The open captures, by device and inode. They stay open, so that a later stack appends to them.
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
    /// The new contents, held back until `start` so that a failed open leaves the old file intact.
    unwritten: Option<Vec<u8>>,
    has_failed: bool,
    sent: VecDeque<u64>,
}

impl Writer {
    /// One system call and no buffer, so that a crash loses nothing.
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Some(unwritten) = &mut self.unwritten {
            return unwritten.write_all(bytes);
        }
        self.file.write_all(bytes).inspect_err(|_| {
            // A pipe cannot be cut, but it takes a record whole or not at all.
            self.file.set_len(self.length).ok();
        })?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    fn write(&mut self, time: Duration, ends: &Ends, bytes: &[u8]) -> io::Result<()> {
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

fn require_replaceable(path: &Path, owner: u32) -> io::Result<()> {
    // Anybody can create a file in a folder such as `/tmp`, and could then read our capture.
    let folder = std::path::absolute(path)?.with_file_name("").metadata()?;
    if owner != rustix::process::geteuid().as_raw() && folder.mode() & 0o002 != 0 {
        return Err(io::Error::other(format!("that file belongs to user {owner}; name another")));
    }
    let mut start = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut start)?;
    let is_magic = |magic: &u32| start == magic.to_be_bytes() || start == magic.to_le_bytes();
    if !start.is_empty() && !MAGIC_NUMBERS.iter().any(is_magic) {
        return Err(io::Error::other(
            "that file is no capture, so it is not replaced; name another",
        ));
    }
    Ok(())
}

impl Capture {
    /// Takes the file, unless this process is writing it already. A regular one must be empty or
    /// a capture, and stays as it is until [`start`](Self::start).
    pub fn open(path: &Path) -> io::Result<Arc<Self>> {
        let file = File::options().append(true).create(true).mode(MODE).open(path)?;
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
            require_replaceable(path, metadata.uid())?;
        }
        // A pipe's reader must not be able to hold up the stack.
        ioctl_fionbio(&file, true)?;
        let unwritten = metadata.is_file().then(Vec::new);
        let mut writer =
            Writer { file, length: 0, unwritten, has_failed: false, sent: VecDeque::new() };
        writer.append(&start_pcap()?.into_inner())?;
        let (hasher, writer) = (RandomState::new(), Mutex::new(writer));
        let capture = Arc::new(Self { path: path.to_owned(), hasher, writer });
        open.insert(identity, capture.clone());
        Ok(capture)
    }

    /// Replaces what a regular file has held, once the stack is open.
    pub fn start(&self) -> io::Result<()> {
        let started = without_fork(|| {
            let writer = &mut *self.writer.lock();
            if writer.unwritten.is_some() {
                if writer.file.metadata()?.mode() & 0o077 != 0 {
                    writer.file.set_permissions(Permissions::from_mode(MODE))?;
                }
                writer.file.set_len(0)?;
            }
            writer.unwritten.take().map_or(Ok(()), |bytes| writer.append(&bytes))
        });
        started.map_err(|cause: io::Error| {
            io::Error::new(
                cause.kind(),
                format!("cannot write the capture {:?}: {cause}", self.path),
            )
        })
    }

    /// `time` counts from 1970.
    pub(super) fn write(&self, time: Duration, ends: &Ends, bytes: &[u8]) -> io::Result<()> {
        self.writer.lock().write(time, ends, bytes)
    }

    pub(super) fn record(&self, direction: Direction, ends: &Ends, bytes: &[u8]) {
        // A child of `fork` may go on writing the capture, so no fork may happen while it is
        // locked.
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
        if let Err(cause) =
            writer.write(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), ends, bytes)
            && !std::mem::replace(&mut writer.has_failed, true)
        {
            tracing::warn!("the capture {:?} is missing MADs: {cause}", self.path);
        }
    }
}
