//! Open devices, over libibverbs or any other back end.

use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use ibcm_mad::Qpn;
use ibcm_sys::{Generation, without_fork};

use crate::backend::{AsyncEvent, Backend, DeviceEvent, Handle, Limits, Object, PortAttributes};
use crate::inherited::Inherited;
use crate::verbs::Verbs;
use crate::{Error, Result};

/// An open RDMA device (`ibv_context`). Clones are equal, and it closes after everything made on
/// it.
#[derive(Clone)]
#[doc(alias = "ibv_context")]
pub struct Device {
    backend: Arc<dyn Backend>,
    generation: Generation,
    /// It advertises memory windows, and yet makes none.
    lacks_windows: bool,
}

impl Device {
    /// Opens the kernel's device of this name, such as `mlx5_0`, through libibverbs.
    #[doc(alias = "ibv_open_device")]
    pub fn open_verbs(name: &str) -> Result<Self> {
        Ok(Self::new(Arc::new(without_fork(|| Verbs::open(name))?), Generation::ANY).probed())
    }

    /// Opens the kernel's device of this name for this process only. A child of `fork` keeps none
    /// of its descriptors, and there every call on it or on what was made from it fails.
    pub fn open_private(name: &str) -> Result<Self> {
        Self::open_for_events(name).map(Self::probed)
    }

    /// Opens a private device on which nothing will be made.
    #[doc(hidden)]
    pub fn open_for_events(name: &str) -> Result<Self> {
        let verbs = without_fork(|| Verbs::open(name)?.private().reading_events())?;
        Ok(Self::new(Arc::new(verbs), Generation::current()))
    }

    /// Opens a private device for a C program, which may block on its asynchronous events.
    #[doc(hidden)]
    pub fn open_for_program(name: &str) -> Result<Self> {
        let verbs = without_fork(|| Verbs::open(name).map(Verbs::private))?;
        Ok(Self::new(Arc::new(verbs), Generation::current()))
    }

    /// Uses an `ibv_context` that was opened elsewhere, and leaves closing it to its owner.
    ///
    /// # Safety
    ///
    /// It is of the system's `libibverbs.so.1`, and stays open until this device and everything
    /// made on it are dropped.
    pub unsafe fn from_raw(context: NonNull<c_void>) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::borrow(context) }.map(Self::probed)
    }

    /// [`from_raw`](Self::from_raw) for each connection, which cannot afford to try a window.
    pub(crate) unsafe fn borrow(context: NonNull<c_void>) -> Result<Self> {
        // SAFETY: the caller's promise is that of `from_raw`.
        Ok(Self::new(Arc::new(unsafe { Verbs::borrow(context.cast().as_ptr()) }?), Generation::ANY))
    }

    pub(crate) fn new(backend: Arc<dyn Backend>, generation: Generation) -> Self {
        Self { backend, generation, lacks_windows: false }
    }

    /// Tries to make one window: bnxt_re advertises them, and its provider has no `alloc_mw`.
    fn probed(mut self) -> Self {
        if let Some(Ok(domain)) = self.limits().windows.then(|| self.create_domain()) {
            // SAFETY: the domain is live, and nothing has come to refer to the window.
            let tried = unsafe {
                let made = self.backend.create_window(domain.handle());
                made.and_then(|(window, _)| self.backend.destroy(Object::Window, window))
            };
            self.lacks_windows = tried.is_err();
        }
        self
    }

    /// Its `ibv_context`, which is open while it lives. A soft device has none.
    pub fn as_raw(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.backend.verbs_context()?.pointer())
    }

    /// One of its objects as libibverbs has it.
    pub(crate) fn raw(&self, object: Handle) -> Option<NonNull<c_void>> {
        self.as_raw().and(NonNull::new(object.pointer()))
    }

    /// Wraps any other back end, such as the soft device.
    #[doc(hidden)]
    pub fn from_backend(backend: Arc<dyn Backend>) -> Self {
        Self::new(backend, Generation::current()).probed()
    }

    /// The name that users know it by.
    pub fn name(&self) -> &str {
        self.backend.name()
    }

    /// What it can do at most.
    #[doc(alias = "ibv_query_device")]
    pub fn limits(&self) -> Limits {
        let limits = self.backend.limits();
        Limits { windows: limits.windows && !self.lacks_windows, ..limits }
    }

    /// What the driver says of a port. A device in software says nothing.
    #[doc(hidden)]
    pub fn query_port(&self, port: u8) -> Option<PortAttributes> {
        self.backend().query_port(port)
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
        loop {
            match self.take_event()? {
                Some(DeviceEvent::QueuePair(qpn, event)) => return Ok(Some((qpn, event))),
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }

    /// Takes the next asynchronous event of any kind, without waiting.
    #[doc(hidden)]
    pub fn take_event(&self) -> Result<Option<DeviceEvent>> {
        self.backend()
            .take_async_event()
            .map_err(|cause| Error::system("read a device event", cause))
    }

    pub(crate) fn generation(&self) -> Generation {
        self.generation
    }

    /// Fails in a child of `fork`.
    #[inline]
    pub(crate) fn require_own(&self, step: &'static str) -> crate::Result<()> {
        match self.generation.is_inherited() {
            true => Err(crate::Error::system(step, crate::inherited::error())),
            false => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn backend(&self) -> &dyn Backend {
        if self.generation.is_inherited() { &Inherited } else { &*self.backend }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.backend, &other.backend)
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.backend).cast::<()>().hash(state);
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
