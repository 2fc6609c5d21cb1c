//! The send queue: a `WorkQueue`, together with the inline data, loans and count of unsignalled
//! requests that only sends need. A `Batch` borrows it, and stages its requests here.

use std::io;
use std::sync::Arc;

use super::Unsubmitted;
use super::errors::post_error;
use super::inline::InlineCopies;
use super::staged::{Staged, UnsignalledRun};
use super::work_queue::{Validated, WorkQueue};
use crate::backend::{Bind, Handle, MemoryTarget, opcode, send_flag};
use crate::completion::{Posted, Resource, Slot};
use crate::lending::{Lender, WindowGuard};
use crate::{Buffers, Error, Kind, Remote, Result};

/// The target of a send. It limits nothing, as only the peer knows the size of its receive.
pub(super) const NO_REMOTE: Remote = Remote::new(0, 0, u64::MAX);

pub(crate) struct SendQueue<T> {
    pub work: WorkQueue<T>,
    pub lender: Lender<T>,
    pub has_atomics: bool,
    pub can_invalidate: bool,
    /// Keeps the windows of staged binds alive. The back end writes to them after the post, when
    /// another thread may already have polled the bind and dropped the window.
    pub binding: Vec<Arc<WindowGuard>>,
    pub inline: InlineCopies,
    unsignalled: UnsignalledRun,
}

impl<T> SendQueue<T> {
    pub fn new(work: WorkQueue<T>, lender: Lender<T>, inline: InlineCopies) -> Self {
        let (depth, limits) = (work.depth(), work.control.device().limits());
        Self {
            has_atomics: limits.atomics,
            can_invalidate: limits.send_with_invalidate,
            work,
            lender,
            binding: Vec::with_capacity(depth as usize),
            inline,
            unsignalled: UnsignalledRun::new(depth),
        }
    }

    #[inline]
    pub fn validate_inline(&mut self, bytes: &[u8], room: u64) -> Result<Validated<T>> {
        let length = bytes.len() as u64;
        Error::check_range("the length of inline data", length, 0, self.inline.size)?;
        Error::check_bounds(0, length, room)?;
        // SAFETY: the length has been checked, and the index is of a vacant node.
        self.work.validate_inline(|index| unsafe { self.inline.store(index, bytes) })
    }

    /// Stages a signalled request of this kind. Only a read and a write use `remote`.
    #[inline(always)]
    pub fn stage(
        &mut self,
        validated: Validated<T>,
        (kind, remote): (Kind, Remote),
        posted: Posted<T>,
    ) -> Staged<'_> {
        let request = self.work.push(validated, posted, |request| {
            request.opcode = match kind {
                Kind::Write => opcode::WRITE,
                Kind::Read => opcode::READ,
                Kind::Bind => opcode::BIND,
                Kind::Invalidate => opcode::INVALIDATE,
                _ => opcode::SEND,
            };
            (request.flags, request.immediate_or_key) = (send_flag::SIGNALLED, 0);
            if matches!(kind, Kind::Write | Kind::Read) {
                request.target.memory =
                    MemoryTarget { address: remote.address(), key: remote.key() };
            }
        });
        Staged { request, run: &mut self.unsignalled }
    }

    /// The request that was staged last.
    #[inline(always)]
    pub fn newest(&mut self) -> Staged<'_> {
        // SAFETY: only this queue touches a request, and the device only during a post.
        let request = unsafe { &mut (*self.work.ring.nodes.newest().request()).request };
        Staged { request, run: &mut self.unsignalled }
    }

    pub fn stage_bind(
        &mut self,
        validated: Validated<T>,
        bind: Bind,
        tag: Option<T>,
        resource: Resource,
    ) {
        self.work.ring.stop_direct_posts();
        self.stage_empty(validated, Kind::Bind, tag, resource).request.bind = bind;
    }

    pub fn stage_invalidate(
        &mut self,
        validated: Validated<T>,
        key: u32,
        tag: Option<T>,
        resource: Resource,
    ) {
        self.stage_empty(validated, Kind::Invalidate, tag, resource).request.immediate_or_key = key;
    }

    fn stage_empty(
        &mut self,
        validated: Validated<T>,
        kind: Kind,
        tag: Option<T>,
        resource: Resource,
    ) -> Staged<'_> {
        let slot = Slot { resource, ..Slot::new(tag, kind, Buffers::default(), 0) };
        self.stage(validated, (kind, NO_REMOTE), Posted::Other(slot))
    }

    /// Posts what is staged if it binds `window`, since one post must not bind a window twice.
    pub fn post_if_binding(&mut self, window: Handle) -> Result<()> {
        // SAFETY: staged requests are ours alone.
        let mut staged = self.work.ring.staged().map(|node| unsafe { &(*node.request()).request });
        let is_binding = staged.any(|it| it.opcode == opcode::BIND && it.bind.window == window);
        drop(staged);
        if is_binding {
            self.doorbell().map_err(|cause| post_error(cause, self.work.depth()))?;
        }
        Ok(())
    }

    /// Posts an empty signalled request to a queue pair in ERR, if the newest one is unsignalled. A
    /// flush does not report unsignalled requests that have succeeded, but this request's
    /// completion ends them. Whatever the device had refused is posted too.
    pub fn flush_unsignalled(&mut self) {
        if self.work.len() > 0
            && self.newest().request.flags & send_flag::SIGNALLED == 0
            && let Ok(validated) = self.work.validate_empty()
        {
            self.stage_empty(validated, Kind::Write, None, Resource::Nothing);
        }
        self.submit_staged();
    }

    /// Rings the doorbell. What the device refuses stays staged.
    #[inline(never)]
    pub fn submit_staged(&mut self) {
        let _ = self.doorbell();
    }

    #[inline(always)]
    pub fn doorbell(&mut self) -> io::Result<()> {
        self.work.doorbell(|| self.binding.clear())
    }

    /// Hands back the requests that the doorbell left staged, and undoes their effects on windows
    /// and loans. A loan whose window was never bound comes back with its buffer.
    #[cold]
    pub fn take_back(&mut self, cause: io::Error) -> Unsubmitted<T> {
        self.binding.clear();
        // The request that ended a run of unsignalled ones may be among those refused.
        self.unsignalled.end_at(self.work.ring.posted().following().request().cast());
        self.work.take_back(usize::MAX, cause, |slot| {
            match (slot.kind == Kind::Bind, &slot.resource) {
                (true, &Resource::Loan(loan_id)) => return self.lender.loan_table.take(loan_id),
                (false, Resource::Loan(loan_id)) => {
                    self.lender.revoked[loan_id.index as usize] = None
                }
                (was_bind, Resource::Window(window)) => window.undo(was_bind),
                (_, Resource::Nothing | Resource::Address(_) | Resource::Frozen(_)) => {}
            }
            slot.into_parts()
        })
    }
}
