//! The buffers that a queue pair has lent.
//!
//! The queue pair inserts them, and its completion queue removes them, perhaps on another thread. A
//! buffer leaves the table only once no peer can reach it.

use std::collections::HashMap;
use std::mem;

use ibcm_mad::Qpn;
use ibcm_sys::Mutex;

use crate::completion::Synthetic;
use crate::lock_free::AtomicSlab;
use crate::memory::Region;
use crate::{Buffer, Buffers, Completion, Kind, Pool, WcStatus};

/// Names one loan, and no later one at its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LoanId {
    pub index: u32,
    /// The loan's serial number in the upper 32 bits, and its remote key in the lower 32.
    pub version: u64,
}

/// A buffer that a peer may reach, through its entry's window, a region of its own, or both.
pub(crate) struct LentBuffer {
    pub buffers: Buffers,
    pub region: Option<Region>,
}

impl LentBuffer {
    /// Deregisters the loan's own region, if it has one, and returns the buffer. If that fails, the
    /// key is still valid, so the buffer is leaked.
    fn release(&mut self) -> Buffers {
        let buffers = mem::take(&mut self.buffers);
        if self.region.take().is_some_and(|region| !region.destroy()) {
            mem::forget(buffers);
            return Buffers::default();
        }
        buffers
    }
}

impl Drop for LentBuffer {
    fn drop(&mut self) {
        self.release();
    }
}

/// The loans that are out. The queue pair keeps the table until it is destroyed.
pub(crate) struct LoanTable<T> {
    pub loans: AtomicSlab<(T, LentBuffer)>,
    /// Each window's index, by the part of its key that never changes.
    by_key: HashMap<u32, u32>,
    /// The regions and pools of failed loans. A failure leaves their windows bound, and a region
    /// cannot be deregistered before its windows are freed.
    still_bound: Mutex<(Vec<Region>, Vec<Pool>)>,
}

impl<T> LoanTable<T> {
    pub(super) fn new(count: u32, window_keys: impl Iterator<Item = u32>) -> Self {
        let by_key = window_keys.map(|key| key >> 8).zip(0..).collect();
        Self { loans: AtomicSlab::new(count), by_key, still_bound: Mutex::default() }
    }

    pub fn count(&self) -> u32 {
        self.loans.capacity()
    }

    pub fn is_empty(&self) -> bool {
        self.loans.len() == 0
    }

    /// The loan whose window has this key.
    pub fn find(&self, key: u32) -> Option<LoanId> {
        let index = *self.by_key.get(&(key >> 8))?;
        Some(LoanId {
            index,
            version: self.loans.version(index).filter(|&version| version as u32 == key)?,
        })
    }

    /// Takes a loan out, unless it has ended. The peer must be unable to use its window.
    pub fn take(&self, loan_id: LoanId) -> Option<(Buffers, T)> {
        let (tag, mut lent) = self.loans.take(loan_id.index, loan_id.version)?;
        Some((lent.release(), tag))
    }

    /// Takes a loan out as a completion with `status`, unless it has ended.
    pub fn end(
        &self,
        loan_id: LoanId,
        qpn: Qpn,
        status: Result<(), WcStatus>,
    ) -> Option<Completion<T>> {
        let (tag, mut lent) = self.loans.take(loan_id.index, loan_id.version)?;
        if status.is_err() && !self.by_key.is_empty() {
            let (regions, pools) = &mut *self.still_bound.lock();
            // The region has no remote rights, so the buffer may go back while it stays registered.
            regions.extend(lent.region.take());
            let new = lent.buffers.all().first().map(Buffer::pool);
            pools.extend(new.filter(|pool| !pools.contains(pool)));
        }
        let buffers = lent.release();
        let length = buffers.all().first().map_or(0, |buffer| buffer.len() as u32);
        Some(Completion::new(tag, Kind::Loan, qpn, buffers, status.map(|()| length)))
    }

    /// Ends every loan, once the queue pair is in ERR.
    #[cold]
    pub fn flush(&self, qpn: Qpn, synthetic: &mut Synthetic<T>) {
        for index in (0..self.count()).take_while(|_| !self.is_empty()) {
            let loan_id = self.loans.version(index).map(|version| LoanId { index, version });
            synthetic
                .extend(loan_id.and_then(|loan_id| self.end(loan_id, qpn, Err(WcStatus::Flushed))));
        }
    }
}
