//! The private data of the REQs that `bench` sends, in a form that works whether the peer is
//! addressed by IP or by GID.

use ibcm::Address;
use ibcm::mad::cm::IpHeader;

/// The private data that carries `message` to a peer. A REQ by GID has no IP header, but Linux's
/// `cma_save_ip_info` still checks the header's version, so zeros take its place.
pub fn for_peer(peer: Address, message: &[u8]) -> Vec<u8> {
    let header = if peer.ip().is_some() { &[][..] } else { &[0; IpHeader::SIZE] };
    [header, message].concat()
}

/// The message in a request's private data. A listener by GID finds it behind the zeros of
/// `for_peer` or behind the IP header, and both start with a zero.
pub fn message(private_data: &[u8]) -> &[u8] {
    private_data.get(IpHeader::SIZE..).filter(|_| private_data[0] == 0).unwrap_or(private_data)
}
