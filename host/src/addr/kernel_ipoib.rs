//! What the kernel's IPoIB interfaces know: their port and partition, and their neighbours' GIDs.
//!
//! Address resolution uses them where the kernel runs IPoIB. `subnet` also asks which multicast
//! groups the kernel may need, so as not to leave those.

use std::{fs, io};

use ibcm_mad::{Gid, Pkey};
use netlink_packet_route::link::{LinkAttribute, LinkLayerType, LinkMessage};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage};

use crate::addr::{NextHop, Routes};

/// An IPoIB interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ipoib {
    /// Its port's GID.
    pub gid: Gid,
    /// Its partition.
    pub pkey: Pkey,
}

/// A link address is flags, a queue pair number and then a GID.
fn gid_in(link_address: &[u8]) -> Option<Gid> {
    link_address.get(4..)?.try_into().ok().map(Gid)
}

fn partition_of(Gid([_, _, _, _, high, low, ..]): Gid) -> Pkey {
    Pkey(u16::from_be_bytes([high, low]))
}

impl Ipoib {
    fn of(link: &LinkMessage) -> Option<Self> {
        let (mut own, mut broadcast) = (None, None);
        for attribute in &link.attributes {
            match attribute {
                LinkAttribute::Address(bytes) => own = gid_in(bytes),
                LinkAttribute::Broadcast(bytes) => broadcast = gid_in(bytes),
                _ => {}
            }
        }
        let interface = Self { gid: own?, pkey: partition_of(broadcast?) };
        (link.header.link_layer_type == LinkLayerType::Infiniband).then_some(interface)
    }

    /// The IPoIB interfaces on the port with this GID, whether up or down.
    pub fn on_port(port: Gid) -> Vec<Self> {
        let read = |interface: fs::DirEntry| {
            let gid = |name| {
                let text = fs::read_to_string(interface.path().join(name)).ok()?;
                let bytes = text.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).ok());
                gid_in(&bytes.collect::<Option<Vec<_>>>()?)
            };
            // Only the GUIDs are compared, as the subnet prefix may have changed between the reads.
            let own = gid("address").filter(|own| own.0[8..] == port.0[8..])?;
            Some(Self { gid: own, pkey: partition_of(gid("broadcast")?) })
        };
        fs::read_dir("/sys/class/net").into_iter().flatten().flatten().filter_map(read).collect()
    }

    /// Whether the interface may be a member of this group. The kernel does not list its send-only
    /// groups, so this is true of every IPoIB group in the interface's partition.
    pub fn may_use(&self, group: Gid) -> bool {
        matches!(group.0, [0xff, _, 0x40 | 0x60, 0x1b, ..])
            && partition_of(group).same_partition(self.pkey)
    }
}

fn neighbour_gid(neighbour: &NeighbourMessage) -> Option<Gid> {
    neighbour.attributes.iter().find_map(|attribute| match attribute {
        NeighbourAttribute::LinkLayerAddress(bytes) => gid_in(bytes),
        _ => None,
    })
}

impl Routes {
    /// The interface with this index, if it is an IPoIB one.
    pub fn ipoib(&self, index: u32) -> io::Result<Option<Ipoib>> {
        Ok(Ipoib::of(&self.link(index)?))
    }

    /// The GID of a neighbour on an IPoIB interface, if the kernel knows it.
    pub fn ipoib_neighbour(&self, hop: NextHop) -> io::Result<Option<Gid>> {
        Ok(self.neighbour(hop)?.as_ref().and_then(neighbour_gid))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link_address(gid: &str) -> Vec<u8> {
        [&[0x80, 0, 0x04, 0x04][..], &gid.parse::<Gid>().unwrap().0].concat()
    }

    #[test]
    fn an_interface_names_its_port_and_its_partition() {
        let mut link = LinkMessage::default();
        link.attributes = vec![
            LinkAttribute::Address(link_address("fe80::2:c900:0:21")),
            LinkAttribute::Broadcast(link_address("ff12:401b:8001::ffff:ffff")),
        ];
        assert_eq!(Ipoib::of(&link), None);
        link.header.link_layer_type = LinkLayerType::Infiniband;
        assert_eq!(
            Ipoib::of(&link),
            Some(Ipoib { gid: "fe80::2:c900:0:21".parse().unwrap(), pkey: Pkey(0x8001) })
        );
    }

    #[test]
    fn an_interface_may_use_the_ipoib_groups_of_its_partition_and_no_others() {
        let interface = Ipoib { gid: Gid::default(), pkey: Pkey(0x8001) };
        for (group, expected) in [
            ("ff12:401b:8001::ffff:ffff", true),
            ("ff15:601b:8001::1:ff00:3", true),
            ("ff12:401b:ffff::ffff:ffff", false),
            ("ff12:4001:8001::1", false),
            ("ff12:a01b:8001::1", false),
        ] {
            assert_eq!(interface.may_use(group.parse().unwrap()), expected, "{group}");
        }
    }

    #[test]
    fn only_a_neighbour_on_infiniband_has_a_gid() {
        let with = |bytes| {
            let mut neighbour = NeighbourMessage::default();
            neighbour.attributes.push(NeighbourAttribute::LinkLayerAddress(bytes));
            neighbour_gid(&neighbour)
        };
        assert_eq!(
            [with(link_address("fe80::3")), with(vec![2; 6])],
            [Some("fe80::3".parse().unwrap()), None]
        );
    }
}
