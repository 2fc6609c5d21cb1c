//! The packet around a MAD, rebuilt from its address, as an ERF record.
//!
//! ERF lets one pcap file hold both InfiniBand and Ethernet.

use std::net::IpAddr;
use std::time::Duration;

use etherparse::PacketBuilder;
use ibcm_mad::port::{Direction, GidKind, MAD_SIZE, MadAddress, PortTables};
use ibcm_mad::{Gid, GlobalRoute, Lid, Pkey, Qpn};

const ERF_ETHERNET: u8 = 2;
const ERF_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 4;
const ROCE_V1_ETHER_TYPE: u16 = 0x8915;
const ROCE_V2_PORT: u16 = 4791;
const UD_SEND_ONLY: u8 = 0x64;
const QP1_QKEY: u32 = 0x8001_0000;
const NEXT_IS_TRANSPORT: u8 = 0x1b;

/// What a port's tables say about our end.
#[derive(Clone, Copy)]
pub struct Local {
    kind: GidKind,
    lid: Lid,
    gid: Gid,
    pkey: Pkey,
}

impl Local {
    /// Reads our end's addresses. What cannot be read is left zero, so that the MAD is still
    /// recorded.
    pub fn read(tables: &dyn PortTables, (gid_index, pkey_index): (Option<u8>, u16)) -> Self {
        let entry = gid_index.and_then(|index| tables.gid(index).ok()?);
        let lid = tables.status().map(|status| status.lid).unwrap_or_default();
        let pkeys = tables.pkeys().unwrap_or_default();
        Self {
            kind: entry.as_ref().map_or(GidKind::InfiniBand, |entry| entry.kind),
            lid,
            gid: entry.map(|entry| entry.gid).unwrap_or_default(),
            pkey: pkeys.get(usize::from(pkey_index)).copied().unwrap_or_default(),
        }
    }
}

/// The way of one MAD. Each pair is its source, then its destination.
pub struct Ends {
    direction: Direction,
    kind: GidKind,
    pub lids: [Lid; 2],
    pub gids: [Gid; 2],
    qpns: [Qpn; 2],
    pkey: Pkey,
    service_level: u8,
    route: Option<GlobalRoute>,
}

impl Ends {
    pub fn new(direction: Direction, local: &Local, peer: &MadAddress) -> Self {
        fn ordered<T>(direction: Direction, ours: T, theirs: T) -> [T; 2] {
            if direction == Direction::Sent { [ours, theirs] } else { [theirs, ours] }
        }
        let vector = peer.vector;
        Self {
            direction,
            kind: local.kind,
            lids: ordered(direction, Lid(local.lid.0 | u16::from(vector.path_bits)), vector.lid),
            gids: ordered(direction, local.gid, vector.global.unwrap_or_default().gid),
            qpns: ordered(direction, Qpn::GENERAL_SERVICES, peer.qpn),
            pkey: local.pkey,
            service_level: vector.service_level,
            route: vector.global,
        }
    }

    /// `time` counts from 1970.
    pub fn record(&self, time: Duration, mad: &[u8; MAD_SIZE]) -> Vec<u8> {
        let transport = self.transport(mad);
        let (kind, padding, packet): (_, &[u8], _) = match self.kind {
            GidKind::RoceV2 => (ERF_ETHERNET, &[0; 2], with_checksum(self.roce_v2(&transport))),
            GidKind::RoceV1 => (ERF_ETHERNET, &[0; 2], with_checksum(self.roce_v1(&transport))),
            _ => (ERF_INFINIBAND, &[], self.infiniband(&transport)),
        };
        let fraction = (u64::from(time.subsec_nanos()) << 32) / 1_000_000_000;
        let time = (time.as_secs() << 32 | fraction).to_le_bytes();
        let [whole, lost, wire] = [16 + padding.len() + packet.len(), 0, packet.len()]
            .map(|count| (count as u16).to_be_bytes());
        // The direction is stored as ERF's interface number. `decode` uses it to pair two captures.
        let direction = if self.direction == Direction::Sent { 1 } else { 2 };
        [&time[..], &[kind, ERF_VARYING_LENGTH | direction], &whole, &lost, &wire, padding, &packet]
            .concat()
    }

    /// The BTH, the DETH, the MAD and room for the invariant CRC.
    fn transport(&self, mad: &[u8]) -> Vec<u8> {
        let first = u32::from(UD_SEND_ONLY) << 24 | u32::from(self.pkey.0);
        let words = [first, self.qpns[1].0, 0, QP1_QKEY, self.qpns[0].0].map(u32::to_be_bytes);
        [words.as_flattened(), mad, &[0; 4]].concat()
    }

    fn with_global_header(&self, transport: &[u8]) -> Vec<u8> {
        let Some(route) = self.route else { return transport.to_vec() };
        let first = 6 << 28 | u32::from(route.traffic_class) << 20 | route.flow_label & 0xf_ffff;
        let (length, [from, to]) = ((transport.len() as u16).to_be_bytes(), self.gids);
        let next = [NEXT_IS_TRANSPORT, route.hop_limit];
        [&first.to_be_bytes()[..], &length, &next, &from.0, &to.0, transport].concat()
    }

    fn infiniband(&self, transport: &[u8]) -> Vec<u8> {
        let rest = self.with_global_header(transport);
        let next = if self.route.is_some() { 3 } else { 2 };
        let level = u16::from(self.service_level & 0xf) << 4;
        let header = [level | next, self.lids[1].0, (8 + rest.len() as u16) / 4, self.lids[0].0];
        [header.map(u16::to_be_bytes).as_flattened(), &rest, &[0; 2]].concat()
    }

    fn roce_v1(&self, transport: &[u8]) -> Vec<u8> {
        let rest = self.with_global_header(transport);
        [&[0; 12][..], &ROCE_V1_ETHER_TYPE.to_be_bytes(), &rest].concat()
    }

    fn roce_v2(&self, transport: &[u8]) -> Vec<u8> {
        let (ethernet, [from, to]) = (PacketBuilder::ethernet2([0; 6], [0; 6]), self.gids);
        let hops = self.route.unwrap_or_default().hop_limit;
        let ip = match (from.to_ip(), to.to_ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), hops),
            _ => ethernet.ipv6(from.0, to.0, hops),
        };
        let mut frame = Vec::new();
        ip.udp(ROCE_V2_PORT, ROCE_V2_PORT).write(&mut frame, transport).expect("a MAD fits in UDP");
        frame
    }
}

fn with_checksum(mut frame: Vec<u8>) -> Vec<u8> {
    frame.extend(crc32fast::hash(&frame).to_le_bytes());
    frame
}

/// Pads a short MAD, and cuts an SA table that the kernel has reassembled back into RMPP segments.
pub fn segments(bytes: &[u8]) -> Vec<[u8; MAD_SIZE]> {
    const HEADERS: usize = 56;
    const SA_HEADER: usize = 20;
    const FLAGS: usize = 26;
    let padded = |parts: &[&[u8]]| {
        let (mut mad, bytes) = ([0; MAD_SIZE], parts.concat());
        mad[..bytes.len()].copy_from_slice(&bytes);
        mad
    };
    if bytes.len() <= MAD_SIZE {
        return vec![padded(&[bytes])];
    }
    let (headers, data) = bytes.split_at(HEADERS);
    let chunks = data.chunks(MAD_SIZE - HEADERS);
    let count = chunks.len();
    let segment = |(number, chunk): (usize, &[u8])| {
        let (mut mad, first, last) = (padded(&[headers, chunk]), number == 1, number == count);
        mad[FLAGS] = mad[FLAGS] & !7 | 1 | u8::from(first) << 1 | u8::from(last) << 2;
        let length = match (first, last) {
            (true, _) => data.len() + count * SA_HEADER,
            (_, true) => chunk.len() + SA_HEADER,
            _ => 0,
        };
        let words = [number, length].map(|word| (word as u32).to_be_bytes());
        mad[28..36].copy_from_slice(words.as_flattened());
        mad
    };
    (1..).zip(chunks).map(segment).collect()
}

#[cfg(test)]
mod tests {
    use ibcm_mad::AddressVector;
    use ibcm_mad::cm::{CmMad, Message, Rtu};

    use super::*;
    use crate::Capture;

    #[test]
    fn each_kind_of_link_reads_back_in_both_directions() {
        let message = Message::Rtu(Rtu::new(Default::default(), Default::default()));
        let mad = CmMad { class_version: 2, transaction_id: 9, message }.encode();
        let file = tempfile::NamedTempFile::new().unwrap();
        let capture = Capture::open(file.path()).unwrap();
        capture.start().unwrap();
        let gid = |text: &str| Gid::from(text.parse::<IpAddr>().unwrap());
        let mut expected = Vec::new();
        for (kind, ours, theirs) in [
            (GidKind::RoceV2, "192.0.2.1", "192.0.2.2"),
            (GidKind::RoceV2, "2001:db8::1", "2001:db8::2"),
            (GidKind::RoceV1, "fe80::1", "fe80::2"),
            (GidKind::InfiniBand, "fec0::1", "fec0::2"),
        ] {
            let local = Local { kind, lid: Lid(4), gid: gid(ours), pkey: Pkey::DEFAULT };
            let global =
                Some(GlobalRoute { gid: gid(theirs), hop_limit: 64, ..Default::default() });
            let vector = AddressVector { lid: Lid(8), path_bits: 1, global, ..Default::default() };
            let peer = MadAddress { vector, qpn: Qpn(1), pkey_index: 0 };
            for direction in [Direction::Sent, Direction::Received] {
                capture.record(direction, &Ends::new(direction, &local, &peer), &mad);
            }
            let [ours, theirs] =
                if kind == GidKind::InfiniBand { ["LID 5", "LID 8"] } else { [ours, theirs] };
            expected.extend([format!("{ours} {theirs}"), format!("{theirs} {ours}")]);
        }
        let found = ibcm_trace::Reader::new(file.reopen().unwrap()).unwrap().map(Result::unwrap);
        let found = found.inspect(|found| assert_eq!(found.bytes[..], mad));
        let ways = found.map(|found| format!("{} {}", found.source, found.destination));
        assert_eq!(ways.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_reassembled_table_is_cut_into_numbered_segments() {
        let table: Vec<u8> = [0; 56].into_iter().chain((0..448).map(|at| (at / 2) as u8)).collect();
        let parts = segments(&table);
        let rmpp: Vec<_> = parts.iter().map(|mad| (mad[26], mad[31], [mad[34], mad[35]])).collect();
        assert_eq!(rmpp, [(3, 1, 508_u16.to_be_bytes()), (1, 2, [0, 0]), (5, 3, [0, 68])]);
        let data: Vec<u8> = parts.iter().flat_map(|mad| &mad[56..]).copied().collect();
        assert_eq!(data[..448], table[56..]);
    }
}
