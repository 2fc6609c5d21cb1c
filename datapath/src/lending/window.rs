//! Memory windows: a key for part of some memory, for one peer, until it is invalidated.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use ibcm_mad::Access;
use ibcm_sys::{Generation, Mutex, MutexGuard};
use slab::Slab;

use crate::backend::{Bind, BindRange, Handle, Object};
use crate::memory::Region;
use crate::owned::Owned;
use crate::{Domain, Error, Remote, Result};

type OwnedWindow = Owned<(Domain, Option<Arc<Region>>)>;

/// All the windows of one queue pair, which cannot be destroyed while any is bound.
#[derive(Clone)]
pub(crate) struct Windows(Arc<Mutex<Slab<OwnedWindow>>>, Generation);

impl Windows {
    pub fn new(generation: Generation) -> Self {
        Self(Arc::default(), generation)
    }

    /// In a child of `fork`, a thread that is gone may have the lock.
    fn lock(&self) -> Option<MutexGuard<'_, Slab<OwnedWindow>>> {
        (!self.1.is_inherited()).then(|| self.0.lock())
    }

    /// Gives a new window's index, handle and key. It keeps `region` alive.
    pub fn allocate(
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
        self.lock().is_some_and(|all| all.is_empty())
    }

    /// Frees every window, once nothing more can be posted.
    pub fn free_all(&self) {
        self.lock().into_iter().for_each(|mut all| all.clear());
    }
}

/// Frees a window once neither its owner nor a request names it.
pub(crate) struct WindowGuard {
    all: Windows,
    index: usize,
    /// The key, and below whether it is bound, once all posted and staged requests are done.
    pub key: AtomicU32,
    pub is_bound: AtomicBool,
}

impl WindowGuard {
    /// For the window that `all` has just allocated.
    pub fn new(all: Windows, index: usize, key: u32) -> Self {
        Self { all, index, key: key.into(), is_bound: false.into() }
    }

    pub fn is_in(&self, windows: &Windows) -> bool {
        Arc::ptr_eq(&self.all.0, &windows.0)
    }

    /// Undoes a bind or an invalidation that the device has refused. Undo the newest first.
    pub fn undo(&self, was_bind: bool) {
        self.is_bound.store(!was_bind, Relaxed);
        if was_bind {
            self.key.store(step_key(self.key.load(Relaxed), -1), Relaxed);
        }
    }
}

impl Drop for WindowGuard {
    fn drop(&mut self) {
        let window = self.all.lock().and_then(|mut all| all.try_remove(self.index));
        drop(window);
    }
}

/// A memory window (`ibv_mw`) of type 2: opens part of an [`Exposed`](crate::Exposed) to the peer
/// of one queue pair, under a new key each time.
///
/// [`Batch::bind`](crate::Batch::bind) opens it. [`Batch::invalidate`](crate::Batch::invalidate),
/// or the peer's send with invalidate, closes it, which must happen before the next bind. It is
/// freed, and its key is invalidated, when its queue pair ends, or when it is dropped and its
/// requests have been polled.
///
/// On rxe, which does not check a window's range, its key opens all of the `Exposed`.
#[doc(alias("ibv_mw", "mw"))]
pub struct Window {
    pub(crate) guard: Arc<WindowGuard>,
    pub(crate) handle: Handle,
    pub(crate) whole: Remote,
    pub(crate) region: Handle,
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window(on {} bytes)", self.whole.length())
    }
}

/// Only the low 8 bits are ours to choose, so a key comes round again after 256 binds.
pub(crate) fn step_key(key: u32, step: i32) -> u32 {
    key & !0xff | key.wrapping_add_signed(step) & 0xff
}

pub(crate) fn remote_rights(access: Access) -> Access {
    access & (Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
}

pub(crate) fn bind(window: Handle, region: Handle, to: Remote, access: Access) -> Bind {
    let range =
        BindRange { region, address: to.address(), length: to.length(), access: access.bits() };
    Bind { window, key: to.key(), range }
}
