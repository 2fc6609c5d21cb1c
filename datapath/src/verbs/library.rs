//! Loads libibverbs at run time, so that neither the build nor the soft device needs it.
//!
//! `Library` has a pointer to each function that the back end calls. The optional ones are missing
//! from older versions of the library.

use std::error::Error as _;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libloading::os::unix::{Library as Loaded, RTLD_NOW};

use super::abi::{
    AhAttr, AsyncEvent, CompChannel, Context, DeviceAttr, Ece, Gid, IBV_FORK_DISABLED, Mr,
    PortAttr, Qp, QpAttr, QpInitAttr, SrqInitAttr,
};
use super::errno::check;
use crate::{Error, Result};

type Opaque = *mut c_void;

macro_rules! functions {
    (
        required { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)+ }
        optional { $($extra:ident($($extra_argument:ty),*) -> $extra_result:ty;)+ }
    ) => {
        pub(super) struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
            $(pub $extra: Option<unsafe extern "C" fn($($extra_argument),*) -> $extra_result>,)+
            _loaded: Loaded,
        }

        impl Library {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the library's initialisers need nothing of us. Each type is that of
                // the symbol's default version, and the pointers live no longer than `_loaded`.
                unsafe {
                    let loaded = Loaded::open(Some("libibverbs.so.1"), RTLD_NOW)?;
                    Ok(Self {
                        $($name: *loaded.get(stringify!($name))?,)+
                        $($extra: loaded.get(stringify!($extra)).ok().map(|symbol| *symbol),)+
                        _loaded: loaded,
                    })
                }
            }
        }
    };
}

functions! {
    required {
        ibv_get_device_list(*mut c_int) -> *mut Opaque;
        ibv_free_device_list(*mut Opaque);
        ibv_get_device_name(Opaque) -> *const c_char;
        ibv_open_device(Opaque) -> *mut Context;
        ibv_close_device(*mut Context) -> c_int;
        ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
        ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
        ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
        ibv_ack_async_event(*mut AsyncEvent);
        ibv_alloc_pd(*mut Context) -> Opaque;
        ibv_dealloc_pd(Opaque) -> c_int;
        ibv_reg_mr(Opaque, Opaque, usize, c_int) -> *mut Mr;
        ibv_dereg_mr(*mut Mr) -> c_int;
        ibv_create_comp_channel(*mut Context) -> *mut CompChannel;
        ibv_destroy_comp_channel(*mut CompChannel) -> c_int;
        ibv_create_cq(*mut Context, c_int, Opaque, *mut CompChannel, c_int) -> Opaque;
        ibv_destroy_cq(Opaque) -> c_int;
        ibv_get_cq_event(*mut CompChannel, *mut Opaque, *mut Opaque) -> c_int;
        ibv_ack_cq_events(Opaque, c_uint);
        ibv_create_qp(Opaque, *mut QpInitAttr) -> *mut Qp;
        ibv_modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
        ibv_query_qp(*mut Qp, *mut QpAttr, c_int, *mut QpInitAttr) -> c_int;
        ibv_destroy_qp(*mut Qp) -> c_int;
        ibv_create_ah(Opaque, *mut AhAttr) -> Opaque;
        ibv_destroy_ah(Opaque) -> c_int;
        ibv_attach_mcast(*mut Qp, *const Gid, u16) -> c_int;
        ibv_detach_mcast(*mut Qp, *const Gid, u16) -> c_int;
        ibv_create_srq(Opaque, *mut SrqInitAttr) -> Opaque;
        ibv_destroy_srq(Opaque) -> c_int;
    }
    optional {
        ibv_fork_init() -> c_int;
        ibv_is_fork_initialized() -> c_int;
        ibv_query_ece(*mut Qp, *mut Ece) -> c_int;
        ibv_set_ece(*mut Qp, *mut Ece) -> c_int;
        ibv_resize_cq(Opaque, c_int) -> c_int;
        ibv_reg_dmabuf_mr(Opaque, u64, usize, u64, c_int, c_int) -> *mut Mr;
    }
}

static LEAVES_FORK_INIT: AtomicBool = AtomicBool::new(false);

/// Keeps us from calling `ibv_fork_init`, which changes how all of the process registers memory.
/// A C program decides that for itself, as it does with Linux's librdmacm.
pub fn leave_fork_init_to_program() {
    LEAVES_FORK_INIT.store(true, Relaxed);
}

impl Library {
    /// Before Linux 5.12, a parent that writes to a registered page after a fork gets a new page,
    /// and the device keeps the old one. `ibv_fork_init` keeps such pages out of the child instead.
    fn protect_from_fork(&self) {
        // SAFETY: neither function takes an argument or needs an open device.
        unsafe {
            let is_needed =
                self.ibv_is_fork_initialized.is_none_or(|ask| ask() == IBV_FORK_DISABLED);
            if let Some(init) = self.ibv_fork_init.filter(|_| is_needed)
                && let Err(cause) = check(init())
            {
                tracing::warn!(
                    "on this kernel a fork can corrupt RDMA transfers, and ibv_fork_init failed \
                     ({cause}); set RDMAV_FORK_SAFE=1"
                );
            }
        }
    }

    /// Loads the library at the first call. It is never unloaded, as its providers point into it.
    /// After a failure, the next call tries again.
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Library> = OnceLock::new();
        if let Some(library) = LIBRARY.get() {
            return Ok(library);
        }
        let library = Self::load().map_err(|error| {
            let reason = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            Error::NoLibrary { reason: reason.into() }
        })?;
        Ok(LIBRARY.get_or_init(|| {
            if !LEAVES_FORK_INIT.load(Relaxed) {
                library.protect_from_fork();
            }
            library
        }))
    }
}
