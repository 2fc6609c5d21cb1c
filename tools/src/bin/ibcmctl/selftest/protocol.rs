//! What the two ends of a selftest say.
//!
//! A request's private data is [`ACCEPT`], [`REFUSE`] or [`LAST`]. The server answers with
//! [`ANSWER`], sends a [`Greeting`], and then echoes each message. If a message is [`WRITE_TO`] and
//! a remote, it first writes the [`pattern`] there. It echoes each datagram behind [`ANSWER`].

use std::net::Ipv4Addr;
use std::time::Duration;

use ibcm::{Options, Remote};

/// Asks the server to accept. Each request starts with a zero, which Linux reads as the version of
/// the IP header even in a REQ by GID (`cma_save_ip_info`).
pub const ACCEPT: &[u8] = b"\0selftest 1 accept";
pub const REFUSE: &[u8] = b"\0selftest 1 refuse";
/// Asks the server to accept, and to exit after this connection.
pub const LAST: &[u8] = b"\0selftest 1 last";
pub const ANSWER: &[u8] = b"selftest 1";
pub const WRITE_TO: &[u8] = b"write to ";

pub const GROUP: Ipv4Addr = Ipv4Addr::new(239, 255, 74, 79);
pub const TIMEOUT: Duration = Duration::from_secs(15);
pub const MESSAGE_SIZE: usize = 16_384;
pub const MEMORY_SIZE: usize = 1 << 20;

pub fn options() -> Options {
    Options::new().timeout(TIMEOUT).message_size(MESSAGE_SIZE)
}

/// Test data in which shifted or swapped packets are noticed.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length as u64).map(|at| (at.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect()
}

pub fn encode_remote(remote: Remote) -> Vec<u8> {
    [remote.address(), remote.key().into(), remote.length()].map(u64::to_be_bytes).concat()
}

pub fn decode_remote(bytes: &[u8]) -> Option<Remote> {
    let (&[address, key, length], []) = bytes.as_chunks() else { return None };
    let [address, key, length] = [address, key, length].map(u64::from_be_bytes);
    Some(Remote::new(address, key.try_into().ok()?, length))
}

/// The server's first message on a connection: its exposed memory, and what it supports.
pub struct Greeting {
    pub memory: Remote,
    pub has_atomics: bool,
    /// Whether the server has joined the [`GROUP`].
    pub is_member: bool,
}

impl Greeting {
    pub fn encode(&self) -> Vec<u8> {
        [vec![self.has_atomics.into(), self.is_member.into()], encode_remote(self.memory)].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[atomics, member], memory) = bytes.split_first_chunk()?;
        Some(Self {
            memory: decode_remote(memory)?,
            has_atomics: atomics != 0,
            is_member: member != 0,
        })
    }
}
