//! The messages and the payload of rping's protocol, for the client and the server of `ping`.

use std::time::Duration;

use ibcm::{Connection, Remote};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Failure, Result};

/// The largest ping, in bytes. rping's own limit is 65,535.
pub const MAX_PING: u32 = 1 << 20;

/// The protocol's only message, rdma-core's `struct rping_rdma_info`. The server sends it only to
/// acknowledge, and the fields then mean nothing.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Advert {
    address: U64,
    key: U32,
    length: U32,
}

pub fn advertise(connection: &Connection, memory: Remote, timeout: Duration) -> Result<()> {
    let advert = Advert {
        address: memory.address().into(),
        key: memory.key().into(),
        length: (memory.length() as u32).into(),
    };
    Ok(connection.send_timeout(advert.as_bytes(), timeout)?)
}

/// The peer's next message, unless it has disconnected.
pub fn next_advert(connection: &Connection, timeout: Duration) -> Result<Option<Remote>> {
    let Some(message) = connection.recv_timeout(timeout)? else { return Ok(None) };
    let Advert { address, key, length } = Advert::read_from_bytes(&message).map_err(|_| {
        let (peer, length) = (connection.peer_address(), message.len());
        Failure::Peer(format!("{peer} does not speak rping's protocol: it sent {length} bytes"))
    })?;
    Ok(Some(Remote::new(address.get(), key.get(), length.get().into())))
}

/// The data of a ping: text with one NUL, at its end. rdma-core's `rping_test_server` writes back
/// only up to the first NUL.
pub fn payload(sequence: u64, size: usize) -> Vec<u8> {
    let letters = b'A'..=b'z';
    let shift = (sequence % letters.len() as u64) as usize;
    let text = format!("rdma-ping-{sequence}: ").into_bytes().into_iter();
    text.chain(letters.cycle().skip(shift)).take(size - 1).chain([0]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_is_a_c_string_of_the_whole_size() {
        assert_eq!(payload(2, 18), b"rdma-ping-2: CDEF\0");
        assert_eq!(payload(0, 1), b"\0");
    }
}
