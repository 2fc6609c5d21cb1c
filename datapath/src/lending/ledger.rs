//! The buffers that a queue pair has lent. It writes them in, and its completion queue takes them out.

use std::collections::HashMap;
use std::mem;

use ibcm_mad::Qpn;
use ibcm_sys::Mutex;

use crate::completion::Ended;
use crate::lock_free::Pigeonholes;
use crate::memory::Region;
use crate::{Buffer, Buffers, Completion, Kind, Pool, WcStatus};

/// Names one loan, and no later one in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub place: u32,
    /// A serial number above the key.
    pub stamp: u64,
}

/// A buffer that a peer may reach, through its place's window, a region of its own, or both.
pub(super) struct Collateral {
    pub buffer: Option<Buffer>,
    pub region: Option<Region>,
}

impl Collateral {
    /// If the region's key cannot be killed, the buffer is never seen again.
    fn release(&mut self) -> Buffers {
        let buffer = self.buffer.take();
        if self.region.take().is_some_and(|region| !region.destroy()) {
            mem::forget(buffer);
            return Buffers::default();
        }
        buffer.map(Buffers::from).unwrap_or_default()
    }
}

impl Drop for Collateral {
    fn drop(&mut self) {
        self.release();
    }
}

/// The queue pair keeps it until its own end.
pub(crate) struct Ledger<T> {
    pub(super) loans: Pigeonholes<(T, Collateral)>,
    /// By the part of a window's key that never changes.
    places: HashMap<u32, u32>,
    /// A failure leaves windows bound, and a region cannot go before its windows.
    still_bound: Mutex<(Vec<Region>, Vec<Pool>)>,
}

impl<T> Ledger<T> {
    pub(super) fn new(count: u32, window_keys: impl Iterator<Item = u32>) -> Self {
        let places = window_keys.map(|key| key >> 8).zip(0..).collect();
        Self { loans: Pigeonholes::new(count), places, still_bound: Mutex::default() }
    }

    pub fn count(&self) -> u32 {
        self.loans.count()
    }

    pub fn is_empty(&self) -> bool {
        self.loans.filled() == 0
    }

    /// The loan whose window has this key.
    pub fn find(&self, key: u32) -> Option<Ticket> {
        let place = *self.places.get(&(key >> 8))?;
        Some(Ticket { place, stamp: self.loans.stamp(place).filter(|&stamp| stamp as u32 == key)? })
    }

    /// Takes a loan out, unless it has ended. Its window must be of no more use to the peer.
    pub fn take(&self, ticket: Ticket) -> Option<(Buffers, T)> {
        let (tag, mut collateral) = self.loans.take(ticket.place, ticket.stamp)?;
        Some((collateral.release(), tag))
    }

    /// Likewise, as a completion.
    pub fn end(
        &self,
        ticket: Ticket,
        qpn: Qpn,
        status: Result<(), WcStatus>,
    ) -> Option<Completion<T>> {
        let (tag, mut collateral) = self.loans.take(ticket.place, ticket.stamp)?;
        if status.is_err() && !self.places.is_empty() {
            let (regions, pools) = &mut *self.still_bound.lock();
            // It has no remote rights of its own, so the buffer is safe without its end.
            regions.extend(collateral.region.take());
            let new = collateral.buffer.as_ref().map(Buffer::pool);
            pools.extend(new.filter(|pool| !pools.contains(pool)));
        }
        let buffers = collateral.release();
        let length = buffers.first().map_or(0, |buffer| buffer.len() as u32);
        Some(Completion::new(tag, Kind::Loan, qpn, buffers, status.map(|()| length)))
    }

    /// Ends every loan, once the queue pair is in ERR.
    #[cold]
    pub fn flush(&self, qpn: Qpn, ended: &mut Ended<T>) {
        for place in (0..self.count()).take_while(|_| !self.is_empty()) {
            let ticket = self.loans.stamp(place).map(|stamp| Ticket { place, stamp });
            ended.extend(ticket.and_then(|ticket| self.end(ticket, qpn, Err(WcStatus::Flushed))));
        }
    }
}
