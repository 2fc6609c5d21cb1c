//! ARP and neighbour discovery over IPoIB, on a virtual clock.

mod frames;
mod lookups;

use std::iter::from_fn;
use std::net::IpAddr;
use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_host::addr::ipoib::{LinkAddress, Neighbours, To};
use ibcm_mad::{Gid, Qpn};

/// Differs from every link address, to show which of the two an answer uses.
const SENDING_QPN: Qpn = Qpn(0x777);
const WAY_BACK: char = 'r';
const FAMILIES: [fn(u32) -> IpAddr; 2] = [v4, v6];

fn v4(host: u32) -> IpAddr {
    IpAddr::V4((10 << 24 | host).into())
}

fn v6(host: u32) -> IpAddr {
    IpAddr::V6((0xfd00 << 112 | u128::from(host)).into())
}

fn link(port: u32) -> LinkAddress {
    LinkAddress { qpn: Qpn(0x10_0000 + port), gid: Gid::from(v6(port)) }
}

struct Host {
    table: Neighbours<u32, char>,
    address: IpAddr,
    announcement: (To<char>, Vec<u8>),
    start: Instant,
    now: Instant,
}

impl Host {
    fn new(port: u32, address: IpAddr) -> Self {
        let (mut table, now) = (Neighbours::new(link(port)), Instant::now());
        table.add_address(now, address);
        let announcement = table.poll_transmit().unwrap();
        Self { table, address, announcement, start: now, now }
    }

    fn resolve(&mut self, target: IpAddr, waiter: u32) -> Poll<LinkAddress> {
        let deadline = self.now + Duration::from_secs(100);
        self.table.resolve(self.now, self.address, target, deadline, waiter)
    }

    fn request_for(&mut self, target: IpAddr) -> Vec<u8> {
        assert!(self.resolve(target, 0).is_pending());
        self.sent().pop().unwrap().1
    }

    fn receive(&mut self, frame: &[u8]) {
        self.table.receive(self.now, frame, WAY_BACK, SENDING_QPN);
    }

    fn sent(&mut self) -> Vec<(To<char>, Vec<u8>)> {
        from_fn(|| self.table.poll_transmit()).collect()
    }

    fn answers(&mut self) -> Vec<(u32, Option<LinkAddress>)> {
        from_fn(|| self.table.poll_answer()).collect()
    }

    /// Runs until no timer is left. Returns the time in milliseconds of each request, and of each
    /// waiter's failure.
    fn run(&mut self) -> (Vec<u128>, Vec<(u32, u128)>) {
        let (mut requests, mut refusals) = (Vec::new(), Vec::new());
        loop {
            let at = (self.now - self.start).as_millis();
            requests.extend(self.sent().iter().map(|_| at));
            for (waiter, answer) in self.answers() {
                assert_eq!(answer, None);
                refusals.push((waiter, at));
            }
            let Some(next) = self.table.next_deadline() else { return (requests, refusals) };
            self.now = next;
            self.table.handle_timers(next);
        }
    }
}

/// What host 1 asks host 2, and the answer.
fn exchange(ip: fn(u32) -> IpAddr) -> [Vec<u8>; 2] {
    let request = Host::new(1, ip(1)).request_for(ip(2));
    let mut owner = Host::new(2, ip(2));
    owner.receive(&request);
    [request, owner.sent().remove(0).1]
}
