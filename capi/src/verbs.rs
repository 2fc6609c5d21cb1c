//! The functions of libibverbs that we call on the program's own objects. They are looked up at run
//! time in `libibverbs.so.1`, which is either rdma-core's or ours for the soft device.

use std::ffi::c_int;
use std::sync::OnceLock;

use ibcm_datapath::verbs::abi::{Context, Gid, Qp, QpAttr};
use libloading::os::unix::{Library, RTLD_NOW};

use crate::abi::{Ece, ExtendedOps, Opaque, QpInitAttrEx, SrqInitAttrEx};
use crate::error::{Error, Result};

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {
        pub struct Verbs {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)+
            /// Whether this is our libibverbs, which has the soft device.
            pub is_ours: bool,
            _loaded: Library,
        }

        fn load() -> Result<Verbs, libloading::Error> {
            // SAFETY: the library's initialisers need nothing of us, each type is that of the
            // symbol's default version, and the pointers live no longer than `_loaded`.
            unsafe {
                let loaded = Library::open(Some("libibverbs.so.1"), RTLD_NOW)?;
                let is_ours = loaded.get::<*const u8>("IBCM_SOFT_VERBS").is_ok();
                Ok(Verbs { $($name: *loaded.get(stringify!($name))?,)+ is_ours, _loaded: loaded })
            }
        }
    };
}

// An extended structure starts with the plain one.
functions! {
    ibv_create_comp_channel(*mut Context) -> Opaque;
    ibv_destroy_comp_channel(Opaque) -> c_int;
    ibv_create_cq(*mut Context, c_int, Opaque, Opaque, c_int) -> Opaque;
    ibv_destroy_cq(Opaque) -> c_int;
    ibv_create_qp(Opaque, *mut QpInitAttrEx) -> *mut Qp;
    ibv_modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
    ibv_destroy_qp(*mut Qp) -> c_int;
    ibv_create_srq(Opaque, *mut SrqInitAttrEx) -> Opaque;
    ibv_destroy_srq(Opaque) -> c_int;
    ibv_attach_mcast(*mut Qp, *const Gid, u16) -> c_int;
    ibv_detach_mcast(*mut Qp, *const Gid, u16) -> c_int;
    ibv_query_ece(*mut Qp, *mut Ece) -> c_int;
    ibv_set_ece(*mut Qp, *mut Ece) -> c_int;
}

pub fn verbs() -> Result<&'static Verbs> {
    static VERBS: OnceLock<Verbs> = OnceLock::new();
    match VERBS.get() {
        Some(verbs) => Ok(verbs),
        None => {
            let verbs =
                load().map_err(|cause| Error::new(libc::ENODEV, format!("libibverbs: {cause}")))?;
            Ok(ibcm_sys::without_fork(|| VERBS.get_or_init(|| verbs)))
        }
    }
}

/// Finds an extended verb in a context's table, as the inline functions of `verbs.h` do. The
/// context must be open.
pub unsafe fn extended<F>(
    context: *mut Context,
    name: &str,
    pick: fn(&ExtendedOps) -> Option<F>,
) -> Result<F> {
    // SAFETY: every context of a libibverbs that has `ibv_query_ece` is an extended one.
    let operations = unsafe { &*context.cast::<ExtendedOps>().sub(1) };
    pick(operations).ok_or_else(|| Error::of(name, libc::EOPNOTSUPP))
}
