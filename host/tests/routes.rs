//! The kernel's answers about loopback, and about a link in a namespace of the test's own.

use std::process::Command;
use std::time::Duration;

use ibcm_host::addr::*;
use ibcm_mad::Mtu;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

fn route(destination: &str, source: Option<&str>) -> Result<Route, ResolveError> {
    let source = source.map(|source| source.parse().unwrap());
    Routes::open().unwrap().route(destination.parse().unwrap(), source)
}

#[test]
fn a_local_address_has_no_next_hop_to_wait_for() {
    let (routes, mut watch) = (Routes::open().unwrap(), NeighbourWatch::open().unwrap());
    for (source, chosen) in [
        (None, "127.0.0.1"),
        (Some("0.0.0.0"), "127.0.0.1"),
        (Some("::"), "127.0.0.1"),
        (Some("127.0.0.2"), "127.0.0.2"),
    ] {
        let route = route("127.0.0.1:1", source).unwrap();
        assert_eq!(
            (route.source, route.next_hop, route.routed),
            (chosen.parse().unwrap(), None, false)
        );
        assert_eq!(watch.watch(&routes, &route, Duration::MAX, 7).unwrap(), Some(7));
    }
    assert_eq!((watch.next_deadline(), watch.take_resolved(&routes)), (None, vec![]));
}

#[test]
fn an_address_that_cannot_work_says_why() {
    for (destination, source, cause) in [
        ("0.0.0.0:1", None, "not the address of one host"),
        ("224.0.0.1:1", None, "not the address of one host"),
        ("127.255.255.255:1", None, "not the address of one host"),
        ("[::1]:1", Some("127.0.0.1"), "both must be IPv4 or both IPv6"),
        ("[fe80::1]:1", None, "name its interface"),
        ("127.0.0.1:1", Some("224.0.0.1"), "no route to 127.0.0.1 from 224.0.0.1"),
    ] {
        let error = route(destination, source).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_interface_is_found_by_name_and_index() {
    let routes = Routes::open().unwrap();
    let index = routes.interface_index("lo").unwrap();
    assert_eq!(routes.interface_name(index).unwrap(), "lo");
    for name in ["absent", "a name too long for any interface", "", "lo\0x"] {
        assert!(routes.interface(name).is_err(), "{name:?}");
    }
    let loopback = routes.interface("lo").unwrap();
    assert_eq!((loopback.mtu, loopback.service_level(0x10)), (Some(Mtu::Bytes4096), 0));
    assert!(!routes.knows(NextHop { address: [192, 0, 2, 1].into(), interface: index }).unwrap());
}

#[test]
fn only_a_link_local_address_gets_a_scope() {
    let scope = |ip: &str| scope_of(scoped(ip.parse().unwrap(), 1, 3));
    assert_eq!(["fe80::1", "2001:db8::1", "169.254.0.1"].map(scope), [Some(3), None, None]);
}

/// Both ends of the link are ours, so the far one answers for IPv6, and for nothing in IPv4.
const LINK: &str = "
    ip link set lo up
    ip link add near mtu 1500 type veth peer name far
    ip link set near up
    ip link set far up
    ip address add 192.0.2.1/24 dev near
    ip address add 2001:db8::1/64 dev near nodad
    ip address add fe80::1/64 dev near nodad
    ip address add fe80::2/64 dev far nodad
    ip route add 198.51.100.0/24 via 192.0.2.254 hoplimit 9
    ip route add 203.0.113.0/24 via inet6 fe80::2 dev near
";

#[test]
#[ignore = "needs user namespaces, veth and iproute2"]
fn gateways_and_neighbours_on_a_real_link() {
    if std::env::var_os("IBCM_IN_NAMESPACE").is_none() {
        let script = format!("{LINK} exec \"$0\" --ignored on_a_real_link");
        let mut command = Command::new("unshare");
        command.args(["-Urn", "sh", "-ec", &script]).arg(std::env::current_exe().unwrap());
        return assert!(command.env("IBCM_IN_NAMESPACE", "1").status().unwrap().success());
    }
    let routes = Routes::open().unwrap();
    let near = routes.interface_index("near").unwrap();
    let far_end = format!("[fe80::2%{near}]:1");
    assert_eq!(routes.interface("near").unwrap().mtu, Some(Mtu::Bytes1024));
    assert!(matches!(route("[2001:db8:1::1]:1", None), Err(ResolveError::NoRoute { .. })));
    for own in ["192.0.2.1:1", "[2001:db8::1]:1", &format!("[fe80::1%{near}]:1")] {
        assert_eq!(route(own, None).unwrap().next_hop, None, "{own}");
    }

    let mut watch = NeighbourWatch::open().unwrap();
    let mut settled = Vec::new();
    for (destination, source, hop, routed, hop_limit) in [
        ("192.0.2.9:1", "192.0.2.1", "192.0.2.9", false, 64),
        ("198.51.100.1:1", "192.0.2.1", "192.0.2.254", true, 9),
        ("203.0.113.1:1", "192.0.2.1", "fe80::2", true, 64),
        ("[2001:db8::9]:1", "2001:db8::1", "2001:db8::9", false, 64),
        (&far_end, "fe80::1", "fe80::2", false, 64),
    ] {
        let found = route(destination, None).unwrap();
        let next_hop = Some(NextHop { address: hop.parse().unwrap(), interface: near });
        assert_eq!(
            found,
            Route { source: source.parse().unwrap(), next_hop, routed, hop_limit, ..found }
        );
        let at_once = watch.watch(&routes, &found, Duration::MAX, hop).unwrap();
        settled.extend(at_once.map(|hop| (hop, true)));
    }
    while watch.next_deadline().is_some() {
        // Results are taken only after a wake-up, so the kernel's notification must end the wait.
        // The deadline cannot.
        let timeout = Timespec { tv_sec: 60, tv_nsec: 0 };
        assert_eq!(poll(&mut [PollFd::new(&watch, PollFlags::IN)], Some(&timeout)), Ok(1));
        settled.extend(watch.take_resolved(&routes));
    }
    assert_eq!(settled.len(), 5);
    assert!(settled.iter().all(|&(hop, answered)| answered == (hop == "fe80::2")), "{settled:?}");
}
