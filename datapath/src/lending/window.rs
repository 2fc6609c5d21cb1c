//! Memory windows: a key for part of some memory, for one peer, until it is invalidated.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use ibcm_mad::Access;
use ibcm_sys::Mutex;
use slab::Slab;

use crate::completion::Concerns;
use crate::memory::Region;
use crate::owned::Owned;
use crate::seam::{Bind, BindRange, Handle, Object};
use crate::{Batch, Domain, Error, Exposed, MAX_MESSAGE, QueuePair, Refused, Remote, Result};

type Allocated = Owned<(Domain, Option<Arc<Region>>)>;

/// All the windows of one queue pair, which cannot be destroyed while any is bound.
#[derive(Clone, Default)]
pub(crate) struct Windows(Arc<Mutex<Slab<Allocated>>>);

impl Windows {
    /// Gives a new window's index, handle and key. It keeps `region` alive.
    pub(super) fn allocate(
        &self,
        domain: &Domain,
        region: Option<Arc<Region>>,
    ) -> Result<(usize, Handle, u32)> {
        let device = domain.device();
        // SAFETY: the domain is live.
        let (handle, key) = unsafe { device.backend().create_window(domain.handle()) }
            .map_err(|cause| Error::system("make a memory window", cause))?;
        // SAFETY: the handle is new, and of this kind and device.
        let window =
            unsafe { Owned::new(device, Object::Window, handle, (domain.clone(), region)) };
        Ok((self.0.lock().insert(window), handle, key))
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// For when nothing more can be posted.
    pub fn free_all(&self) {
        self.0.lock().clear();
    }
}

/// Frees a window once neither its owner nor a request names it.
pub(crate) struct WindowGuard {
    all: Windows,
    index: usize,
    /// As the requests that were posted or are staged leave them.
    key: AtomicU32,
    is_bound: AtomicBool,
}

impl WindowGuard {
    /// For a bind or an invalidation that the device has refused, the newest first.
    pub fn undo(&self, was_bind: bool) {
        self.is_bound.store(!was_bind, Relaxed);
        if was_bind {
            self.key.store(step_key(self.key.load(Relaxed), -1), Relaxed);
        }
    }
}

impl Drop for WindowGuard {
    fn drop(&mut self) {
        let window = self.all.0.lock().try_remove(self.index);
        drop(window);
    }
}

/// Opens part of an [`Exposed`] to the peer of one queue pair, under a new key each time.
///
/// [`Batch::bind`] opens it. [`Batch::invalidate`], or the peer's send with invalidate, closes it,
/// which must happen before the next bind. It is freed, and its key dies, when its queue pair ends,
/// or when it is dropped and its requests have been polled.
///
/// On rxe, which does not check a window's range, its key opens all of the [`Exposed`].
pub struct Window {
    guard: Arc<WindowGuard>,
    handle: Handle,
    whole: Remote,
    region: Handle,
}

impl<T> QueuePair<T> {
    /// Allocates a window on `memory`, which may have fewer rights than the window will give.
    pub fn window(&self, memory: &Exposed) -> Result<Window> {
        if !self.domain().device().limits().windows {
            return Err(Error::Unsupported("memory windows"));
        }
        let region = memory.region();
        if region.domain() != self.domain() {
            return Err(Error::ForeignBuffer);
        }
        let windows = self.control().windows().clone();
        let (index, handle, key) = windows.allocate(self.domain(), Some(region.clone()))?;
        let whole = Remote::new(memory.remote().address(), key, memory.len() as u64);
        Ok(Window {
            guard: Arc::new(WindowGuard {
                all: windows,
                index,
                key: key.into(),
                is_bound: false.into(),
            }),
            handle,
            whole,
            region: region.handle(),
        })
    }
}

impl<T> Batch<'_, T> {
    /// Opens a window on `range` of its memory, from this point of the batch on.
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
        let admitted = self.check_owner(window).and_then(|()| {
            Error::check_range("the length of a window", range.len() as u64, 1, MAX_MESSAGE)?;
            let part = whole.slice(range.start as u64, range.len() as u64)?;
            self.0.post_any_bind_of(handle)?;
            Ok((self.0.work.admit_empty()?, part))
        });
        match admitted {
            Ok((admitted, part)) => {
                window.guard.key.store(whole.key(), Relaxed);
                window.guard.is_bound.store(true, Relaxed);
                self.0.binding.push(window.guard.clone());
                let bind = bind(handle, region, part, remote_rights(access));
                self.0.stage_bind(
                    admitted,
                    bind,
                    Some(tag),
                    Concerns::Window(window.guard.clone()),
                );
                Ok(part)
            }
            Err(error) => Err(Refused { error, buffers: ().into(), tag }),
        }
    }

    /// Closes a window. Its key is dead when this completes. Never do so if the peer has invalidated
    /// the key or may yet: see [`revoke`](Self::revoke).
    ///
    /// Use it only on an open window that the peer will not close: the rxe of Linux 6.12 crashes the
    /// kernel if the window is closed already.
    pub fn invalidate(&mut self, window: &Window, tag: T) -> Result<(), Refused<T>> {
        let is_bound = window.guard.is_bound.load(Relaxed).then_some(()).ok_or(Error::NotBound);
        match self.check_owner(window).and(is_bound).and_then(|()| self.0.work.admit_empty()) {
            Ok(admitted) => {
                window.guard.is_bound.store(false, Relaxed);
                let concerns = Concerns::Window(window.guard.clone());
                self.0.stage_invalidate(
                    admitted,
                    window.guard.key.load(Relaxed),
                    Some(tag),
                    concerns,
                );
                Ok(())
            }
            Err(error) => Err(Refused { error, buffers: ().into(), tag }),
        }
    }

    fn check_owner(&self, window: &Window) -> Result<()> {
        let is_ours = Arc::ptr_eq(&window.guard.all.0, &self.0.work.control.windows().0);
        is_ours.then_some(()).ok_or(Error::Foreign("window"))
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window(on {} bytes)", self.whole.length())
    }
}

/// Only the low 8 bits are ours to choose, so a key comes round again after 256 binds.
pub(super) fn step_key(key: u32, step: i32) -> u32 {
    key & !0xff | key.wrapping_add_signed(step) & 0xff
}

pub(super) fn remote_rights(access: Access) -> Access {
    access & (Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
}

pub(super) fn bind(window: Handle, region: Handle, to: Remote, access: Access) -> Bind {
    let range =
        BindRange { region, address: to.address(), length: to.length(), access: access.bits() };
    Bind { window, key: to.key(), range }
}
