//! Ownership of a device's objects.
//!
//! Verbs objects must be destroyed before what they were made from. Each of this crate's objects
//! wraps an `Owned`, which holds its dependencies and drops them only after the device has
//! destroyed the object. The program may thus drop things in any order.

use std::mem::ManuallyDrop;

use crate::Device;
use crate::backend::{Handle, Object};

/// Keeps a value of any type alive until it is dropped.
pub(crate) struct DropGuard(#[expect(dead_code, reason = "held only to be dropped")] Box<dyn Send>);

// SAFETY: a shared reference reaches nothing.
unsafe impl Sync for DropGuard {}

impl DropGuard {
    pub fn new(held: impl Send + 'static) -> Self {
        Self(Box::new(held))
    }
}

/// An object of a device, with whatever must outlive it.
/// If the device fails to destroy the object, all of that is leaked.
pub(crate) struct Owned<Dependencies> {
    /// `None` if it is not ours to destroy.
    kind: Option<Object>,
    handle: Handle,
    held: ManuallyDrop<(Dependencies, Device)>,
}

impl<Dependencies> Owned<Dependencies> {
    /// # Safety
    ///
    /// `handle` is a live `kind` of `device`, which nothing else destroys.
    pub unsafe fn new(
        device: &Device,
        kind: Object,
        handle: Handle,
        dependencies: Dependencies,
    ) -> Self {
        Self { kind: Some(kind), handle, held: ManuallyDrop::new((dependencies, device.clone())) }
    }

    /// # Safety
    ///
    /// `handle` is an object of `device` that outlives this.
    pub unsafe fn borrowed(device: &Device, handle: Handle, dependencies: Dependencies) -> Self {
        Self { kind: None, handle, held: ManuallyDrop::new((dependencies, device.clone())) }
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }

    pub fn dependencies(&self) -> &Dependencies {
        &self.held.0
    }

    pub fn dependencies_mut(&mut self) -> &mut Dependencies {
        &mut self.held.0
    }

    pub fn device(&self) -> &Device {
        &self.held.1
    }

    /// Drops it, and says whether the device has destroyed the object.
    pub fn destroy(self) -> bool {
        // SAFETY: it is never dropped or used again.
        unsafe { ManuallyDrop::new(self).release() }
    }

    /// Destroys the object, and if that works drops its dependencies. Returns whether it worked.
    ///
    /// # Safety
    ///
    /// `self` is not used afterwards.
    #[inline(never)]
    unsafe fn release(&mut self) -> bool {
        // SAFETY: the handle is ours, and each object that refers to it keeps us alive.
        let destroy = |kind| unsafe { self.device().backend().destroy(kind, self.handle) }.is_ok();
        let gone = self.kind.is_none_or(destroy);
        if gone {
            // SAFETY: by the caller's promise.
            unsafe { ManuallyDrop::drop(&mut self.held) }
        }
        gone
    }
}

impl<Dependencies> Drop for Owned<Dependencies> {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { self.release() };
    }
}
