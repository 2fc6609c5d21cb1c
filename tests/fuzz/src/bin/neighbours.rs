//! No ARP or ND frame draws an answer that is malformed.

#![no_main]

use std::net::IpAddr;
use std::time::Instant;

use ibcm_host::addr::ipoib::{LinkAddress, Neighbours};
use ibcm_mad::Qpn;

libfuzzer_sys::fuzz_target!(|frame: &[u8]| {
    let (now, qpn) = (Instant::now(), Qpn(9));
    let [mut owner, mut witness] = ["fe80::1", "fe80::2"]
        .map(|gid| Neighbours::<(), ()>::new(LinkAddress { qpn, gid: gid.parse().unwrap() }));
    owner.add_address(now, IpAddr::from([1; 4]));
    owner.add_address(now, IpAddr::from([1; 16]));
    owner.receive(now, frame, (), qpn);
    while let Some((_, answer)) = owner.poll_transmit() {
        witness.receive(now, &answer, (), qpn);
    }
    assert_eq!(witness.dropped(), 0);
});
