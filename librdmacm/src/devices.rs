//! The program's device contexts. The stack has others, so these ones' async events are the program's.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use ibcm::datapath::seam::Limits;
use ibcm::datapath::verbs::abi::Context;
use ibcm::{Domain, datapath};
use ibcm_process::Mutex;

use crate::abi::{IBV_XRCD_INIT_ATTR_FD, IBV_XRCD_INIT_ATTR_OFLAGS, Opaque, XrcdInitAttr};
use crate::entry::enter;
use crate::fault::{Fault, Outcome, made};
use crate::library::Library;
use crate::verbs::extended;

/// It is never closed, as programs keep contexts and domains past their last ID.
pub struct Device {
    opened: datapath::Device,
    domain: OnceLock<Domain>,
    xrc_domain: Mutex<usize>,
}

fn pointer<T>(raw: Option<NonNull<std::ffi::c_void>>) -> *mut T {
    raw.map_or(ptr::null_mut(), |raw| raw.as_ptr().cast())
}

impl Device {
    pub fn context(&self) -> *mut Context {
        pointer(self.opened.as_raw())
    }

    pub fn limits(&self) -> Limits {
        self.opened.limits()
    }

    /// The protection domain of IDs that are given none.
    pub fn domain(&self) -> Outcome<Opaque> {
        if self.domain.get().is_none() {
            let domain = self.opened.create_domain().map_err(ibcm::Error::from)?;
            self.domain.get_or_init(|| domain);
        }
        Ok(pointer(self.domain.get().and_then(Domain::as_raw)))
    }

    pub fn xrc_domain(&self) -> Outcome<Opaque> {
        let mut domain = self.xrc_domain.lock();
        if *domain == 0 {
            let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
            let mut wanted = XrcdInitAttr { comp_mask, fd: -1, oflags: libc::O_CREAT };
            // SAFETY: the context is open.
            let opened = unsafe {
                extended(self.context(), "ibv_open_xrcd", |ops| ops.open_xrcd)?(
                    self.context(),
                    &mut wanted,
                )
            };
            *domain = made("ibv_open_xrcd", opened)?.expose_provenance();
        }
        Ok(ptr::with_exposed_provenance_mut(*domain))
    }
}

impl Library {
    pub fn device(&self, name: &str) -> Outcome<&'static Device> {
        let mut devices = self.devices.lock();
        if let Some(device) = devices.iter().find(|device| device.opened.name() == name) {
            return Ok(device);
        }
        let opened =
            datapath::Device::open_verbs(name).map_err(|cause| Fault::new(libc::ENODEV, cause))?;
        let device = Box::leak(Box::new(Device {
            opened,
            domain: OnceLock::new(),
            xrc_domain: Mutex::new(0),
        }));
        devices.push(device);
        Ok(device)
    }

    /// Those that can be opened.
    fn contexts(&self) -> Vec<*mut Context> {
        let open =
            |name: String| self.device(&name).map_err(|fault| fault.log("rdma_get_devices")).ok();
        self.stack.device_names().into_iter().filter_map(open).map(Device::context).collect()
    }
}

export! { "1.0"
    fn rdma_get_devices(count: *mut c_int) -> *mut *mut Context {
        let list = enter("rdma_get_devices", || {
            let contexts = Library::get()?.contexts();
            // SAFETY: the list has room for them all, and ends in a null pointer.
            unsafe {
                let list = made("calloc", libc::calloc(contexts.len() + 1, size_of::<Opaque>()).cast())?;
                ptr::copy_nonoverlapping(contexts.as_ptr(), list, contexts.len());
                Ok((list, contexts.len() as c_int))
            }
        });
        let (list, length) = list.unwrap_or_default();
        // SAFETY: the program's promise.
        unsafe { count.as_mut() }.into_iter().for_each(|count| *count = length);
        list
    }

    fn rdma_free_devices(list: *mut *mut Context) {
        // SAFETY: it is null, or from `rdma_get_devices`.
        unsafe { libc::free(list.cast()) }
    }
}
