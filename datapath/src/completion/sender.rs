//! Who sent a datagram, read from its work completion and from the first 40 bytes of its buffer.
//!
//! Those bytes hold a GRH, an IPv6 header, or an IPv4 header in their second half. The completion
//! queue fills in a `Sender` for each receive of a UD queue pair.

use std::array;
use std::net::IpAddr;

use ibcm_mad::{AddressVector, Gid, GlobalRoute, Lid, Psn, Qpn};

use crate::Buffers;
use crate::backend::{WorkCompletion, completion_flag};

/// The bytes at the start of every datagram receive that the device keeps for the GRH.
#[doc(alias = "grh")]
pub const HEADER_ROOM: usize = 40;

const IPV4_SIZE: usize = 20;
const UDP: u8 = 17;
const ECN_BITS: u8 = 0b11;

/// The source of a received datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sender {
    /// Its queue pair.
    #[doc(alias = "src_qp")]
    pub qpn: Qpn,
    /// Its LID, or that of the last router; 0 on RoCE.
    #[doc(alias = "slid")]
    pub lid: Lid,
    /// The datagram's service level; 0 on RoCE, where mlx5 and bnxt_re report a packet type there.
    pub service_level: u8,
    /// Which of our LIDs it came to; 0 on RoCE, and for a multicast.
    #[doc(alias = "dlid_path_bits")]
    pub path_bits: u8,
    /// Present on RoCE, for a multicast, and across InfiniBand subnets.
    pub global: Option<SenderRoute>,
}

/// What a datagram's global route header (`ibv_grh`) said, or on RoCE v2 its IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias("ibv_grh", "grh"))]
pub struct SenderRoute {
    /// The sender's GID.
    pub source: Gid,
    /// Ours, or the group's.
    pub destination: Gid,
    /// The traffic class, or type of service.
    pub traffic_class: u8,
    /// The flow label; 0 over IPv4.
    pub flow_label: u32,
}

impl Sender {
    pub(super) fn of(work: &WorkCompletion, buffers: &Buffers, on_ethernet: bool) -> Self {
        let has_header = work.flags & completion_flag::GLOBAL_HEADER != 0;
        let room = buffers.first().and_then(|first| first.first_chunk()).filter(|_| has_header);
        let (global, over_udp) = room.map(SenderRoute::read).unzip();
        let is_roce = on_ethernet || over_udp == Some(true);
        let to_group = global.is_some_and(|route| route.destination.to_ip().is_multicast());
        Self {
            qpn: Qpn(work.source_qpn & Psn::MASK),
            lid: Lid(if is_roce { 0 } else { work.source_lid }),
            service_level: if is_roce { 0 } else { work.service_level },
            path_bits: if is_roce || to_group { 0 } else { work.path_bits },
            global,
        }
    }

    /// The address for a reply to the sender (`ibv_init_ah_from_wc`), even if it sent to a group.
    /// `gid_index` is the entry of our port's GID table to reply from, which on InfiniBand is
    /// nearly always 0.
    #[doc(alias = "ibv_init_ah_from_wc")]
    pub fn way_back(&self, gid_index: u8) -> AddressVector {
        // On RoCE the low two bits of the traffic class are ECN marks, which a reply must not
        // repeat.
        let congestion_bits = if self.lid == Lid(0) { ECN_BITS } else { 0 };
        AddressVector {
            lid: self.lid,
            service_level: self.service_level,
            path_bits: self.path_bits,
            rate: 0,
            global: self.global.map(|route| GlobalRoute {
                gid: route.source,
                gid_index,
                hop_limit: u8::MAX,
                traffic_class: route.traffic_class & !congestion_bits,
                flow_label: route.flow_label,
            }),
        }
    }
}

impl SenderRoute {
    /// Parses the header, and also returns whether UDP follows it, which it does only on RoCE v2.
    fn read(room: &[u8; HEADER_ROOM]) -> (Self, bool) {
        let ipv4: [u8; IPV4_SIZE] = field(room, HEADER_ROOM - IPV4_SIZE);
        // Stale bytes before an IPv4 header may look like a GRH, and a GRH's GIDs may look like
        // IPv4. The checksum then decides, as in `ib_get_rdma_header_version` in Linux.
        if ipv4[0] >> 4 == 4 && (room[0] >> 4 != 6 || is_valid_ipv4(&ipv4)) {
            let gid = |offset| Gid::from(IpAddr::from(field::<4>(&ipv4, offset)));
            let (source, destination) = (gid(12), gid(16));
            return (Self { source, destination, traffic_class: ipv4[1], flow_label: 0 }, true);
        }
        let first_word = u32::from_be_bytes(field(room, 0));
        let route = Self {
            source: Gid(field(room, 8)),
            destination: Gid(field(room, 24)),
            traffic_class: (first_word >> 20) as u8,
            flow_label: first_word & 0xf_ffff,
        };
        (route, room[6] == UDP)
    }
}

/// Whether it has no options, carries UDP, and has the right checksum.
fn is_valid_ipv4(ipv4: &[u8; IPV4_SIZE]) -> bool {
    let words = ipv4.chunks(2).map(|word| u32::from(u16::from_be_bytes(field(word, 0))));
    ipv4[0] == 0x45 && ipv4[9] == UDP && words.sum::<u32>() % 0xffff == 0
}

fn field<const SIZE: usize>(bytes: &[u8], offset: usize) -> [u8; SIZE] {
    array::from_fn(|index| bytes[offset + index])
}
