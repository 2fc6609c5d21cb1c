//! The standard library's primitives, in the shape of loom's.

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
