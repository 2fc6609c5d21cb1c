//! The search for a GID entry, in tables that the test writes.

use std::io;
use std::net::IpAddr;

use ibcm_host::addr::WantedGid;
use ibcm_mad::port::GidKind::{self, InfiniBand, RoceV1, RoceV2};
use ibcm_mad::port::{GidEntry, PortStatus, PortTables};
use ibcm_mad::{Gid, Pkey};

type Row = (u8, &'static str, GidKind, &'static str);

struct Table {
    rows: Vec<Row>,
}

fn table(rows: &[Row]) -> Table {
    Table { rows: rows.to_vec() }
}

fn gid(address: &str) -> Gid {
    address.parse::<IpAddr>().unwrap().into()
}

impl PortTables for Table {
    fn status(&self) -> io::Result<PortStatus> {
        unreachable!("a search reads only GIDs")
    }

    fn gid(&self, index: u8) -> io::Result<Option<GidEntry>> {
        Ok(self.rows.iter().find(|row| row.0 == index).map(|&(_, address, kind, interface)| {
            GidEntry { index, gid: gid(address), kind, interface: Some(interface.into()) }
        }))
    }

    fn last_gid_index(&self) -> u8 {
        u8::MAX
    }

    fn pkeys(&self) -> io::Result<Vec<Pkey>> {
        unreachable!("a search reads only GIDs")
    }
}

const EITHER: &[GidKind] = &[RoceV2, RoceV1];

fn wanted(address: &str, interface: Option<&str>, kinds: &'static [GidKind]) -> WantedGid {
    WantedGid { gid: gid(address), interface: interface.map(Into::into), kinds }
}

fn find(ports: &[&dyn PortTables], wanted: &WantedGid) -> Option<(usize, u8)> {
    wanted.find(ports).unwrap().map(|(port, entry)| (port, entry.index))
}

#[test]
fn the_entry_matches_address_interface_and_best_kind() {
    let first = table(&[
        (0, "fe80::1", RoceV1, "eth0"),
        (1, "fe80::1", RoceV2, "eth0"),
        (2, "192.0.2.1", RoceV1, "eth0"),
        (3, "192.0.2.1", RoceV2, "eth0"),
        (6, "fe80::1", RoceV2, "eth0.7"),
        (7, "192.0.2.1", RoceV2, "eth0.7"),
        (255, "2001:db8::1", RoceV2, "eth0"),
    ]);
    let second = table(&[(4, "198.51.100.1", RoceV1, "eth1")]);
    for (wanted, expected) in [
        (wanted("192.0.2.1", Some("eth0"), EITHER), Some((0, 3))),
        (wanted("192.0.2.1", Some("eth0"), &[RoceV1]), Some((0, 2))),
        (wanted("192.0.2.1", Some("eth0"), &[InfiniBand, RoceV2, RoceV1]), Some((0, 3))),
        (wanted("192.0.2.1", Some("eth0.7"), EITHER), Some((0, 7))),
        (wanted("192.0.2.1", Some("eth1"), EITHER), None),
        (wanted("fe80::1", Some("eth0"), EITHER), Some((0, 1))),
        (wanted("fe80::1", Some("eth0.7"), EITHER), Some((0, 6))),
        (wanted("2001:db8::1", Some("eth0"), EITHER), Some((0, 255))),
        (wanted("198.51.100.1", None, EITHER), Some((1, 4))),
        (wanted("198.51.100.1", None, &[RoceV2]), None),
        (wanted("::192.0.2.1", None, EITHER), None),
    ] {
        assert_eq!(find(&[&first, &second], &wanted), expected, "{wanted:?}");
    }
}
