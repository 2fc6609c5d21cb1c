//! The handle by which a back end knows one of its objects. It owns nothing: `Owned` in the safe
//! API decides when the object is destroyed.

/// A back end's name for one of its objects: a pointer on verbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    /// The handle that is this pointer.
    pub fn of<T>(object: *const T) -> Self {
        Self(object.expose_provenance())
    }

    /// The pointer that it was made from.
    pub fn pointer<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}
