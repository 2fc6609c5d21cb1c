//! The warning about a duplicate address. It has a process to itself, because it sets the logger.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_host::addr::ipoib::{LinkAddress, Neighbours};
use ibcm_mad::Qpn;

#[test]
fn another_ports_claim_to_our_address_is_logged_every_ten_seconds() {
    static LINES: AtomicU32 = AtomicU32::new(0);
    let count = || {
        LINES.fetch_add(1, Ordering::Relaxed);
        std::io::sink()
    };
    tracing_subscriber::fmt().with_writer(count).init();
    let (now, address) = (Instant::now(), IpAddr::from([10, 0, 0, 1]));
    let [(link, mut host, ours), (_, _, theirs)] = ["fe80::1", "fe80::2"].map(|gid| {
        let link = LinkAddress { qpn: Qpn(2), gid: gid.parse().unwrap() };
        let mut host = Neighbours::<(), ()>::new(link);
        host.add_address(now, address);
        let (_, announcement) = host.poll_transmit().unwrap();
        (link, host, announcement)
    });
    host.receive(now, &ours, (), Qpn(2));
    assert_eq!(LINES.load(Ordering::Relaxed), 0);
    for second in 0..=20 {
        host.receive(now + Duration::from_secs(second), &theirs, (), Qpn(2));
    }
    assert_eq!(LINES.load(Ordering::Relaxed), 3);
    assert_eq!(host.poll_transmit(), None);
    assert_eq!(host.resolve(now, address, address, now, ()), Poll::Ready(link));
}
