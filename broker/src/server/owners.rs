//! Finds the owner of a queue pair that a client's MAD names. The quick lookup runs on the server's
//! thread, and the slow listing on a worker.
//!
//! A queue pair in RESET shows only in a listing of all its device's. A client's packets are held
//! from such a MAD on, so that they keep their order, and one listing serves all that are held.

use std::io;
use std::sync::{Arc, mpsc};
use std::task::Poll;

use foldhash::HashSet;
use ibcm_host::addr::{Lister, Listing, Owner, QueuePairOwners};
use ibcm_mad::Qpn;
use ibcm_sys::{Mutex, Poller, workers};

pub(super) struct Owners {
    quick: QueuePairOwners,
    lister: Arc<Mutex<Lister>>,
    /// The devices for the next listing.
    wanted: HashSet<String>,
    under_way: Option<mpsc::Receiver<Listing>>,
    /// How many listings have begun. A listing is valid only for packets that came before it began.
    pub begun: u64,
    /// The finished listing while its packets are being handled, and otherwise empty.
    pub listing: Listing,
}

impl Owners {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            quick: QueuePairOwners::open()?,
            lister: Arc::new(Mutex::new(Lister::open()?)),
            wanted: HashSet::default(),
            under_way: None,
            begun: 0,
            listing: Listing::default(),
        })
    }

    /// If it is pending, ask again with the next listing.
    pub fn owner(&mut self, device: &str, qpn: Qpn) -> Poll<io::Result<Option<Owner>>> {
        let found = self.quick.owner(device, qpn, &self.listing);
        if found.is_pending() {
            self.wanted.insert(device.into());
        }
        found
    }

    /// Begins a listing, if one is wanted and none is under way. Its end wakes the poller.
    pub fn begin_listing(&mut self, poller: &Arc<Poller>) {
        if self.wanted.is_empty() || self.under_way.is_some() {
            return;
        }
        let (devices, (done, listing)) = (std::mem::take(&mut self.wanted), mpsc::channel());
        let (lister, poller) = (self.lister.clone(), poller.clone());
        (self.under_way, self.begun) = (Some(listing), self.begun + 1);
        workers::submit(move || {
            // The broker may have stopped.
            let _ = done.send(lister.lock().list(devices));
            poller.wake();
        });
    }

    pub fn take_listing(&mut self) -> Option<Listing> {
        let listing = self.under_way.as_ref()?.try_recv().ok()?;
        self.under_way = None;
        Some(listing)
    }
}
