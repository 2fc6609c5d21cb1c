//! An `ibv_context` of the soft device. All contexts of a process use the same device, so each
//! records what was made on it, and destroys what is left when it is closed.

use std::cell::UnsafeCell;
use std::collections::HashSet;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ibcm::Gid;
use ibcm::mad::Lid;
use ibcm_datapath::backend::{Backend, Handle, Object};
use ibcm_datapath::verbs::abi;
use ibcm_softroce::SoftDevice;
use ibcm_sys::{Generation, Mutex};

use super::abi::VerbsContext;
use super::events::Events;
use crate::error::{Result, require};

/// The order in which `close` destroys objects, so that nothing is destroyed while another object
/// uses it.
const DESTRUCTION_ORDER: [Object; 6] = [
    Object::QueuePair,
    Object::Window,
    Object::Region,
    Object::Address,
    Object::SharedReceiveQueue,
    Object::CompletionQueue,
];

#[repr(C)]
pub struct Context {
    public: UnsafeCell<VerbsContext>,
    pub device: &'static SoftDevice,
    pub async_events: Arc<Events>,
    generation: Generation,
    is_closed: AtomicBool,
    /// What the device has made for it, which closing it destroys.
    objects: Mutex<HashSet<(Object, Handle)>>,
    /// Its queue pairs' multicast groups.
    pub attachments: Mutex<HashSet<(Handle, Gid)>>,
}

// SAFETY: we never touch the public part once it is made.
unsafe impl Send for Context {}
// SAFETY: the reason for `Send` holds for shared use too.
unsafe impl Sync for Context {}

impl Context {
    /// Creates a context. The returned pointer is the program's reference to it.
    pub fn open(
        public: VerbsContext,
        device: &'static SoftDevice,
        async_events: Arc<Events>,
    ) -> *mut abi::Context {
        let (is_closed, objects, attachments) = Default::default();
        let (public, generation) = (public.into(), Generation::current());
        let new =
            Self { public, device, async_events, generation, is_closed, objects, attachments };
        Arc::into_raw(Arc::new(new)).cast_mut().wrapping_byte_add(Self::OFFSET).cast()
    }

    const OFFSET: usize = offset_of!(VerbsContext, context);

    pub fn public(&self) -> *mut abi::Context {
        self.public.get().wrapping_byte_add(Self::OFFSET).cast()
    }

    fn around(public: *mut abi::Context) -> Result<*const Self> {
        require(!public.is_null(), "the context is null")?;
        Ok(public.wrapping_byte_sub(Self::OFFSET).cast())
    }

    /// The context behind a program's pointer. Fails if it is closed or inherited. The program's
    /// pointers must be valid.
    pub unsafe fn at<'a>(public: *mut abi::Context) -> Result<&'a Self> {
        // SAFETY: the program has it from `open`.
        let context = unsafe { &*Self::around(public)? };
        context.require_usable().map(|()| context)
    }

    /// Takes a reference to a program's context. The program's pointers must be valid.
    pub unsafe fn share(public: *mut abi::Context) -> Result<Arc<Self>> {
        // SAFETY: the program has a reference, from `open`.
        unsafe {
            Self::at(public)?;
            let whole = Self::around(public)?;
            Arc::increment_strong_count(whole);
            Ok(Arc::from_raw(whole))
        }
    }

    #[inline]
    pub fn is_usable(&self) -> bool {
        !self.generation.is_inherited() && !self.is_closed.load(Relaxed)
    }

    #[inline]
    pub fn require_usable(&self) -> Result<()> {
        require(
            self.is_usable(),
            "its context is closed, or was inherited through fork; open the device again",
        )
    }

    pub fn add(&self, kind: Object, handle: Handle) {
        self.objects.lock().insert((kind, handle));
    }

    /// Destroys an object on the device. The handle must have been added, and nothing may use it
    /// afterwards.
    pub unsafe fn destroy(&self, kind: Object, handle: Handle) -> Result<()> {
        // Hold the lock throughout, as the device may give the same handle to the next object.
        let mut objects = self.objects.lock();
        // SAFETY: the caller's promise.
        unsafe { self.device.destroy(kind, handle) }?;
        objects.remove(&(kind, handle));
        Ok(())
    }

    /// Closes a context. Like the kernel, it destroys every object that is left, so that no peer
    /// can reach the program's memory any more. The program's pointers must be valid.
    pub unsafe fn close(public: *mut abi::Context) -> Result<()> {
        let whole = Self::around(public)?;
        // SAFETY: the program gives up its reference. Any later call on an object that is destroyed
        // here fails.
        unsafe {
            if !(*whole).is_usable() {
                return Ok(());
            }
            let context = Arc::from_raw(whole);
            context.is_closed.store(true, Relaxed);
            context.async_events.close();
            for (queue_pair, gid) in context.attachments.lock().drain() {
                context.device.detach_group(queue_pair, gid, Lid(0))?;
            }
            let mut left = Vec::from_iter(context.objects.lock().drain());
            left.sort_by_key(|(kind, _)| DESTRUCTION_ORDER.iter().position(|it| it == kind));
            Ok(left
                .into_iter()
                .try_for_each(|(kind, handle)| context.device.destroy(kind, handle))?)
        }
    }
}
