//! `Object`, the common form of the soft device's verbs objects, and helpers for the ways in which
//! verbs report failure. Objects are reference-counted, which is how destroying one that is still
//! in use fails with `EBUSY`.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::ops::Deref;
use std::sync::Arc;

use super::context::Context;
use crate::abi::Opaque;
use crate::entry::{enter, errno, given};
use crate::error::{Error, Result, require};

/// The C structure `P`, and behind it our own state.
///
/// The program holds one reference, and so does each object that uses this one.
#[repr(C)]
pub struct Object<P, S> {
    public: UnsafeCell<P>,
    pub context: Arc<Context>,
    state: S,
}

// SAFETY: the public part is the program's to guard, as with rdma-core's library.
unsafe impl<P, S: Send> Send for Object<P, S> {}
// SAFETY: the reason for `Send` holds for shared use too.
unsafe impl<P, S: Sync> Sync for Object<P, S> {}

impl<P, S> Deref for Object<P, S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.state
    }
}

impl<P, S> Object<P, S> {
    /// Creates an object. The returned pointer is the program's reference to it.
    pub fn create(context: &Arc<Context>, public: P, state: S) -> Opaque {
        let new = Self { public: public.into(), context: context.clone(), state };
        Arc::into_raw(Arc::new(new)).cast_mut().cast()
    }

    pub fn public(&self) -> *mut P {
        self.public.get()
    }

    /// The object behind a program's pointer. Fails if its context is closed or inherited. The
    /// program's pointers must be valid.
    #[inline]
    pub unsafe fn at<'a>(pointer: Opaque) -> Result<&'a Self> {
        // SAFETY: the program has it from `create`.
        let object: &Self = unsafe { given("an object", pointer.cast()) }?;
        object.context.require_usable().map(|()| object)
    }

    /// Takes a reference, for a new object that will use this one. The program's pointers must be
    /// valid.
    pub unsafe fn share(pointer: Opaque) -> Result<Arc<Self>> {
        // SAFETY: the program has a reference, from `create`.
        unsafe {
            Self::at(pointer)?;
            Arc::increment_strong_count(pointer.cast::<Self>());
            Ok(Arc::from_raw(pointer.cast()))
        }
    }

    /// Takes a reference, and checks that the object belongs to `context`. The program's pointers
    /// must be valid.
    pub unsafe fn share_in(context: &Arc<Context>, pointer: Opaque) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise.
        let object = unsafe { Self::share(pointer) }?;
        require(Arc::ptr_eq(&object.context, context), "its parts are of different contexts")?;
        Ok(object)
    }

    /// Runs a verb that destroys it, unless it is in use. The program's pointers must be valid.
    pub unsafe fn destroy(
        name: &str,
        pointer: Opaque,
        release: impl FnOnce(&Self) -> Result<()>,
    ) -> c_int {
        // SAFETY: the program gives up its reference.
        error_number(name, || unsafe {
            // A child of `fork` must leave its parent's locks alone.
            if !given::<Self>("the object", pointer.cast())?.context.is_usable() {
                return Ok(());
            }
            let object = Self::share(pointer)?;
            // One reference is the program's, and one was taken just above.
            if Arc::strong_count(&object) > 2 {
                return Err(Error::new(libc::EBUSY, "another object still uses it"));
            }
            release(&object)?;
            Arc::decrement_strong_count(pointer.cast::<Self>());
            Ok(())
        })
    }
}

/// Runs the body of a verb that returns 0 or an error's number.
#[inline]
pub fn error_number(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    enter(name, body).map_or_else(errno, |()| 0)
}

/// Runs the body of a verb that returns an object or null.
pub fn new_object<T>(name: &str, body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    enter(name, body).unwrap_or_default()
}

/// Fails with `EOPNOTSUPP` unless the device has what is asked for.
pub fn supported(is_supported: bool, what: &str) -> Result<()> {
    let lack = || Error::new(libc::EOPNOTSUPP, format!("the soft device has no {what}"));
    is_supported.then_some(()).ok_or_else(lack)
}

pub fn require_port(number: impl Into<u32>) -> Result<()> {
    require(number.into() == 1, "the soft device has only port 1")
}
