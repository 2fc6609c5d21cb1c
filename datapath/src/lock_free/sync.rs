//! The standard library's primitives, with the interface of loom's, so that the loom tests can
//! replace this module.

pub use std::sync::{Arc, atomic};

pub struct UnsafeCell<V>(std::cell::UnsafeCell<V>);

impl<V> UnsafeCell<V> {
    pub fn new(value: V) -> Self {
        Self(value.into())
    }

    #[inline]
    pub fn with_mut<R>(&self, access: impl FnOnce(*mut V) -> R) -> R {
        access(self.0.get())
    }
}
