//! The calls that allocate, bind and invalidate a memory window. A bind and an invalidation are
//! work requests in the send queue. The window's own state is in `lending/window.rs`.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ibcm_mad::Access;

use super::{Batch, QpControl, QueuePair, Refused};
use crate::completion::Resource;
use crate::lending::WindowGuard;
use crate::lending::window::{bind, remote_rights, step_key};
use crate::{Error, Exposed, MAX_MESSAGE, Remote, Result, Window};

impl<T> QueuePair<T> {
    /// Allocates a window on `memory`, which may have fewer rights than the window will give.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the device has no windows of type 2, [`Error::ForeignBuffer`] if
    /// `memory` is of another domain, and [`Error::Device`] if the device refuses.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn window(&self, memory: &Exposed) -> Result<Window> {
        self.control().window(memory)
    }
}

impl QpControl {
    /// Allocates a window as [`QueuePair::window`] does, from any thread.
    ///
    /// # Errors
    ///
    /// It fails as [`QueuePair::window`] does.
    pub fn window(&self, memory: &Exposed) -> Result<Window> {
        if !self.domain().device().limits().windows {
            return Err(Error::Unsupported("memory windows"));
        }
        let region = memory.region();
        if region.domain() != self.domain() {
            return Err(Error::ForeignBuffer);
        }
        let windows = self.windows().clone();
        let (index, handle, key) = windows.allocate(self.domain(), Some(region.clone()))?;
        let whole = Remote::new(memory.remote().address(), key, memory.len() as u64);
        Ok(Window {
            guard: Arc::new(WindowGuard::new(windows, index, key)),
            handle,
            whole,
            region: region.handle(),
        })
    }
}

impl<T> Batch<'_, T> {
    /// Opens a window on `range` of its memory, from this point of the batch on. It returns what
    /// the peer needs to reach that range.
    ///
    /// # Errors
    ///
    /// - [`Error::Foreign`] if the window is another queue pair's.
    /// - [`Error::OutOfRange`] if the range is empty, or longer than [`MAX_MESSAGE`].
    /// - [`Error::OutOfBounds`] if it goes past the end of the memory.
    /// - [`Error::NotReady`] before RTS, and [`Error::QueueFull`] if the send queue is full.
    /// - [`Error::Device`] if the batch already binds this window, and so is posted early, and the
    ///   device refuses that post.
    #[doc(alias("ibv_bind_mw", "IBV_WR_BIND_MW"))]
    pub fn bind(
        &mut self,
        window: &mut Window,
        range: Range<usize>,
        access: Access,
        tag: T,
    ) -> Result<Remote, Refused<T>> {
        let Window { handle, whole, region, .. } = *window;
        let whole = Remote::new(
            whole.address(),
            step_key(window.guard.key.load(Relaxed), 1),
            whole.length(),
        );
        let validated = self.check_owner(window).and_then(|()| {
            Error::check_range("the length of a window", range.len() as u64, 1, MAX_MESSAGE)?;
            let part = whole.slice(range.start as u64, range.len() as u64)?;
            self.0.post_if_binding(handle)?;
            Ok((self.0.work.validate_empty()?, part))
        });
        match validated {
            Ok((validated, part)) => {
                window.guard.key.store(whole.key(), Relaxed);
                window.guard.is_bound.store(true, Relaxed);
                self.0.binding.push(window.guard.clone());
                let bind = bind(handle, region, part, remote_rights(access));
                self.0.stage_bind(
                    validated,
                    bind,
                    Some(tag),
                    Resource::Window(window.guard.clone()),
                );
                Ok(part)
            }
            Err(error) => Err(Refused { error, buffers: ().into(), tag }),
        }
    }

    /// Closes a window. Its key is invalid when this completes.
    ///
    /// Use it only on an open window that the peer will not close: the rxe of Linux 6.12 crashes
    /// the kernel if the window is closed already.
    ///
    /// # Errors
    ///
    /// - [`Error::Foreign`] if the window is another queue pair's.
    /// - [`Error::NotBound`] if it was never bound, or this end has invalidated it since. An
    ///   invalidation by the peer is not detected.
    /// - [`Error::QueueFull`] if the send queue is full.
    #[doc(alias = "IBV_WR_LOCAL_INV")]
    pub fn invalidate(&mut self, window: &Window, tag: T) -> Result<(), Refused<T>> {
        let is_bound = window.guard.is_bound.load(Relaxed).then_some(()).ok_or(Error::NotBound);
        match self.check_owner(window).and(is_bound).and_then(|()| self.0.work.validate_empty()) {
            Ok(validated) => {
                window.guard.is_bound.store(false, Relaxed);
                let resource = Resource::Window(window.guard.clone());
                self.0.stage_invalidate(
                    validated,
                    window.guard.key.load(Relaxed),
                    Some(tag),
                    resource,
                );
                Ok(())
            }
            Err(error) => Err(Refused { error, buffers: ().into(), tag }),
        }
    }

    fn check_owner(&self, window: &Window) -> Result<()> {
        let is_ours = window.guard.is_in(self.0.work.control.windows());
        if is_ours { Ok(()) } else { Err(Error::Foreign("window")) }
    }
}
