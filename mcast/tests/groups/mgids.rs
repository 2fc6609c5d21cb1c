use ibcm_mad::Pkey;
use ibcm_mad::cm::PortSpace::{InfiniBand, IpOverIb, Udp};
use ibcm_mad::port::GidKind::{RoceV1, RoceV2};
use ibcm_mcast::{GroupAddress, GroupError, infiniband_mgid, roce_mgid};

fn ip(text: &str) -> GroupAddress {
    GroupAddress::Ip(text.parse().unwrap())
}

fn gid(text: &str) -> GroupAddress {
    GroupAddress::Gid(text.parse().unwrap())
}

#[test]
fn the_signature_follows_the_port_space() {
    for (address, space, mgid) in [
        (ip("239.1.2.3"), IpOverIb, "ff12:401b:8001::f01:203"),
        (ip("239.1.2.3"), InfiniBand, "ff12:401b:8001::f01:203"),
        (ip("239.1.2.3"), Udp, "ff12:4001:8001::f01:203"),
        (ip("ff05:1:2:3:4:5:6:7"), IpOverIb, "ff12:601b:8001:3:4:5:6:7"),
        (ip("ff02::1:ff00:2"), Udp, "ff12:6001:8001::1:ff00:2"),
        (ip("255.255.255.255"), IpOverIb, "ff12:401b:8001::ffff:ffff"),
        (ip("ff12:a01b:fe80::1"), Udp, "ff12:a01b:fe80::1"),
        (gid("ff15::7"), InfiniBand, "ff15::7"),
        (ip("0.0.0.0"), Udp, "::"),
        (gid("::"), InfiniBand, "::"),
    ] {
        assert_eq!(infiniband_mgid(address, space, Pkey(1)), Ok(mgid.parse().unwrap()));
    }
}

#[test]
fn roce_maps_by_version() {
    for (address, kind, mgid) in [
        (ip("239.1.2.3"), RoceV1, "ff0e::ffff:239.1.2.3"),
        (ip("239.1.2.3"), RoceV2, "::ffff:239.1.2.3"),
        (gid("::ffff:239.1.2.3"), RoceV2, "::ffff:239.1.2.3"),
        (ip("ff05::7"), RoceV1, "ff05::7"),
    ] {
        assert_eq!(roce_mgid(address, kind), Ok(mgid.parse().unwrap()));
    }
    assert_eq!(roce_mgid(ip("ff05::7"), RoceV2), Err(GroupError::Ipv6OnRoceV2));
}

#[test]
fn other_addresses_are_refused() {
    for address in [ip("10.0.0.1"), ip("fe80::1"), gid("fe80::1"), ip("255.255.255.255")] {
        let refusal = Err(GroupError::NotMulticast(address));
        assert_eq!(infiniband_mgid(address, Udp, Pkey::DEFAULT), refusal);
        assert_eq!(roce_mgid(address, RoceV1), refusal);
    }
    assert!(roce_mgid(ip("0.0.0.0"), RoceV2).unwrap_err().to_string().contains("multicast"));
}
