//! Memory windows of type 2, each of which gives one peer a key for part of a region until that key
//! is invalidated.
//!
//! A queue pair owns all its windows, those of its loans too, in `Windows`. The program's `Window`
//! only refers to one of them.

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

/// All the windows of one queue pair. They are freed first, as rxe cannot destroy a queue pair
/// while a window is bound to it.
#[derive(Clone)]
pub(crate) struct Windows(Arc<Mutex<Slab<OwnedWindow>>>, Generation);

impl Windows {
    pub fn new(generation: Generation) -> Self {
        Self(Arc::default(), generation)
    }

    /// Locks the windows. It gives `None` in a child of `fork`, where a thread that is gone may
    /// hold the lock.
    fn lock(&self) -> Option<MutexGuard<'_, Slab<OwnedWindow>>> {
        (!self.1.is_inherited()).then(|| self.0.lock())
    }

    /// Allocates a window, which keeps `region` alive, and returns its index, handle and key.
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
    /// The key that the window will have once all posted and staged requests are done.
    pub key: AtomicU32,
    /// Whether the window will be bound once all posted and staged requests are done.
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

/// A memory window (`ibv_mw`) of type 2. It opens part of an [`Exposed`](crate::Exposed) to the
/// peer of one queue pair, under a new key each time.
///
/// [`Batch::bind`](crate::Batch::bind) opens it. [`Batch::invalidate`](crate::Batch::invalidate),
/// or the peer's send with invalidate, closes it, which must happen before the next bind. It is
/// freed, and its key is invalidated, when its queue pair ends, or when it is dropped and its
/// requests have been polled.
///
/// On rxe, which does not check a window's range, its key opens all of the `Exposed`.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(queue_pair: &mut QueuePair<()>) -> Result<()> {
/// let memory = queue_pair.domain().expose(4096, Access::empty())?;
/// let mut window = queue_pair.window(&memory)?;
/// let mut batch = queue_pair.batch();
/// let remote = batch.bind(&mut window, 0..512, Access::REMOTE_WRITE, ())?;
/// batch.submit()?; // the peer may then write to `remote`
/// # Ok(())
/// # }
/// ```
#[doc(alias("ibv_mw", "mw", "ibv_dealloc_mw"))]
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

/// Adds `step` to a window's key, as `ibv_inc_rkey` in rdma-core adds 1. Only the low 8 bits are
/// ours to choose, so a key repeats after 256 binds.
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
