//! The private data of the commands' own requests, which must also pass by GID.

use ibcm::Address;
use ibcm::mad::cm::IpHeader;

/// By GID there is no IP header, but Linux still reads its version. So zeros take its place.
pub fn for_peer(peer: Address, message: &[u8]) -> Vec<u8> {
    let header = if peer.ip().is_some() { &[][..] } else { &[0; IpHeader::SIZE] };
    [header, message].concat()
}

/// The message in a request's private data. A listener by GID sees those zeros before it, or else
/// the IP header, whose version is zero too.
pub fn message(private_data: &[u8]) -> &[u8] {
    private_data.get(IpHeader::SIZE..).filter(|_| private_data[0] == 0).unwrap_or(private_data)
}
