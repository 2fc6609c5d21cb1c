//! What goes on the wire. Each request is one message, and gets one reply.

use std::time::Duration;

use ibcm::{Options, Remote};

pub const MAX_KEY: usize = u8::MAX as usize;
pub const MAX_VALUE: usize = 64 * 1024;
/// A client's private data: this, then its ID.
pub const GREETING: &[u8] = b"kv 1";

pub type ClientId = [u8; 16];

/// For both ends.
pub fn options() -> Options {
    Options::new()
        .message_size(2 + MAX_KEY + MAX_VALUE)
        .messages(2)
        .keepalive(Duration::from_secs(2))
        .timeout(Duration::from_secs(3))
        .resend_interval(Duration::from_millis(500))
}

/// `G` or `P`, the key's length in one byte, the key, and a put's value.
pub enum Request<'a> {
    Get { key: &'a [u8] },
    Put { key: &'a [u8], value: &'a [u8] },
}

impl<'a> Request<'a> {
    pub fn encode(&self) -> Result<Vec<u8>, String> {
        let (kind, key, value) = match *self {
            Self::Get { key } => (b'G', key, &[][..]),
            Self::Put { key, value } => (b'P', key, value),
        };
        check_limits(key, value)?;
        Ok([&[kind, key.len() as u8], key, value].concat())
    }

    pub fn decode(message: &'a [u8]) -> Result<Self, String> {
        let [kind, length, rest @ ..] = message else {
            return Err("the request is cut short".into());
        };
        let (key, value) = rest.split_at_checked((*length).into()).ok_or("the key is cut short")?;
        check_limits(key, value)?;
        match (kind, value) {
            (b'G', []) => Ok(Self::Get { key }),
            (b'P', _) => Ok(Self::Put { key, value }),
            _ => Err("the request is neither a get nor a put".into()),
        }
    }
}

fn check_limits(key: &[u8], value: &[u8]) -> Result<(), String> {
    if key.len() > MAX_KEY || value.len() > MAX_VALUE {
        return Err(format!("a key has at most {MAX_KEY} bytes, and a value {MAX_VALUE}"));
    }
    Ok(())
}

#[derive(Debug, PartialEq)]
pub enum Reply {
    Stored,
    Missing,
    /// Where to read the value. It stays there until the connection's next request.
    Found(Remote),
    Refused(String),
}

impl Reply {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Stored => b"S".into(),
            Self::Missing => b"M".into(),
            Self::Found(at) => {
                let (address, length) = (at.address().to_be_bytes(), at.length().to_be_bytes());
                [&b"F"[..], &address, &at.key().to_be_bytes(), &length].concat()
            }
            Self::Refused(reason) => [b"R", reason.as_bytes()].concat(),
        }
    }

    pub fn decode(message: &[u8]) -> Option<Self> {
        match message {
            b"S" => Some(Self::Stored),
            b"M" => Some(Self::Missing),
            [b'F', place @ ..] => {
                let (address, rest) = place.split_first_chunk()?;
                let (key, length) = rest.split_first_chunk()?;
                let length = u64::from_be_bytes(length.try_into().ok()?);
                let at =
                    Remote::new(u64::from_be_bytes(*address), u32::from_be_bytes(*key), length);
                (length <= MAX_VALUE as u64).then_some(Self::Found(at))
            }
            [b'R', reason @ ..] => Some(Self::Refused(printable(reason))),
            _ => None,
        }
    }
}

/// A peer's words, made safe for a terminal.
pub fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').escape_debug().to_string()
}
