//! The neighbours heard from lately. Entries age without a timer: an old one is just not found.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ibcm_mad::Gid;

use super::LinkAddress;

const LIFETIME: Duration = Duration::from_secs(60);
const CAPACITY: usize = 16_384;

#[derive(Default)]
pub(super) struct Cache {
    entries: HashMap<IpAddr, (LinkAddress, Instant)>,
    by_expiry: BTreeSet<(Instant, IpAddr)>,
}

impl Cache {
    pub fn get(&self, now: Instant, address: IpAddr) -> Option<LinkAddress> {
        let &(link, expiry) = self.entries.get(&address)?;
        (now < expiry).then_some(link)
    }

    pub fn insert(&mut self, now: Instant, address: IpAddr, link: LinkAddress) {
        let expiry = now + LIFETIME;
        if let Some((_, earlier)) = self.entries.insert(address, (link, expiry)) {
            self.by_expiry.remove(&(earlier, address));
        } else if self.entries.len() > CAPACITY
            && let Some((_, oldest)) = self.by_expiry.pop_first()
        {
            self.entries.remove(&oldest);
        }
        self.by_expiry.insert((expiry, address));
    }

    pub fn forget(&mut self, gid: Gid) {
        for (address, (_, expiry)) in self.entries.extract_if(|_, (link, _)| link.gid == gid) {
            self.by_expiry.remove(&(expiry, address));
        }
    }
}
