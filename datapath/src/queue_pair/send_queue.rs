//! The send queue: its inline data, its signalling, and the requests that it builds.

use std::sync::Arc;
use std::{io, ptr};

use super::Unsubmitted;
use super::work_queue::{Admitted, WorkQueue, refusal};
use crate::completion::{Concerns, Slot};
use crate::lending::{Lender, WindowGuard};
use crate::seam::{
    AtomicTarget, Bind, Handle, MemoryTarget, SendRequest, Target, opcode, send_flag,
};
use crate::{Buffers, Error, Kind, Remote, Result};

/// The room at the peer for a send, which only the peer knows.
pub(super) const ANYWHERE: Remote = Remote::new(0, 0, u64::MAX);

pub(crate) struct SendQueue<T> {
    pub work: WorkQueue<T, SendRequest>,
    pub lender: Lender<T>,
    pub has_atomics: bool,
    /// The windows of staged binds. The post touches them after the device may have finished.
    pub binding: Vec<Arc<WindowGuard>>,
    inline_bytes: u32,
    /// Copies of inline data, by position: the caller's borrow may end before the doorbell.
    inline: Vec<u8>,
    /// How many more requests in a row may go unsignalled.
    silence_left: u32,
}

impl<T> SendQueue<T> {
    pub fn new(work: WorkQueue<T, SendRequest>, lender: Lender<T>, inline_bytes: u32) -> Self {
        let depth = work.slots.depth();
        let inline = vec![0; depth.next_power_of_two() as usize * inline_bytes as usize];
        let has_atomics = work.control.device().limits().atomics;
        let binding = Vec::with_capacity(depth as usize);
        Self { work, lender, has_atomics, binding, inline_bytes, inline, silence_left: depth / 2 }
    }

    #[inline]
    pub fn admit_inline(&mut self, bytes: &[u8], room: u64) -> Result<Admitted> {
        let length = bytes.len() as u64;
        Error::check_range("the length of inline data", length, 0, self.inline_bytes)?;
        Error::check_bounds(0, length, room)?;
        let offset = self.work.next_position() * self.inline_bytes as usize;
        let copy = self.inline.as_mut_ptr().wrapping_add(offset);
        let admitted = self.work.admit_inline(copy, length as u32)?;
        // SAFETY: each position has `inline_bytes` of its own, and this one is free. A reference
        // to the vector's bytes would invalidate the addresses that are staged already.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), copy, bytes.len()) };
        Ok(admitted)
    }

    pub fn stage_bind(
        &mut self,
        admitted: Admitted,
        bind: Bind,
        tag: Option<T>,
        concerns: Concerns,
    ) {
        self.stage_empty(admitted, Kind::Bind, tag, concerns).bind = bind;
    }

    pub fn stage_invalidate(
        &mut self,
        admitted: Admitted,
        key: u32,
        tag: Option<T>,
        concerns: Concerns,
    ) {
        self.stage_empty(admitted, Kind::Invalidate, tag, concerns).immediate_or_key = key;
    }

    fn stage_empty(
        &mut self,
        admitted: Admitted,
        kind: Kind,
        tag: Option<T>,
        concerns: Concerns,
    ) -> &mut SendRequest {
        let slot = Slot { concerns, ..Slot::new(tag, kind, Buffers::default(), 0) };
        self.work.push(slot, request(admitted, kind, ANYWHERE, 0))
    }

    /// One post must not bind a window twice.
    pub fn post_any_bind_of(&mut self, window: Handle) -> Result<()> {
        if self.work.staged.iter().any(|staged| staged.bind.window == window) {
            self.doorbell().map_err(|cause| refusal(cause, self.work.slots.depth()))?;
        }
        Ok(())
    }

    /// In ERR: has the unsignalled requests at the end reported, which no flush does if they worked.
    pub fn report_silent(&mut self) {
        if self.silence_left < self.work.slots.depth() / 2
            && let Ok(admitted) = self.work.admit_empty()
        {
            self.stage_empty(admitted, Kind::Write, None, Concerns::Nothing);
            let _refused_stay_staged = self.doorbell();
        }
    }

    #[inline]
    pub fn doorbell(&mut self) -> io::Result<()> {
        // Only a completion frees slots, so a full queue must hold a signalled request.
        for request in &mut self.work.staged {
            if request.flags & send_flag::SIGNALLED == 0 && self.silence_left > 0 {
                self.silence_left -= 1;
            } else {
                request.flags |= send_flag::SIGNALLED;
                self.silence_left = self.work.slots.depth() / 2;
            }
        }
        // The signalled request may be among those refused.
        self.work.doorbell().inspect_err(|_| self.silence_left = 0)?;
        if !self.binding.is_empty() {
            self.binding.clear();
        }
        Ok(())
    }

    /// Hands back what the doorbell left staged. A loan whose window was never bound is among that.
    pub fn take_back(&mut self, cause: io::Error) -> Unsubmitted<T> {
        self.binding.clear();
        self.work.take_back(usize::MAX, cause, |slot| {
            match (slot.kind == Kind::Bind, &slot.concerns) {
                (true, &Concerns::Loan(ticket)) => return self.lender.ledger.take(ticket),
                (false, Concerns::Loan(ticket)) => {
                    self.lender.revoked[ticket.place as usize] = None
                }
                (was_bind, Concerns::Window(window)) => window.undo(was_bind),
                (_, Concerns::Nothing | Concerns::Address(_)) => {}
            }
            slot.open()
        })
    }
}

#[inline]
pub(super) fn request(admitted: Admitted, kind: Kind, remote: Remote, flags: u32) -> SendRequest {
    let mut target = Target { atomic: AtomicTarget::default() };
    target.memory = MemoryTarget { address: remote.address(), key: remote.key() };
    SendRequest {
        id: admitted.id,
        next: ptr::null(),
        segments: ptr::null(),
        segment_count: admitted.segment_count,
        opcode: match kind {
            Kind::Write => opcode::WRITE,
            Kind::Read => opcode::READ,
            Kind::Bind => opcode::BIND,
            Kind::Invalidate => opcode::INVALIDATE,
            _ => opcode::SEND,
        },
        flags: flags | send_flag::SIGNALLED,
        immediate_or_key: 0,
        target,
        remote_srq: 0,
        bind: Bind::default(),
    }
}
