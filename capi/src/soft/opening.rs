//! Lists the soft device, and opens and closes its contexts. Opening one fills in the function
//! tables through which the inline functions of `verbs.h` reach the other modules.

use std::ffi::{c_char, c_int};
use std::ptr;

use ibcm::mad::port::PortTables;
use ibcm_datapath::verbs::abi::{self as verbs, ContextOps};

use super::abi::{self, Device, VerbsContext};
use super::context::Context;
use super::events::Events;
use super::object::new_object;
use super::{completions, device, memory, polling, posting, queries, queue_pair};
use crate::abi::Opaque;
use crate::entry::{enter, status};
use crate::error::{non_null, require};

/// An `ibv_device` followed by zeros. A vendor's library reads past the structure to see whether
/// the device is one of its own.
#[repr(C)]
struct Listed(Device, [usize; 32]);

const fn text<const N: usize>(words: &str) -> [c_char; N] {
    let (mut padded, mut index) = ([0; N], 0);
    while index < words.len() {
        padded[index] = words.as_bytes()[index] as c_char;
        index += 1;
    }
    padded
}

/// The one entry of the device list. It stands for the device of whichever process opens it. The
/// sysfs paths do not exist.
static LISTED: Listed = Listed(
    Device {
        _ops: [0; 2],
        node_type: abi::IBV_NODE_CA,
        transport_type: abi::IBV_TRANSPORT_IB,
        name: text(device::NAME),
        dev_name: text(device::NAME),
        dev_path: text("/sys/class/infiniband_verbs/soft0"),
        ibdev_path: text("/sys/class/infiniband/soft0"),
    },
    [0; 32],
);

fn public_context(events: c_int) -> VerbsContext {
    let mut ops = ContextOps::default();
    ops._compat_query_device = address_of!(queries::ibv_query_device);
    ops._compat_query_port = address_of!(queries::ibv_query_port);
    ops.alloc_mw = Some(memory::alloc_mw);
    ops.bind_mw = address_of!(posting::bind_mw);
    ops.dealloc_mw = Some(memory::dealloc_mw);
    ops.poll_cq = Some(polling::poll_cq);
    ops.req_notify_cq = Some(polling::req_notify_cq);
    ops.post_srq_recv = Some(posting::post_srq_recv);
    ops.post_send = Some(posting::post_send);
    ops.post_recv = Some(posting::post_recv);
    VerbsContext {
        query_port: address_of!(queries::query_port),
        before_create_cq_ex: [0; 24],
        create_cq_ex: address_of!(create_cq_ex),
        private: 0,
        query_device_ex: address_of!(queries::query_device_ex),
        before_create_qp_ex: [0; 5],
        create_qp_ex: address_of!(create_qp_ex),
        before_placeholder: [0; 4],
        placeholder: 0,
        sz: size_of::<VerbsContext>(),
        context: verbs::Context {
            device: (&raw const LISTED).cast_mut().cast(),
            ops,
            // There is no kernel device for commands, but callers expect an open descriptor.
            cmd_fd: events,
            async_fd: events,
            num_comp_vectors: 1,
            mutex: libc::PTHREAD_MUTEX_INITIALIZER,
            abi_compat: usize::MAX,
        },
    }
}

unsafe extern "C" fn create_cq_ex(
    context: *mut verbs::Context,
    wanted: *const abi::CqInitAttrEx,
) -> Opaque {
    // SAFETY: the program's promise.
    new_object("ibv_create_cq_ex", || unsafe {
        completions::create_extended(context, wanted, polling::readers())
    })
}

unsafe extern "C" fn create_qp_ex(
    _: *mut verbs::Context,
    wanted: *mut abi::WholeQpInitAttrEx,
) -> Opaque {
    // SAFETY: the program's promise.
    new_object("ibv_create_qp_ex", || unsafe {
        queue_pair::create_extended(wanted, super::builders::table())
    })
}

verbs! {
    fn ibv_get_device_list(count: *mut c_int) -> *mut *const Device {
        new_object("ibv_get_device_list", || {
            let is_there = device::config().is_some();
            if !is_there {
                tracing::info!("ibv_get_device_list: IBCM_DEVICE names no soft device, so there is none");
            }
            // SAFETY: the list has room for the device and a null pointer. The rest is the
            // program's promise.
            unsafe {
                let list = non_null("calloc", libc::calloc(2, size_of::<Opaque>()).cast::<*const Device>())?;
                list.write(if is_there { (&raw const LISTED).cast() } else { ptr::null() });
                count.as_mut().into_iter().for_each(|count| *count = is_there.into());
                Ok(list)
            }
        })
    }

    fn ibv_free_device_list(list: Opaque) {
        // SAFETY: it is null, or from `ibv_get_device_list`.
        unsafe { libc::free(list) };
    }

    fn ibv_get_device_name(_device: *const Device) -> *const c_char {
        LISTED.0.name.as_ptr()
    }

    fn ibv_get_device_guid(_device: *const Device) -> u64 {
        enter("ibv_get_device_guid", || Ok(device::open()?.status()?.node_guid.0.to_be())).unwrap_or(0)
    }

    fn ibv_open_device(listed: *const Device) -> *mut verbs::Context {
        new_object("ibv_open_device", || {
            require(!listed.is_null(), "the device is null")?;
            let (device, events) = (device::open()?, Events::new()?);
            Ok(Context::open(public_context(events.descriptor()), device, events))
        })
    }

    fn ibv_close_device(context: *mut verbs::Context) -> c_int {
        // SAFETY: the program's promise.
        status("ibv_close_device", || unsafe { Context::close(context) })
    }
}
