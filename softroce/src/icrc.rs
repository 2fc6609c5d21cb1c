//! The invariant CRC that ends every RoCE v2 packet.
//!
//! It is Ethernet's CRC-32 over the IP packet, with ones for the fields that routers may change.
//! It goes on the wire with its low byte first.

use std::net::{IpAddr, SocketAddr};

use crate::packet::{BASE_HEADER, LARGEST_PACKET};

/// Its length in bytes.
pub const SIZE: usize = 4;

const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;
const UDP_HEADER: usize = 8;
const UDP: u8 = 17;

/// The ICRC that belongs in the last four bytes of this IPv4 or IPv6 packet.
/// `None` if it is too short, is not UDP, or has IP options or extension headers.
pub fn of_ip_packet(packet: &[u8]) -> Option<u32> {
    let ip_header = match *packet.first()? {
        0x45 if *packet.get(9)? == UDP => IPV4_HEADER,
        0x60..=0x6f if *packet.get(6)? == UDP => IPV6_HEADER,
        _ => return None,
    };
    let (headers, datagram) = packet.split_at_checked(ip_header + UDP_HEADER)?;
    let mut copy = [0; IPV6_HEADER + UDP_HEADER];
    copy[..headers.len()].copy_from_slice(headers);
    compute(&mut copy[..headers.len()], datagram)
}

/// Fills in the ICRC at the end of a UDP payload.
pub(crate) fn seal(from: SocketAddr, to: SocketAddr, datagram: &mut [u8]) {
    if let (Some(icrc), Some(end)) = (of_datagram(from, to, datagram), datagram.last_chunk_mut()) {
        *end = icrc.to_le_bytes();
    }
}

/// Whether a UDP payload ends in the right ICRC, for some value of IPv4's identification.
///
/// A UDP socket hides that field. But a CRC is linear: the difference from the CRC for
/// identification 0, run backwards to the field, must fit in its 16 bits.
pub(crate) fn verify(from: SocketAddr, to: SocketAddr, datagram: &[u8]) -> bool {
    let (Some(icrc), Some(end)) = (of_datagram(from, to, datagram), datagram.last_chunk()) else {
        return false;
    };
    let difference = icrc ^ u32::from_le_bytes(*end);
    let distance = FROM_IDENTIFICATION + datagram.len() - SIZE;
    let fits = |&rewind: &u32| multiply(difference, rewind) >> 16 == 0;
    difference == 0 || from.is_ipv4() && REWIND.get(distance).is_some_and(fits)
}

/// The ICRC under the headers that an unconnected socket sends: identification 0, don't fragment.
fn of_datagram(from: SocketAddr, to: SocketAddr, datagram: &[u8]) -> Option<u32> {
    let udp_length = u16::try_from(UDP_HEADER + datagram.len()).ok()?;
    let mut headers = [0; IPV6_HEADER + UDP_HEADER];
    let udp = match (from.ip(), to.ip()) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let [high, low] = udp_length.checked_add(IPV4_HEADER as u16)?.to_be_bytes();
            headers[..10].copy_from_slice(&[0x45, 0, high, low, 0, 0, 0x40, 0, 0, UDP]);
            headers[12..16].copy_from_slice(&source.octets());
            headers[16..20].copy_from_slice(&destination.octets());
            IPV4_HEADER
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            let [high, low] = udp_length.to_be_bytes();
            headers[..7].copy_from_slice(&[0x60, 0, 0, 0, high, low, UDP]);
            headers[8..24].copy_from_slice(&source.octets());
            headers[24..40].copy_from_slice(&destination.octets());
            IPV6_HEADER
        }
        _ => return None,
    };
    headers[udp..udp + 2].copy_from_slice(&from.port().to_be_bytes());
    headers[udp + 2..udp + 4].copy_from_slice(&to.port().to_be_bytes());
    headers[udp + 4..udp + 6].copy_from_slice(&udp_length.to_be_bytes());
    compute(&mut headers[..udp + UDP_HEADER], datagram)
}

fn compute(ip_and_udp: &mut [u8], datagram: &[u8]) -> Option<u32> {
    /// Stands for InfiniBand's local route header.
    const ABSENT_HEADER: [u8; 8] = [0xff; 8];
    let (base, rest) = datagram.split_last_chunk::<SIZE>()?.0.split_first_chunk::<BASE_HEADER>()?;
    let length = ip_and_udp.len();
    if length == IPV4_HEADER + UDP_HEADER {
        // Type of service, TTL and checksum.
        [ip_and_udp[1], ip_and_udp[8], ip_and_udp[10], ip_and_udp[11]] = [0xff; 4];
    } else {
        // Traffic class, flow label and hop limit.
        ip_and_udp[..4].copy_from_slice(&[0x6f, 0xff, 0xff, 0xff]);
        ip_and_udp[7] = 0xff;
    }
    // The UDP checksum, and the base header's congestion marks.
    [ip_and_udp[length - 2], ip_and_udp[length - 1]] = [0xff; 2];
    let mut base = *base;
    base[4] = 0xff;

    let mut crc = crc32fast::Hasher::new();
    for part in [&ABSENT_HEADER[..], ip_and_udp, &base, rest] {
        crc.update(part);
    }
    Some(crc.finalize())
}

/// In a CRC register the top bit is x⁰.
const ONE: u32 = 1 << 31;
const POLYNOMIAL: u32 = 0xedb8_8320;

/// Bytes from the start of IPv4's identification to the UDP payload.
const FROM_IDENTIFICATION: usize = IPV4_HEADER - 4 + UDP_HEADER;

/// Entry n is x⁻⁸ⁿ, which takes a register back by n bytes.
static REWIND: [u32; FROM_IDENTIFICATION + LARGEST_PACKET] = {
    let mut table = [0; FROM_IDENTIFICATION + LARGEST_PACKET];
    let (mut power, mut bits) = (ONE, 0);
    while bits / 8 < table.len() {
        if bits % 8 == 0 {
            table[bits / 8] = power;
        }
        power = if power & ONE == 0 { power << 1 } else { (power ^ POLYNOMIAL) << 1 | 1 };
        bits += 1;
    }
    table
};

fn multiply(left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    for power in 0..32 {
        if left & ONE >> power != 0 {
            product ^= right;
        }
        right = (right >> 1) ^ ((right & 1) * POLYNOMIAL);
    }
    product
}
