//! Open devices, over libibverbs or any other back end.

use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use ibcm_mad::Qpn;
use ibcm_sys::{Generation, without_fork};

use crate::backend::{AsyncEvent, Backend, Handle, Limits};
use crate::inherited::Inherited;
use crate::verbs::Verbs;
use crate::{Error, Result};

/// An open RDMA device (`ibv_context`). Clones are equal, and it closes after everything made on
/// it.
#[derive(Clone)]
#[doc(alias = "ibv_context")]
pub struct Device(Arc<dyn Backend>, Generation);

impl Device {
    /// Opens the kernel's device of this name, such as `mlx5_0`, through libibverbs.
    #[doc(alias = "ibv_open_device")]
    pub fn open_verbs(name: &str) -> Result<Self> {
        Ok(Self(Arc::new(without_fork(|| Verbs::open(name))?), Generation::ANY))
    }

    /// Opens the kernel's device of this name for this process only. A child of `fork` keeps none
    /// of its descriptors, and there every call on it or on what was made from it fails.
    pub fn open_private(name: &str) -> Result<Self> {
        Ok(Self(
            Arc::new(without_fork(|| Verbs::open(name).and_then(Verbs::private))?),
            Generation::current(),
        ))
    }

    /// Uses an `ibv_context` that was opened elsewhere, and leaves closing it to its owner.
    ///
    /// # Safety
    ///
    /// It is of the system's `libibverbs.so.1`, and stays open until this device and everything
    /// made on it are dropped.
    pub unsafe fn from_raw(context: NonNull<c_void>) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        Ok(Self(Arc::new(unsafe { Verbs::borrow(context.cast().as_ptr()) }?), Generation::ANY))
    }

    /// Its `ibv_context`, which is open while it lives. A soft device has none.
    pub fn as_raw(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.0.verbs_context()?.pointer())
    }

    /// One of its objects as libibverbs has it.
    pub(crate) fn raw(&self, object: Handle) -> Option<NonNull<c_void>> {
        self.as_raw().and(NonNull::new(object.pointer()))
    }

    /// Wraps any other back end, such as the soft device.
    #[doc(hidden)]
    pub fn from_backend(backend: Arc<dyn Backend>) -> Self {
        Self(backend, Generation::current())
    }

    /// The name that users know it by.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// What it can do at most.
    #[doc(alias = "ibv_query_device")]
    pub fn limits(&self) -> Limits {
        self.0.limits()
    }

    /// How many packets its ports have dropped for a wrong Q_Key or P_Key, if it can say.
    pub fn wrong_keys(&self) -> Option<u64> {
        self.backend().wrong_keys()
    }

    /// The descriptor (`async_fd`) that is readable while an asynchronous event may wait, for poll
    /// or epoll. Of libibverbs' devices only a [private](Self::open_private) one has it; the events
    /// of others are their owner's.
    #[doc(alias = "async_fd")]
    pub fn incidents(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor is open for as long as the device.
        self.backend().async_fd().map(|number| unsafe { BorrowedFd::borrow_raw(number) })
    }

    /// Takes the next asynchronous event (`ibv_get_async_event`) of any of its queue pairs, without
    /// waiting.
    #[doc(alias = "ibv_get_async_event")]
    pub fn take_incident(&self) -> Result<Option<(Qpn, AsyncEvent)>> {
        self.backend()
            .take_async_event()
            .map_err(|cause| Error::system("read a device event", cause))
    }

    pub(crate) fn generation(&self) -> Generation {
        self.1
    }

    /// Fails in a child of `fork`.
    #[inline]
    pub(crate) fn require_own(&self, step: &'static str) -> crate::Result<()> {
        match self.1.is_inherited() {
            true => Err(crate::Error::system(step, crate::inherited::error())),
            false => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn backend(&self) -> &dyn Backend {
        if self.1.is_inherited() { &Inherited } else { &*self.0 }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).cast::<()>().hash(state);
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
