//! The `ibv_context`s that the program sees in `id->verbs` and from `rdma_get_devices`, each with
//! its default protection domain. The stack opens contexts of its own, so the asynchronous events
//! of these ones are left to the program.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock, Weak};

use ibcm::mad::port::HardwarePort;
use ibcm::{Domain, datapath};
use ibcm_datapath::verbs::abi::Context;
use ibcm_sys::{Mutex, PerProcess};

use crate::abi::{IBV_XRCD_INIT_ATTR_FD, IBV_XRCD_INIT_ATTR_OFLAGS, Opaque, XrcdInitAttr};
use crate::entry::enter;
use crate::error::{Error, Result, non_null};
use crate::library::Library;
use crate::soft;
use crate::verbs::extended;

/// The process's contexts. A child of `fork` starts with none, because the kernel refuses it some
/// calls on its parent's.
#[derive(Default)]
struct Contexts {
    /// Programs keep contexts and domains past their last ID. So a context is closed only when a
    /// lookup finds its device gone, and no ID or list has it.
    open: Mutex<Vec<Arc<Device>>>,
    /// The devices in each list from `rdma_get_devices`, by the list's address.
    lists: Mutex<BTreeMap<usize, Vec<Arc<Device>>>>,
    /// A cache by name. Each entry has the stack's count of removals for that name at the time of
    /// the lookup, and is stale once that count changes.
    known: Mutex<BTreeMap<String, (u64, Weak<Device>)>>,
}

fn contexts() -> &'static Contexts {
    static CONTEXTS: PerProcess<Contexts> = PerProcess::new();
    CONTEXTS.get_or_init(Contexts::default)
}

pub struct Device {
    incarnation: Option<u64>,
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

    /// The protection domain of IDs that are given none.
    pub fn domain(&self) -> Result<Opaque> {
        if self.domain.get().is_none() {
            let domain = self.opened.create_domain().map_err(ibcm::Error::from)?;
            self.domain.get_or_init(|| domain);
        }
        Ok(pointer(self.domain.get().and_then(Domain::as_raw)))
    }

    pub fn xrc_domain(&self) -> Result<Opaque> {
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
            *domain = non_null("ibv_open_xrcd", opened)?.expose_provenance();
        }
        Ok(ptr::with_exposed_provenance_mut(*domain))
    }
}

/// A number that tells a device from an earlier one with the same name.
fn incarnation(name: &str) -> io::Result<Option<u64>> {
    let port = HardwarePort::all()?.into_iter().find(|port| port.device() == name);
    port.map_or(Ok(None), |port| port.incarnation())
}

/// Forgets the contexts of devices that have been removed. A context stays if sysfs cannot be read
/// at the moment.
fn close_removed() {
    contexts().open.lock().retain(|device| {
        incarnation(device.opened.name()).ok().is_none_or(|now| now == device.incarnation)
    });
}

fn open(name: &str) -> Result<Arc<Device>> {
    let mut all = contexts().open.lock();
    if let Some(device) = all.iter().find(|device| device.opened.name() == name) {
        return Ok(device.clone());
    }
    let incarnation = incarnation(name)?;
    let opened = datapath::Device::open_for_program(name)
        .map_err(|cause| Error::new(libc::ENODEV, cause))?;
    let (domain, xrc_domain) = Default::default();
    all.push(Arc::new(Device { incarnation, opened, domain, xrc_domain }));
    Ok(all[all.len() - 1].clone())
}

impl Library {
    fn device_names(&self) -> Vec<String> {
        if self.soft.is_some() {
            vec![soft::device::NAME.into()]
        } else {
            self.stack.device_names()
        }
    }

    pub fn device(&self, name: &str) -> Result<Arc<Device>> {
        let name = if self.soft.is_some() { soft::device::NAME } else { name };
        let (removals, mut known) = (self.stack.removals(name), contexts().known.lock());
        let current = known.get(name).filter(|(then, _)| *then == removals);
        if let Some(device) = current.and_then(|(_, device)| device.upgrade()) {
            return Ok(device);
        }
        close_removed();
        open(name)
            .inspect(|device| _ = known.insert(name.into(), (removals, Arc::downgrade(device))))
    }
}

export! { "1.0"
    fn rdma_get_devices(count: *mut c_int) -> *mut *mut Context {
        const NAME: &str = "rdma_get_devices";
        let list = enter(NAME, || {
            close_removed();
            let names = Library::get()?.device_names();
            let devices: Vec<_> = names.iter().filter_map(|name| open(name).map_err(|error| error.log(NAME)).ok()).collect();
            // SAFETY: the list has room for them all, and ends in a null pointer.
            let list = unsafe {
                let list = non_null("calloc", libc::calloc(devices.len() + 1, size_of::<Opaque>()).cast::<*mut Context>())?;
                devices.iter().enumerate().for_each(|(index, device)| list.add(index).write(device.context()));
                list
            };
            let length = devices.len() as c_int;
            contexts().lists.lock().insert(list.addr(), devices);
            Ok((list, length))
        });
        let (list, length) = list.unwrap_or_default();
        // SAFETY: the program's promise.
        if let Some(count) = unsafe { count.as_mut() } {
            *count = length;
        }
        list
    }

    fn rdma_free_devices(list: *mut *mut Context) {
        enter("rdma_free_devices", || {
            contexts().lists.lock().remove(&list.addr());
            // SAFETY: it is null, or from `rdma_get_devices`.
            unsafe { libc::free(list.cast()) };
            Ok(())
        });
    }
}
