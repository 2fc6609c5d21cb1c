//! One MAD as the BPF program copies it, and the address that umad would have given it.
//!
//! The program sees only the work completion and the GRH, so the address is rebuilt here, as Linux
//! does in `ib_init_ah_attr_from_wc`.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use crate::port::{Direction, GidEntry, GidKind, MAD_SIZE, MadAddress, PortTables};
use crate::{AddressVector, Gid, GlobalRoute, Lid, Qpn};

pub(super) const GRH_SIZE: usize = 40;
/// `IB_WC_GRH`.
const HAS_GRH: u32 = 1;
/// A GRH's next header on InfiniBand and RoCE v1. On RoCE v2 it is UDP.
const NEXT_IS_TRANSPORT: u8 = 0x1b;

/// A port, by the kernel's index of its device and its number there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelPort(pub u32, pub u8);

impl KernelPort {
    /// The port as one word, in the form in which a [`Record`] starts.
    pub(super) fn word(self) -> u64 {
        zerocopy::transmute!([self.0, self.1.into()])
    }
}

/// A MAD that the kernel has sent or received.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Record {
    pub(super) device: u32,
    pub(super) port: u32,
    pub(super) time: u64,
    pub(super) qpn: u32,
    pub(super) flags: u32,
    pub(super) lid: u32,
    pub(super) pkey_index: u16,
    pub(super) gid_index: u16,
    pub(super) is_sent: u16,
    pub(super) service_level: u8,
    pub(super) path_bits: u8,
    padding: u32,
    pub(super) grh: [u8; GRH_SIZE],
    /// The MAD.
    pub mad: [u8; MAD_SIZE],
}

impl Record {
    /// Our port.
    pub fn port(&self) -> KernelPort {
        KernelPort(self.device, self.port as u8)
    }

    /// Which way it went.
    pub fn direction(&self) -> Direction {
        if self.is_sent == 0 { Direction::Received } else { Direction::Sent }
    }

    /// When, by the monotonic clock.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.time)
    }

    /// The address of its other end, unless it was for a GID that the port no longer has. A sent
    /// MAD lacks the peer's LID and GID, which only the driver knows by then.
    pub fn peer(&self, tables: &dyn PortTables) -> Option<MadAddress> {
        let Self { service_level, path_bits, pkey_index, .. } = *self;
        let mut vector = AddressVector { service_level, path_bits, ..AddressVector::default() };
        vector.lid = Lid(self.lid as u16);
        if self.direction() == Direction::Sent {
            let entry = tables.gid(self.gid_index as u8).ok()??;
            let route = GlobalRoute { gid_index: entry.index, ..GlobalRoute::default() };
            vector.global = (entry.kind != GidKind::InfiniBand).then_some(route);
        } else if self.flags & HAS_GRH != 0 {
            let mut entries = tables.gids().map_while(Result::ok);
            let (kind, route) = entries.find_map(|it| Some((it.kind, self.route_back(&it)?)))?;
            vector.global = Some(route);
            if kind != GidKind::InfiniBand {
                vector.lid = Lid(0);
            }
        }
        Some(MadAddress { vector, qpn: Qpn(self.qpn), pkey_index })
    }

    /// The route back to the sender, if the MAD was sent to this GID entry of ours. Over IPv4 the
    /// header is in the second half of the GRH, and the first half may hold anything.
    fn route_back(&self, ours: &GidEntry) -> Option<GlobalRoute> {
        let route =
            GlobalRoute { gid_index: ours.index, hop_limit: u8::MAX, ..GlobalRoute::default() };
        let (words, is_udp) = (self.grh.as_chunks::<4>().0, ours.kind == GidKind::RoceV2);
        if let (IpAddr::V4(own), true) = (ours.gid.to_ip(), is_udp) {
            let gid = IpAddr::from(Ipv4Addr::from(words[8])).into();
            return (words[5][0] == 0x45 && words[9] == own.octets())
                .then_some(GlobalRoute { gid, ..route });
        }
        let (first, gid) = (u32::from_be_bytes(words[0]), Gid(*self.grh[8..].first_chunk()?));
        let (traffic_class, flow_label) = ((first >> 20) as u8, first & 0xf_ffff);
        let is_ours = self.grh[24..] == ours.gid.0 && (self.grh[6] != NEXT_IS_TRANSPORT) == is_udp;
        is_ours.then_some(GlobalRoute { gid, traffic_class, flow_label, ..route })
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use zerocopy::FromZeros;

    use super::*;
    use crate::Pkey;
    use crate::port::PortStatus;

    struct Table(Vec<(&'static str, GidKind)>);

    fn gid(text: &str) -> Gid {
        text.parse::<IpAddr>().unwrap().into()
    }

    impl PortTables for Table {
        fn status(&self) -> io::Result<PortStatus> {
            Err(io::ErrorKind::Unsupported.into())
        }

        fn gid(&self, index: u8) -> io::Result<Option<GidEntry>> {
            let (text, kind) = self.0[usize::from(index)];
            Ok(Some(GidEntry { index, gid: gid(text), kind, interface: None }))
        }

        fn last_gid_index(&self) -> u8 {
            self.0.len() as u8 - 1
        }

        fn pkeys(&self) -> io::Result<Vec<Pkey>> {
            Ok(Vec::new())
        }
    }

    #[test]
    fn the_sender_is_found_on_each_kind_of_link() {
        use GidKind::{InfiniBand, RoceV1, RoceV2};
        let roce = Table(vec![
            ("fe80::1", RoceV1),
            ("fe80::1", RoceV2),
            ("192.0.2.1", RoceV1),
            ("192.0.2.1", RoceV2),
        ]);
        let infiniband = Table(vec![("fe80::1", InfiniBand)]);
        let full = |next, from, to| {
            [&[0x66, 0x80, 0, 9, 1, 0, next, 64][..], &gid(from).0, &gid(to).0].concat()
        };
        let ipv4 = [&[0x6f; 20][..], &[0x45; 12], &[192, 0, 2, 2, 192, 0, 2, 1]].concat();
        for (table, grh, expected) in [
            (&roce, full(0x1b, "fe80::2", "fe80::1"), Some((0, 0, "fe80::2", 104))),
            (&roce, full(17, "fe80::2", "fe80::1"), Some((0, 1, "fe80::2", 104))),
            (&roce, full(0x1b, "192.0.2.2", "192.0.2.1"), Some((0, 2, "192.0.2.2", 104))),
            (&roce, ipv4, Some((0, 3, "192.0.2.2", 0))),
            (&roce, full(17, "fe80::2", "fe80::3"), None),
            (&infiniband, full(0x1b, "fe80::2", "fe80::1"), Some((7, 0, "fe80::2", 104))),
        ] {
            let record = Record {
                flags: HAS_GRH,
                lid: 7,
                grh: grh.try_into().unwrap(),
                ..Record::new_zeroed()
            };
            let found = record.peer(table).map(|peer| {
                let route = peer.vector.global.unwrap();
                (peer.vector.lid.0, route.gid_index, route.gid, route.traffic_class)
            });
            assert_eq!(
                found,
                expected.map(|(lid, index, from, class)| (lid, index, gid(from), class))
            );
        }
        let local = Record { lid: 7, ..Record::new_zeroed() }.peer(&infiniband).unwrap().vector;
        assert_eq!((local.lid, local.global), (Lid(7), None));
    }
}
