//! The send queue: its inline data, its signalling, and the requests that it builds.

use std::sync::Arc;
use std::{io, ptr};

use super::Unsubmitted;
use super::errors::post_error;
use super::work_queue::{Validated, WorkQueue};
use crate::backend::{
    AtomicTarget, Bind, Handle, MemoryTarget, SendRequest, Target, opcode, send_flag,
};
use crate::completion::{Resource, Slot};
use crate::lending::{Lender, WindowGuard};
use crate::{Buffers, Error, Kind, Remote, Result};

/// The target of a send. It limits nothing, as only the peer knows the size of its receive.
pub(super) const NO_REMOTE: Remote = Remote::new(0, 0, u64::MAX);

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
    unsignalled_left: u32,
}

impl<T> SendQueue<T> {
    pub fn new(work: WorkQueue<T, SendRequest>, lender: Lender<T>, inline_bytes: u32) -> Self {
        let depth = work.slots.depth();
        let inline = vec![0; depth.next_power_of_two() as usize * inline_bytes as usize];
        let has_atomics = work.control.device().limits().atomics;
        let binding = Vec::with_capacity(depth as usize);
        Self {
            work,
            lender,
            has_atomics,
            binding,
            inline_bytes,
            inline,
            unsignalled_left: depth / 2,
        }
    }

    #[inline]
    pub fn validate_inline(&mut self, bytes: &[u8], room: u64) -> Result<Validated> {
        let length = bytes.len() as u64;
        Error::check_range("the length of inline data", length, 0, self.inline_bytes)?;
        Error::check_bounds(0, length, room)?;
        let offset = self.work.next_position() * self.inline_bytes as usize;
        let copy = self.inline.as_mut_ptr().wrapping_add(offset);
        let validated = self.work.validate_inline(copy, length as u32)?;
        // SAFETY: each position has `inline_bytes` of its own, and this one is free. A reference
        // to the vector's bytes would invalidate the addresses that are staged already.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), copy, bytes.len()) };
        Ok(validated)
    }

    pub fn stage_bind(
        &mut self,
        validated: Validated,
        bind: Bind,
        tag: Option<T>,
        resource: Resource,
    ) {
        self.stage_empty(validated, Kind::Bind, tag, resource).bind = bind;
    }

    pub fn stage_invalidate(
        &mut self,
        validated: Validated,
        key: u32,
        tag: Option<T>,
        resource: Resource,
    ) {
        self.stage_empty(validated, Kind::Invalidate, tag, resource).immediate_or_key = key;
    }

    fn stage_empty(
        &mut self,
        validated: Validated,
        kind: Kind,
        tag: Option<T>,
        resource: Resource,
    ) -> &mut SendRequest {
        let slot = Slot { resource, ..Slot::new(tag, kind, Buffers::default(), 0) };
        self.work.push(slot, request(validated, kind, NO_REMOTE, 0))
    }

    /// Posts what is staged if it binds `window`, since one post must not bind a window twice.
    pub fn post_if_binding(&mut self, window: Handle) -> Result<()> {
        if self.work.staged.iter().any(|staged| staged.bind.window == window) {
            self.doorbell().map_err(|cause| post_error(cause, self.work.slots.depth()))?;
        }
        Ok(())
    }

    /// In ERR: posts an empty signalled request, so that the unsignalled ones before it are
    /// reported. No flush reports those that have succeeded.
    pub fn flush_unsignalled(&mut self) {
        if self.unsignalled_left < self.work.slots.depth() / 2
            && let Ok(validated) = self.work.validate_empty()
        {
            self.stage_empty(validated, Kind::Write, None, Resource::Nothing);
            // What the device refuses stays staged.
            let _ = self.doorbell();
        }
    }

    #[inline]
    pub fn doorbell(&mut self) -> io::Result<()> {
        // Only a completion frees slots, so a full queue must hold a signalled request.
        for request in &mut self.work.staged {
            if request.flags & send_flag::SIGNALLED == 0 && self.unsignalled_left > 0 {
                self.unsignalled_left -= 1;
            } else {
                request.flags |= send_flag::SIGNALLED;
                self.unsignalled_left = self.work.slots.depth() / 2;
            }
        }
        // The signalled request may be among those refused.
        if let Err(cause) = self.work.doorbell() {
            self.unsignalled_left = 0;
            return Err(cause);
        }
        if !self.binding.is_empty() {
            self.binding.clear();
        }
        Ok(())
    }

    /// Hands back what the doorbell left staged. A loan whose window was never bound is among that.
    pub fn take_back(&mut self, cause: io::Error) -> Unsubmitted<T> {
        self.binding.clear();
        self.work.take_back(usize::MAX, cause, |slot| {
            match (slot.kind == Kind::Bind, &slot.resource) {
                (true, &Resource::Loan(loan_id)) => return self.lender.loan_table.take(loan_id),
                (false, Resource::Loan(loan_id)) => {
                    self.lender.revoked[loan_id.index as usize] = None
                }
                (was_bind, Resource::Window(window)) => window.undo(was_bind),
                (_, Resource::Nothing | Resource::Address(_)) => {}
            }
            slot.into_parts()
        })
    }
}

#[inline]
pub(super) fn request(validated: Validated, kind: Kind, remote: Remote, flags: u32) -> SendRequest {
    let mut target = Target { atomic: AtomicTarget::default() };
    target.memory = MemoryTarget { address: remote.address(), key: remote.key() };
    SendRequest {
        id: validated.id,
        next: ptr::null(),
        segments: ptr::null(),
        segment_count: validated.segment_count,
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
