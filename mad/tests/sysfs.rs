//! Hardware ports, read from a folder that is laid out like `/sys/class`.

use std::fs;
use std::io::ErrorKind;

use ibcm_mad::port::{
    GidKind, HardwarePort, LinkLayer, PortState, PortTables, UmadError, UmadPort,
};
use ibcm_mad::{Guid, Lid, Mtu, Pkey};
use tempfile::TempDir;

const LINK_LOCAL: &str = "fe80:0000:0000:0000:0000:00ff:fe00:0012";

/// One device with one port. Files are named from that port's folder.
struct Tree(TempDir);

impl Tree {
    fn new(link_layer: &str) -> Self {
        let tree = Self(TempDir::new().unwrap());
        tree.write(&[
            ("link_layer", link_layer),
            ("../../node_type", "1: CA"),
            ("../../node_guid", "0002:c903:00ab:cdef"),
            ("state", "4: ACTIVE"),
            ("lid", "0x1a"),
            ("lid_mask_count", "2"),
            ("sm_lid", "0x3"),
            ("sm_sl", "5"),
            ("gids/0", LINK_LOCAL),
            ("gid_attrs/types/0", "IB/RoCE v1"),
        ]);
        tree
    }

    fn write(&self, files: &[(&str, &str)]) {
        for (name, text) in files {
            let file = self.0.path().join("infiniband/dev0/ports/1").join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        }
    }

    fn port(&self) -> HardwarePort {
        HardwarePort::all_under(self.0.path()).unwrap().remove(0)
    }

    fn gids(&self) -> Vec<(u8, GidKind, Option<String>)> {
        let port: &dyn PortTables = &self.port();
        port.gids().map(Result::unwrap).map(|gid| (gid.index, gid.kind, gid.interface)).collect()
    }
}

#[test]
fn ports_are_sorted_by_name_and_number() {
    let tree = Tree::new("Ethernet");
    tree.write(&[("../10/state", ""), ("../2/state", ""), ("../../../abc/ports/3/state", "")]);
    let ports = HardwarePort::all_under(tree.0.path()).unwrap();
    let names: Vec<_> = ports.iter().map(|port| (port.device(), port.number())).collect();
    assert_eq!(names, [("abc", 3), ("dev0", 1), ("dev0", 2), ("dev0", 10)]);
    assert!(HardwarePort::all_under(&tree.0.path().join("absent")).unwrap().is_empty());
}

#[test]
fn an_infiniband_port_has_lids_and_partitions() {
    let tree = Tree::new("InfiniBand");
    tree.write(&[("pkeys/0", "0xffff"), ("pkeys/1", "0x8001")]);
    tree.write(&[("gids/1", "fe80::"), ("gid_attrs/types/1", "IB/RoCE v1")]);
    let status = tree.port().status().unwrap();
    assert_eq!((status.state, status.link_layer), (PortState::Active, LinkLayer::InfiniBand));
    assert_eq!((status.node_guid, status.lid), (Guid(0x2_c903_00ab_cdef), Lid(26)));
    assert_eq!((status.lid_mask_bits, status.sm_lid, status.sm_service_level), (2, Lid(3), 5));
    assert_eq!(tree.port().pkeys().unwrap(), [Pkey::DEFAULT, Pkey(0x8001)]);
    assert_eq!(tree.gids(), [(0, GidKind::InfiniBand, None)]);
}

#[test]
fn a_roce_port_has_holes_in_its_table_and_its_interfaces_mtu() {
    let tree = Tree::new("Ethernet");
    tree.write(&[("gid_attrs/ndevs/0", "eth0"), ("../../../../net/eth0/mtu", "1500")]);
    tree.write(&[("gids/1", "::"), ("gids/2", "2001:db8::")]);
    tree.write(&[("gid_attrs/types/2", "RoCE v2"), ("gid_attrs/ndevs/2", "eth0.7")]);
    let expected =
        [(0, GidKind::RoceV1, Some("eth0".into())), (2, GidKind::RoceV2, Some("eth0.7".into()))];
    assert_eq!(tree.gids(), expected);
    assert_eq!(tree.port().status().unwrap().mtu, Mtu::Bytes1024);
}

#[test]
fn a_file_of_nonsense_is_named_in_the_error() {
    let tree = Tree::new("Ethernet");
    tree.write(&[("lid", "0x10000"), ("gids/0", "nonsense")]);
    let port = tree.port();
    for (error, file) in [(port.status().unwrap_err(), "/lid"), (port.gid(0).unwrap_err(), "/0")] {
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        assert!(error.to_string().ends_with(file), "{error}");
    }
}

#[test]
fn a_claim_says_what_is_in_its_way() {
    let tree = Tree::new("Ethernet");
    let claim = || UmadPort::claim_cm(&tree.port()).err().unwrap();
    let umad =
        |file: &str, text| tree.write(&[(&format!("../../../../infiniband_mad/{file}"), text)]);
    assert!(matches!(claim(), UmadError::ModuleMissing));
    umad("abi_version", "6");
    assert!(matches!(claim(), UmadError::AbiVersion(6)));
    umad("abi_version", "5");
    umad("umad-of-a-test/ibdev", "dev0");
    umad("umad-of-a-test/port", "2");
    assert!(matches!(claim(), UmadError::Io(_)));
    umad("umad-of-a-test/port", "1");
    assert!(matches!(claim(), UmadError::NodeMissing(node) if node.ends_with("umad-of-a-test")));
    tree.write(&[("../../node_type", "4: RNIC")]);
    assert!(matches!(claim(), UmadError::Iwarp));
}

#[test]
fn a_verbs_node_that_cannot_be_read_is_not_taken_for_a_removed_one() {
    let tree = Tree::new("Ethernet");
    let nodes = tree.0.path().join("infiniband_verbs");
    tree.write(&[("../../../../infiniband_verbs/abi_version", "6")]);
    assert_eq!(tree.port().incarnation().unwrap(), None);
    fs::create_dir_all(nodes.join("uverbs0/ibdev")).unwrap();
    assert!(tree.port().incarnation().is_err());
    fs::remove_dir(nodes.join("uverbs0/ibdev")).unwrap();
    fs::write(nodes.join("uverbs0/ibdev"), "dev0").unwrap();
    assert!(tree.port().incarnation().unwrap().is_some());
}
