//! The calls of a batch that lend a buffer to the peer, and revoke the loan.
//!
//! A loan binds one of the queue pair's windows to the buffer, or registers the buffer if the
//! device has no windows. The buffer waits in the `LoanTable` until the completion queue ends the
//! loan.

use std::ptr;

use ibcm_mad::Access;

use super::{Batch, Refused};
use crate::backend::Sharing;
use crate::completion::Resource;
use crate::lending::{LentBuffer, LoanId, window};
use crate::memory::Region;
use crate::{Buffer, Buffers, Error, Loan, Memory, Remote, Result};

impl<T> Batch<'_, T> {
    /// Lets the peer reach the buffer's bytes with these rights, from this point of the batch on.
    ///
    /// The buffer comes back in a completion of [`Kind::Loan`](crate::Kind::Loan) once its key is
    /// invalid: after the receive of a message that invalidates it, after [`revoke`](Self::revoke),
    /// or as flushed when the queue pair fails or ends. It takes one of the queue pair's
    /// [`loans`](crate::QueueSizes::loans) until then, and one send for a moment.
    ///
    /// A device without windows registers the buffer instead, which is far slower, and lets any
    /// peer of the domain use the key.
    ///
    /// It takes one [`Buffer`], or one [`DmabufBuffer`](crate::DmabufBuffer) if the device has
    /// windows.
    ///
    /// # Errors
    ///
    /// It hands the buffer back with:
    ///
    /// - [`Error::OutOfRange`] unless there is exactly one buffer, and that is not empty.
    /// - [`Error::ForeignBuffer`] if the buffer is of another domain.
    /// - [`Error::NoLoanLeft`] if all the queue pair's loans are out.
    /// - [`Error::NotReady`] or [`Error::QueueFull`] if the send queue cannot take the bind.
    /// - [`Error::MemoryLockLimit`] or [`Error::Device`] if the buffer needs a region of its own,
    ///   and cannot be registered. That applies without windows, and on rxe.
    /// - [`Error::Unsupported`] if a dma-buf buffer would need such a region.
    pub fn lend(
        &mut self,
        buffer: impl Into<Buffers>,
        access: Access,
        tag: T,
    ) -> Result<Loan, Refused<T>> {
        let mut buffers = buffer.into();
        let (loan, region) = match self.open_loan(&buffers, window::remote_rights(access)) {
            Ok(opened) => opened,
            Err(error) => return Err(Refused { error, buffers, tag }),
        };
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            buffers.all_mut().iter_mut().for_each(Buffer::note_filled);
        }
        let LoanId { index, version } = loan.loan_id;
        let lent = LentBuffer { buffers, region };
        self.0.lender.loan_table.loans.insert(index, version, (tag, lent));
        // A loan without a window has no bind that the device would flush, so in ERR nothing else
        // would end it.
        if !loan.has_window && self.0.work.control.is_in_error() {
            self.0.work.control.flush();
        }
        Ok(loan)
    }

    /// Invalidates a loan's key, unless the loan has ended or is being revoked. Use it only if the
    /// peer will not invalidate that key: a device may fail the queue pair for the second of two
    /// invalidations, and Linux's rxe may crash the kernel.
    ///
    /// # Errors
    ///
    /// [`Error::Foreign`] if the loan is another queue pair's, and [`Error::QueueFull`] if the send
    /// queue has no room for the invalidation.
    pub fn revoke(&mut self, loan: Loan) -> Result<()> {
        let control = &self.0.work.control;
        if loan.qpn != control.number() {
            return Err(Error::Foreign("loan"));
        }
        let LoanId { index, version } = loan.loan_id;
        if self.0.lender.loan_table.loans.version(index) != Some(version) {
            return Ok(());
        }
        if self.0.lender.windows.is_empty() {
            control.revoke(loan.loan_id);
        } else if self.0.lender.revoked[index as usize] != Some(version) {
            let validated = self.0.work.validate_empty()?;
            self.0.lender.revoked[index as usize] = Some(version);
            self.0.stage_invalidate(
                validated,
                loan.remote.key(),
                None,
                Resource::Loan(loan.loan_id),
            );
        }
        Ok(())
    }

    /// Makes a loan's key, which the peer does not have yet.
    fn open_loan(&mut self, buffers: &Buffers, access: Access) -> Result<(Loan, Option<Region>)> {
        Error::check_range("the number of buffers", buffers.all().len() as u64, 1, 1)?;
        let buffer = buffers.all().first().expect("there is one");
        let (domain, qpn) = (self.0.work.control.domain(), self.0.work.control.number());
        if buffer.domain() != domain {
            return Err(Error::ForeignBuffer);
        }
        Error::check_range("the length of a loan", buffer.len() as u64, 1, u32::MAX)?;
        let lender = &mut self.0.lender;
        let none_left = Error::NoLoanLeft { count: lender.loan_table.count() };
        let index = lender.loan_table.loans.next_vacant(lender.last_index).ok_or(none_left)?;
        (lender.last_index, lender.serial) = (index, (lender.serial + 1) % (1 << 31));
        let (address, serial) = (buffer.segment().address, lender.serial);
        let loan = |key: u32, has_window| {
            let loan_id = LoanId { index, version: u64::from(serial) << 32 | u64::from(key) };
            Loan {
                remote: Remote::new(address, key, buffer.len() as u64),
                has_window,
                qpn,
                loan_id,
            }
        };
        let register = |access| {
            if buffers.is_empty() {
                return Err(Error::Unsupported("memory windows that can lend a dma-buf"));
            }
            let bytes = ptr::slice_from_raw_parts_mut(buffer.segment().start(), buffer.len());
            // SAFETY: the buffer goes into the loan table, which gives it up only once no peer can
            // reach the region, and keeps its memory for as long as the region.
            let memory = unsafe { Memory::from_raw(bytes, ()) };
            Region::new(domain, memory, access, Sharing::Exclusive)
        };
        let Some((window, key)) = lender.windows.get_mut(index as usize) else {
            let region = register(access)?;
            return Ok((loan(region.remote_key, false), Some(region)));
        };
        // A device that ignores a window's bounds would open the pool's other buffers too, so
        // there the buffer gets a region of its own.
        let needs_region = !domain.device().backend().enforces_window_bounds();
        let own_region = needs_region.then(|| register(Access::empty())).transpose()?;
        let validated = self.0.work.validate_empty()?;
        *key = window::step_key(*key, 1);
        let loan = loan(*key, true);
        let region = own_region.as_ref().unwrap_or(buffer.region()).handle();
        let bind = window::bind(*window, region, loan.remote, access);
        self.0.stage_bind(validated, bind, None, Resource::Loan(loan.loan_id));
        Ok((loan, own_region))
    }
}
