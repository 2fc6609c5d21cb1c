//! Lending a buffer to the peer for one operation.

use std::ptr;
use std::sync::Arc;

use ibcm_mad::{Access, Qpn};

use super::ledger::Collateral;
use super::window::{self, Windows};
use super::{Ledger, Ticket};
use crate::completion::Concerns;
use crate::memory::Region;
use crate::seam::{Handle, Sharing};
use crate::{Batch, Buffer, Domain, Error, Memory, Refused, Remote, Result};

/// Names a buffer that is lent. The queue pair owns the buffer, so this may be copied or forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loan {
    remote: Remote,
    has_window: bool,
    qpn: Qpn,
    ticket: Ticket,
}

impl Loan {
    /// What the peer needs to reach the buffer.
    pub fn remote(&self) -> Remote {
        self.remote
    }

    /// Whether the peer can end it by a send with invalidate. If not, the device has no windows,
    /// and only [`Batch::revoke`] does.
    pub fn peer_can_invalidate(&self) -> bool {
        self.has_window
    }
}

/// A queue pair's side of its ledger.
pub(crate) struct Lender<T> {
    pub ledger: Arc<Ledger<T>>,
    /// Each place's window and its latest key; none on a device without windows.
    windows: Vec<(Handle, u32)>,
    /// The stamp of each place's latest loan whose invalidation is staged or posted.
    pub revoked: Vec<Option<u64>>,
    last_place: u32,
    serial: u32,
}

impl<T> Lender<T> {
    pub fn new(domain: &Domain, all: &Windows, count: u32) -> Result<Self> {
        let needed = if domain.device().limits().windows { count } else { 0 };
        let made =
            (0..needed).map(|_| all.allocate(domain, None).map(|(_, handle, key)| (handle, key)));
        let windows: Vec<_> = made.collect::<Result<_>>()?;
        let ledger = Arc::new(Ledger::new(count, windows.iter().map(|&(_, key)| key)));
        Ok(Self { ledger, revoked: vec![None; windows.len()], windows, last_place: 0, serial: 0 })
    }
}

impl<T> Batch<'_, T> {
    /// Lets the peer reach the buffer's bytes with these rights, from this point of the batch on.
    ///
    /// The buffer comes back in a completion of [`Kind::Loan`](crate::Kind::Loan) once its key is
    /// dead: after the receive of a message that invalidates it, after [`revoke`](Self::revoke), or
    /// as flushed when the queue pair fails or ends. It takes one of the queue pair's
    /// [`loans`](crate::QueueSizes::loans) until then, and one send for a moment.
    ///
    /// A device without windows registers the buffer instead, which is far slower, and lets any
    /// peer of the domain use the key.
    pub fn lend(&mut self, buffer: Buffer, access: Access, tag: T) -> Result<Loan, Refused<T>> {
        let (loan, region) = match self.open_loan(&buffer, window::remote_rights(access)) {
            Ok(opened) => opened,
            Err(error) => return Err(Refused { error, buffers: buffer.into(), tag }),
        };
        let Ticket { place, stamp } = loan.ticket;
        let collateral = Collateral { buffer: Some(buffer), region };
        self.0.lender.ledger.loans.put(place, stamp, (tag, collateral));
        // With no bind to be flushed, nothing else would end it.
        if !loan.has_window && self.0.work.control.is_in_error() {
            self.0.work.control.flush();
        }
        Ok(loan)
    }

    /// Kills a loan's key, unless the loan has ended or is being revoked. Use it only if the peer
    /// will not invalidate that key: a device may fail the queue pair for the second of two
    /// invalidations, and Linux's rxe may crash the kernel.
    pub fn revoke(&mut self, loan: Loan) -> Result<()> {
        let control = &self.0.work.control;
        if loan.qpn != control.number() {
            return Err(Error::Foreign("loan"));
        }
        let Ticket { place, stamp } = loan.ticket;
        if self.0.lender.ledger.loans.stamp(place) != Some(stamp) {
            return Ok(());
        }
        if self.0.lender.windows.is_empty() {
            control.revoke(loan.ticket);
        } else if self.0.lender.revoked[place as usize] != Some(stamp) {
            let admitted = self.0.work.admit_empty()?;
            self.0.lender.revoked[place as usize] = Some(stamp);
            self.0.stage_invalidate(admitted, loan.remote.key(), None, Concerns::Loan(loan.ticket));
        }
        Ok(())
    }

    /// Makes the key, which nobody has yet.
    fn open_loan(&mut self, buffer: &Buffer, access: Access) -> Result<(Loan, Option<Region>)> {
        let (domain, qpn) = (self.0.work.control.domain(), self.0.work.control.number());
        if buffer.domain() != domain {
            return Err(Error::ForeignBuffer);
        }
        Error::check_range("the length of a loan", buffer.len() as u64, 1, u32::MAX)?;
        let lender = &mut self.0.lender;
        let none_left = Error::NoLoanLeft { count: lender.ledger.count() };
        let place = lender.ledger.loans.vacancy(lender.last_place).ok_or(none_left)?;
        (lender.last_place, lender.serial) = (place, (lender.serial + 1) % (1 << 31));
        let (address, serial) = (buffer.start().expose_provenance() as u64, lender.serial);
        let loan = |key: u32, has_window| {
            let ticket = Ticket { place, stamp: u64::from(serial) << 32 | u64::from(key) };
            Loan { remote: Remote::new(address, key, buffer.len() as u64), has_window, qpn, ticket }
        };
        let register = |access| {
            let bytes = ptr::slice_from_raw_parts_mut(buffer.start(), buffer.len());
            // SAFETY: the buffer goes into the ledger, which gives it up only once no peer can
            // reach the region, and keeps its memory for as long as the region.
            let memory = unsafe { Memory::from_raw(bytes, ()) };
            Region::new(domain, memory, access, Sharing::Exclusive)
        };
        let Some((window, key)) = lender.windows.get_mut(place as usize) else {
            let region = register(access)?;
            return Ok((loan(region.remote_key, false), Some(region)));
        };
        // Otherwise the key would open the pool's other buffers too.
        let needs_fence = !domain.device().backend().enforces_window_bounds();
        let fence = needs_fence.then(|| register(Access::empty())).transpose()?;
        let admitted = self.0.work.admit_empty()?;
        *key = window::step_key(*key, 1);
        let loan = loan(*key, true);
        let region = fence.as_ref().unwrap_or(buffer.region()).handle();
        let bind = window::bind(*window, region, loan.remote, access);
        self.0.stage_bind(admitted, bind, None, Concerns::Loan(loan.ticket));
        Ok((loan, fence))
    }
}
