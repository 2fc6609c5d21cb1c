//! Ownership of a device's objects.

use std::mem::ManuallyDrop;

use crate::Device;
use crate::seam::{Handle, Object};

/// Something that is held only to be dropped.
pub(crate) struct Keeper(#[expect(dead_code, reason = "held only to be dropped")] Box<dyn Send>);

// SAFETY: a shared reference reaches nothing.
unsafe impl Sync for Keeper {}

impl Keeper {
    pub fn new(held: impl Send + 'static) -> Self {
        Self(Box::new(held))
    }
}

/// An object of a device, with whatever must outlive it.
/// If the device fails to destroy the object, all of that is leaked.
pub(crate) struct Owned<Needs> {
    /// `None` if it is not ours to destroy.
    kind: Option<Object>,
    handle: Handle,
    held: ManuallyDrop<(Needs, Device)>,
}

impl<Needs> Owned<Needs> {
    /// # Safety
    ///
    /// `handle` is a live `kind` of `device`, which nothing else destroys.
    pub unsafe fn new(device: &Device, kind: Object, handle: Handle, needs: Needs) -> Self {
        Self { kind: Some(kind), handle, held: ManuallyDrop::new((needs, device.clone())) }
    }

    /// # Safety
    ///
    /// `handle` is an object of `device` that outlives this.
    pub unsafe fn borrowed(device: &Device, handle: Handle, needs: Needs) -> Self {
        Self { kind: None, handle, held: ManuallyDrop::new((needs, device.clone())) }
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }

    pub fn needs(&self) -> &Needs {
        &self.held.0
    }

    pub fn needs_mut(&mut self) -> &mut Needs {
        &mut self.held.0
    }

    pub fn device(&self) -> &Device {
        &self.held.1
    }

    /// Drops it, and says whether the device has let go.
    pub fn destroy(self) -> bool {
        // SAFETY: it is never dropped or used again.
        unsafe { ManuallyDrop::new(self).end() }
    }

    /// # Safety
    ///
    /// It is not used afterwards.
    #[inline(never)]
    unsafe fn end(&mut self) -> bool {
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

impl<Needs> Drop for Owned<Needs> {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { self.end() };
    }
}
