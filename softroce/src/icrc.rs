//! The invariant CRC (ICRC) that ends every RoCE v2 packet. The driver fills it in when it sends a
//! packet, and verifies it when it receives one.
//!
//! The ICRC is Ethernet's CRC-32 over the IP packet, with all ones in the fields that routers may
//! change. Linux's `rxe_icrc_hdr` masks the same fields. The low byte goes on the wire first.

use std::net::{IpAddr, SocketAddr};

use crate::packet::{BTH_SIZE, ICRC_SIZE, MAX_PACKET};

/// The length of the ICRC in bytes.
pub const SIZE: usize = ICRC_SIZE;

const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;
const UDP_HEADER: usize = 8;
const UDP: u8 = 17;
/// The CRC starts with this many bytes of ones, in place of InfiniBand's local route header (LRH).
const ABSENT_HEADER: usize = 8;
const MAX_PREFIX: usize = ABSENT_HEADER + IPV6_HEADER + UDP_HEADER + BTH_SIZE;

/// The ICRC that belongs in the last four bytes of this IPv4 or IPv6 packet.
/// `None` if it is too short, is not UDP, or has IP options or extension headers.
pub fn of_ip_packet(packet: &[u8]) -> Option<u32> {
    let ip_header = match *packet.first()? {
        0x45 if *packet.get(9)? == UDP => IPV4_HEADER,
        0x60..=0x6f if *packet.get(6)? == UDP => IPV6_HEADER,
        _ => return None,
    };
    let (headers, datagram) = packet.split_at_checked(ip_header + UDP_HEADER)?;
    let mut prefix = [0xff; MAX_PREFIX];
    prefix[ABSENT_HEADER..][..headers.len()].copy_from_slice(headers);
    compute(&mut prefix, ip_header, datagram)
}

/// Fills in the ICRC at the end of a UDP payload. IPv6 has no `identification`.
pub(crate) fn fill_in(from: SocketAddr, to: SocketAddr, identification: u16, datagram: &mut [u8]) {
    let icrc = of_datagram(from, to, identification, datagram);
    if let (Some(icrc), Some(end)) = (icrc, datagram.last_chunk_mut()) {
        *end = icrc.to_le_bytes();
    }
}

/// Whether a UDP payload ends in the right ICRC, for some value of IPv4's identification and of
/// its "don't fragment" bit.
///
/// A UDP socket hides those two fields, so we first compute the CRC with `guess` as the
/// identification. A CRC is linear: if it differs from the packet's, we can run the difference
/// backwards to the fields, and accept the packet if only their 17 bits differ. A right guess only
/// saves time.
pub(crate) fn verify(from: SocketAddr, to: SocketAddr, guess: u16, datagram: &[u8]) -> bool {
    let icrc = of_datagram(from, to, guess, datagram);
    let (Some(icrc), Some(end)) = (icrc, datagram.last_chunk()) else { return false };
    let difference = icrc ^ u32::from_le_bytes(*end);
    let distance = FROM_IDENTIFICATION + datagram.len() - SIZE;
    let fits = |&rewind: &u32| multiply(difference, rewind) & !HIDDEN_BITS == 0;
    difference == 0 || from.is_ipv4() && REWIND.get(distance).is_some_and(fits)
}

/// The ICRC under the headers that our sockets send, which say "don't fragment".
fn of_datagram(
    from: SocketAddr,
    to: SocketAddr,
    identification: u16,
    datagram: &[u8],
) -> Option<u32> {
    let udp_length = u16::try_from(UDP_HEADER + datagram.len()).ok()?;
    let mut prefix = [0xff; MAX_PREFIX];
    let headers = &mut prefix[ABSENT_HEADER..];
    let udp = match (from.ip(), to.ip()) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let [high, low] = udp_length.checked_add(IPV4_HEADER as u16)?.to_be_bytes();
            headers[..10].copy_from_slice(&[0x45, 0, high, low, 0, 0, 0x40, 0, 0, UDP]);
            headers[4..6].copy_from_slice(&identification.to_be_bytes());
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
    compute(&mut prefix, udp, datagram)
}

/// Masks the variant fields and computes the CRC. `prefix` holds the ones for the LRH, then the IP
/// and UDP headers, and then room for the BTH.
#[inline(always)]
fn compute(prefix: &mut [u8; MAX_PREFIX], ip_header: usize, datagram: &[u8]) -> Option<u32> {
    let (base, rest) = datagram.split_last_chunk::<SIZE>()?.0.split_first_chunk::<BTH_SIZE>()?;
    let prefix = &mut prefix[..ABSENT_HEADER + ip_header + UDP_HEADER + BTH_SIZE];
    let (ip, after_ip) = prefix[ABSENT_HEADER..].split_at_mut(ip_header);
    if ip_header == IPV4_HEADER {
        // Type of service, TTL and checksum.
        [ip[1], ip[8], ip[10], ip[11]] = [0xff; 4];
    } else {
        // Traffic class, flow label and hop limit.
        ip[..4].copy_from_slice(&[0x6f, 0xff, 0xff, 0xff]);
        ip[7] = 0xff;
    }
    after_ip[UDP_HEADER..].copy_from_slice(base);
    // The UDP checksum, and the base header's congestion marks.
    [after_ip[6], after_ip[7], after_ip[UDP_HEADER + 4]] = [0xff; 3];

    let mut crc = crc32fast::Hasher::new();
    crc.update(prefix);
    crc.update(rest);
    Some(crc.finalize())
}

/// The identification and "don't fragment", in their word of the header with its first byte lowest.
const HIDDEN_BITS: u32 = 0x0040_ffff;
/// In a CRC register the top bit is x⁰.
const ONE: u32 = 1 << 31;
const POLYNOMIAL: u32 = 0xedb8_8320;

/// Bytes from the start of IPv4's identification to the UDP payload.
const FROM_IDENTIFICATION: usize = IPV4_HEADER - 4 + UDP_HEADER;

/// Entry n is x⁻⁸ⁿ, which takes a register back by n bytes.
static REWIND: [u32; FROM_IDENTIFICATION + MAX_PACKET] = {
    let mut table = [0; FROM_IDENTIFICATION + MAX_PACKET];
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

/// Multiplies two polynomials modulo the CRC's polynomial.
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
