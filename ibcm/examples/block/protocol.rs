//! What goes on the wire. Each request is one message of 96 bytes, and so is its reply.

use std::time::Duration;

use ibcm::{Options, Remote};
use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const BLOCK: usize = 1 << 20;
pub const MESSAGE: usize = size_of::<Message>();
/// How many requests a client may have unanswered.
pub const MAX_CALLS: usize = 64;
/// A client's private data: this, then its ID.
pub const GREETING: &[u8] = b"block 1\n";

pub const ECHO: u8 = b'E';
pub const PUT: u8 = b'P';
pub const GET: u8 = b'G';

pub const DONE: u8 = 0;
pub const MISSING: u8 = 1;
pub const NO_SUCH_BLOCK: u8 = 2;
pub const NO_SUCH_OPERATION: u8 = 3;

pub type ClientId = [u8; 16];
pub type Payload = [u8; 64];

/// For both ends.
pub fn options() -> Options {
    Options::new()
        .keepalive(Duration::from_secs(2))
        .timeout(Duration::from_secs(3))
        .resend_interval(Duration::from_millis(500))
}

/// A reply is its request, with the status filled in.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Message {
    pub operation: u8,
    pub status: u8,
    /// Not 0 if the reply is to invalidate `key`.
    pub invalidate: u8,
    pub reserved: u8,
    /// With `address`: the block's buffer that the client has lent.
    pub key: U32,
    pub address: U64,
    /// The client's own number for the call.
    pub call: U64,
    pub block: U64,
    pub payload: Payload,
}

impl Message {
    pub fn new(operation: u8, block: u64) -> Self {
        Self { operation, block: block.into(), ..Self::new_zeroed() }
    }

    pub fn lent(&self) -> Remote {
        Remote::new(self.address.get(), self.key.get(), BLOCK as u64)
    }
}

/// A peer's words, made safe for a terminal.
pub fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').escape_debug().to_string()
}
