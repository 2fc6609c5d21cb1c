//! The errors that end the reading of a capture, and the warnings about parts that were skipped.
//! Each message is written to follow the file's name.

use std::io;

use super::frame::MAX_TUNNELS;

/// Why a capture cannot be read, or read further.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input failed.
    #[error("{0}")]
    Io(#[from] io::Error),
    /// It has no bytes.
    #[error("it is empty")]
    Empty,
    /// It is compressed. The field names a command that unpacks it.
    #[error("it is compressed; unpack it, or pipe it in through `{0}`")]
    Compressed(&'static str),
    /// It is a file of another kind.
    #[error("it is not a pcap, a pcapng or a hex dump")]
    NotACapture,
    /// It is a capture whose own header is cut or wrong.
    #[error("its file header is truncated or damaged")]
    Header,
    /// What follows a frame makes no sense.
    #[error("it is damaged after frame {frame}: {cause}")]
    Damaged {
        /// The last good frame.
        frame: u64,
        /// What is wrong.
        cause: String,
    },
    /// A line of a hex dump is something else.
    #[error("line {0} is not part of a hex dump")]
    NotHex(u64),
    /// A hex dump shows a capture's file, and not its frames.
    #[error(
        "it is a hex dump of a whole pcap file; give the file itself, or make it with `xxd -r`"
    )]
    DumpOfAFile,
    /// It holds no whole MAD, for this reason.
    #[error("it holds no MADs: {0}")]
    Unusable(Warning),
    /// It holds this many frames, all of other traffic.
    #[error(
        "the capture holds no MADs in its {0} frames; record while a connection is made, on UDP port \
         4791 for RoCE v2, and on the RDMA device itself if that bypasses the kernel"
    )]
    NoMads(u64),
}

/// Something that a capture lacks. The rest of it is good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Warning {
    /// It ends within the frame after this one.
    #[error("the capture is truncated after frame {0}")]
    Truncated(u64),
    /// Frames that may have held a MAD were cut short.
    #[error("a snap length of {length} bytes cut {frames} frames short; capture with `-s 0`")]
    SnapLength {
        /// How many bytes were kept of the last such frame.
        length: usize,
        /// How many frames were cut.
        frames: u64,
    },
    /// This many MADs lack their end, though the capture kept all that it saw.
    #[error("{0} MADs have fewer than 256 bytes")]
    ShortMads(u64),
    /// This many frames were skipped, as they have too many tunnels inside one another.
    #[error("{0} frames have tunnels nested more than {MAX_TUNNELS} deep")]
    TooManyTunnels(u64),
    /// This many runs of bytes in a hex dump were skipped.
    #[error("{0} pieces of the hex dump begin neither a MAD nor a frame")]
    UnknownPieces(u64),
    /// Frames of this link type were skipped.
    #[error("link type {0} is not Ethernet, Linux cooked, raw IP, ERF or InfiniBand")]
    LinkType(u32),
}
