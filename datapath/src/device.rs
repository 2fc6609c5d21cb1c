//! An open device, over libibverbs or any other back end.
//!
//! Every other object holds a `Device`, and reaches the back end through `Device::backend`. In a
//! child of `fork` that method returns `Inherited`, so that the child cannot touch its parent's
//! queues.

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

/// An open RDMA device (`ibv_context`). Clones are equal. The device is closed once every clone,
/// and everything made on it, has been dropped.
///
/// ```no_run
/// # use ibcm_datapath::*;
/// let device = Device::open_verbs("mlx5_0")?;
/// println!("{} takes {} requests in a queue", device.name(), device.limits().queue_depth);
/// let domain = device.create_domain()?;
/// # Ok::<(), Error>(())
/// ```
#[doc(alias("ibv_context", "ibv_close_device"))]
#[derive(Clone)]
pub struct Device {
    backend: Arc<dyn Backend>,
    /// The process that may use the device.
    generation: Generation,
    /// Whether the device advertises memory windows but fails to make one.
    lacks_windows: bool,
}

impl Device {
    /// Opens the kernel's device of this name, such as `mlx5_0`, through libibverbs.
    ///
    /// # Errors
    ///
    /// - [`Error::NoLibrary`] if libibverbs cannot be loaded.
    /// - [`Error::NoDevice`] if the kernel has no device of this name.
    /// - [`Error::NoDeviceNode`] or [`Error::NoPermission`] if its node in `/dev/infiniband` is
    ///   missing or cannot be opened.
    /// - [`Error::NoProvider`] if libibverbs has no provider for it.
    /// - [`Error::OutOfDescriptors`] or [`Error::Device`] if a system call fails.
    #[doc(alias = "ibv_open_device")]
    pub fn open_verbs(name: &str) -> Result<Self> {
        let verbs = without_fork(|| Verbs::open(name))?;
        Ok(Self::new(Arc::new(verbs), Generation::ANY).with_windows_checked())
    }

    /// Opens the kernel's device of this name for this process only. A child of `fork` keeps none
    /// of its descriptors, and there every call on it or on what was made from it fails.
    ///
    /// # Errors
    ///
    /// It fails as [`open_verbs`](Self::open_verbs) does.
    pub fn open_private(name: &str) -> Result<Self> {
        Self::open_for_events(name).map(Self::with_windows_checked)
    }

    /// Opens a private device only to read its asynchronous events, and so skips the test of its
    /// memory windows.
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
    /// # Errors
    ///
    /// [`Error::NoLibrary`] if libibverbs cannot be loaded, [`Error::Device`] if the device cannot
    /// be queried, and [`Error::NoProvider`] if the context lacks a function for posting or
    /// polling.
    ///
    /// # Safety
    ///
    /// The context is of the system's `libibverbs.so.1`, and stays open until this device and
    /// everything made on it are dropped.
    pub unsafe fn from_raw(context: NonNull<c_void>) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::borrow(context) }.map(Self::with_windows_checked)
    }

    /// Wraps a context as [`from_raw`](Self::from_raw) does, and under the same promise. It skips
    /// the test of memory windows, which is too slow to repeat for each connection.
    pub(crate) unsafe fn borrow(context: NonNull<c_void>) -> Result<Self> {
        // SAFETY: the caller's promise is that of `from_raw`.
        Ok(Self::new(Arc::new(unsafe { Verbs::borrow(context.cast().as_ptr()) }?), Generation::ANY))
    }

    pub(crate) fn new(backend: Arc<dyn Backend>, generation: Generation) -> Self {
        Self { backend, generation, lacks_windows: false }
    }

    /// Tries to make one window: bnxt_re advertises them, and its provider has no `alloc_mw`.
    fn with_windows_checked(mut self) -> Self {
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

    /// The libibverbs pointer of one of its objects, or `None` on a soft device.
    pub(crate) fn raw(&self, object: Handle) -> Option<NonNull<c_void>> {
        self.as_raw().and(NonNull::new(object.pointer()))
    }

    /// Wraps any other back end, such as the soft device.
    #[doc(hidden)]
    pub fn from_backend(backend: Arc<dyn Backend>) -> Self {
        Self::new(backend, Generation::current()).with_windows_checked()
    }

    /// The device's name, such as `mlx5_0`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        self.backend.name()
    }

    /// The device's limits and optional features, as they were when it was opened.
    #[doc(alias = "ibv_query_device")]
    pub fn limits(&self) -> Limits {
        let limits = self.backend.limits();
        Limits { windows: limits.windows && !self.lacks_windows, ..limits }
    }

    /// Asks the driver about a port. A device in software gives `None`.
    #[doc(hidden)]
    pub fn query_port(&self, port: u8) -> Option<PortAttributes> {
        self.backend().query_port(port)
    }

    /// How many packets its ports have dropped for a wrong Q_Key or P_Key, if it can say.
    #[doc(alias("bad_pkey_cntr", "qkey_viol_cntr"))]
    pub fn wrong_keys(&self) -> Option<u64> {
        self.backend().wrong_keys()
    }

    /// The descriptor (`async_fd`) that is readable while an asynchronous event may wait, for poll
    /// or epoll. A libibverbs device has it only if it is [private](Self::open_private). The events
    /// of any other are left to whoever else uses its context.
    #[doc(alias = "async_fd")]
    pub fn incidents(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor is open for as long as the device.
        self.backend().async_fd().map(|number| unsafe { BorrowedFd::borrow_raw(number) })
    }

    /// Takes the next asynchronous event (`ibv_get_async_event`) of any of its queue pairs, without
    /// waiting.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the event cannot be read.
    #[doc(alias("ibv_get_async_event", "ibv_ack_async_event"))]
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

    /// Fails if this process has inherited the device through `fork`. `step` names the call in the
    /// error.
    #[inline]
    pub(crate) fn require_own(&self, step: &'static str) -> crate::Result<()> {
        match self.generation.is_inherited() {
            true => Err(crate::Error::system(step, crate::inherited::error())),
            false => Ok(()),
        }
    }

    /// The back end to call: the device's own, or one that refuses everything in a child of `fork`.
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
