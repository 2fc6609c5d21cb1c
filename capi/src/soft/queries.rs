//! The queries of the soft device and its one port: attributes, GID and P_Key. Real limits come
//! from the device, and the rest are fixed values.

use std::ffi::{CString, c_int, c_void};
use std::mem::offset_of;

use ibcm::mad::port::{PortState, PortTables};
use ibcm::mad::{Mtu, Pkey};
use ibcm_datapath::backend::Backend;
use ibcm_datapath::verbs::abi::{self as verbs, DeviceAttr, DeviceAttrEx, Gid, PortAttr};

use super::abi::{self, GidEntry};
use super::context::Context;
use super::object::{error_number, require_port};
use crate::entry::{enter, errno, given_mut, status};
use crate::error::{Error, Result, require};

/// The limit that we report for objects that only memory limits.
const NOMINAL_LIMIT: c_int = 1 << 20;
/// An OUI of the locally administered kind, which no maker of adapters has.
const VENDOR: u32 = 0x02_0400;
/// `IBV_GID_TYPE_SYSFS_ROCE_V2`, which only rdma-core's private header has.
const SYSFS_ROCE_V2: u32 = 1;

fn device_attributes(context: &Context) -> Result<DeviceAttr> {
    let (limits, guid) = (context.device.limits(), context.device.status()?.node_guid.0.to_be());
    let (version, mut fw_ver) = (env!("CARGO_PKG_VERSION").as_bytes(), [[0; 32]; 2]);
    fw_ver[0][..version.len()].copy_from_slice(version);
    Ok(DeviceAttr {
        fw_ver,
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: isize::MAX as u64,
        page_size_cap: 0xffff_f000,
        vendor_id: VENDOR,
        max_qp: NOMINAL_LIMIT,
        max_qp_wr: limits.queue_depth as c_int,
        device_cap_flags: abi::IBV_DEVICE_SYS_IMAGE_GUID
            | abi::IBV_DEVICE_RC_RNR_NAK_GEN
            | abi::IBV_DEVICE_MEM_WINDOW
            | abi::IBV_DEVICE_MEM_MGT_EXTENSIONS
            | verbs::IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        max_sge: limits.segments as c_int,
        max_sge_rd: limits.segments as c_int,
        max_cq: NOMINAL_LIMIT,
        max_cqe: limits.completions as c_int,
        max_mr: NOMINAL_LIMIT,
        max_pd: NOMINAL_LIMIT,
        max_qp_rd_atom: limits.responder_resources.into(),
        max_res_rd_atom: NOMINAL_LIMIT * c_int::from(limits.responder_resources),
        max_qp_init_rd_atom: limits.initiator_depth.into(),
        atomic_cap: abi::IBV_ATOMIC_HCA,
        max_mw: NOMINAL_LIMIT,
        // Each group takes a descriptor.
        max_mcast_grp: 512,
        max_mcast_qp_attach: 1024,
        max_total_mcast_qp_attach: 512 * 1024,
        max_ah: NOMINAL_LIMIT,
        max_srq: NOMINAL_LIMIT,
        max_srq_wr: limits.shared_queue_depth as c_int,
        max_srq_sge: limits.segments as c_int,
        max_pkeys: 1,
        local_ca_ack_delay: limits.ack_delay.exponent(),
        phys_port_cnt: 1,
        ..DeviceAttr::default()
    })
}

fn port_attributes(context: &Context) -> Result<PortAttr> {
    const DISABLED: u8 = 3;
    const LINK_UP: u8 = 5;
    let (status, mut port) = (context.device.status()?, PortAttr::default());
    (port.state, port.phys_state) = match status.state {
        PortState::Active => (abi::IBV_PORT_ACTIVE, LINK_UP),
        _ => (abi::IBV_PORT_DOWN, DISABLED),
    };
    (port.max_mtu, port.active_mtu) =
        (u8::from(Mtu::Bytes4096).into(), u8::from(status.mtu).into());
    port.port_cap_flags = abi::IBV_PORT_CM_SUP | abi::IBV_PORT_IP_BASED_GIDS;
    (port.gid_tbl_len, port.pkey_tbl_len, port.max_msg_sz) = (1, 1, 1 << 30);
    // The device has no link whose speed it could report, so it reports one lane of the slowest
    // kind.
    (port.max_vl_num, port.active_width, port.active_speed) = (1, 1, 1);
    (port.link_layer, port.flags) = (verbs::IBV_LINK_LAYER_ETHERNET, verbs::IBV_QPF_GRH_REQUIRED);
    Ok(port)
}

/// The device's one GID entry. The program's pointers must be valid.
unsafe fn gid_entry(context: *mut verbs::Context, port: u32, index: u32) -> Result<GidEntry> {
    // SAFETY: the caller's promise.
    let device = unsafe { Context::at(context) }?.device;
    require_port(port)?;
    require(index == 0, "the soft device has only GID index 0")?;
    let entry =
        device.gid(0)?.ok_or_else(|| Error::new(libc::ENODATA, "its interface has gone"))?;
    let interface = entry.interface.and_then(|name| CString::new(name).ok()).unwrap_or_default();
    // SAFETY: it reads one string.
    let ndev_ifindex = unsafe { libc::if_nametoindex(interface.as_ptr()) };
    let gid_type = abi::IBV_GID_TYPE_ROCE_V2;
    Ok(GidEntry { gid: entry.gid.into(), gid_index: 0, port_num: 1, gid_type, ndev_ifindex })
}

/// Copies `ours` into a program's structure of `size` bytes, which may be from older or newer
/// headers. Any excess is zeroed. The program's pointers must be valid.
unsafe fn fill<T>(theirs: *mut T, size: usize, ours: &T) -> Result<()> {
    require(!theirs.is_null(), "the place for the answer is null")?;
    // SAFETY: the caller's promise is that it has that size.
    unsafe {
        theirs.cast::<u8>().write_bytes(0, size);
        theirs
            .cast::<u8>()
            .copy_from_nonoverlapping((&raw const *ours).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

pub unsafe extern "C" fn query_device_ex(
    context: *mut verbs::Context,
    _input: *const c_void,
    out: *mut DeviceAttrEx,
    size: usize,
) -> c_int {
    // SAFETY: the program's promise.
    error_number("ibv_query_device_ex", || unsafe {
        let mut all = DeviceAttrEx::default();
        all.orig_attr = device_attributes(Context::at(context)?)?;
        (all.device_cap_flags_ex, all.phys_port_cnt_ex) =
            (all.orig_attr.device_cap_flags.into(), 1);
        fill(out, size, &all)
    })
}

pub unsafe extern "C" fn query_port(
    context: *mut verbs::Context,
    port: u8,
    out: *mut PortAttr,
    size: usize,
) -> c_int {
    // SAFETY: the program's promise.
    error_number("ibv_query_port", || unsafe {
        require_port(port)?;
        fill(out, size, &port_attributes(Context::at(context)?)?)
    })
}

verbs! {
    fn ibv_query_device(context: *mut verbs::Context, out: *mut DeviceAttr) -> c_int {
        // SAFETY: the program's promise. The extended structure starts with this one.
        unsafe { query_device_ex(context, std::ptr::null(), out.cast(), size_of::<DeviceAttr>()) }
    }

    fn ibv_query_port(context: *mut verbs::Context, port: u8, out: *mut PortAttr) -> c_int {
        // SAFETY: the program's promise. The first form of the structure ends with its flags.
        unsafe { query_port(context, port, out, offset_of!(PortAttr, flags) + 1) }
    }

    fn ibv_query_gid(context: *mut verbs::Context, port: u8, index: c_int, out: *mut Gid) -> c_int {
        // SAFETY: the program's promise.
        status("ibv_query_gid", || unsafe { fill(out, size_of::<Gid>(), &gid_entry(context, port.into(), index as u32)?.gid) })
    }

    fn ibv_query_gid_type(context: *mut verbs::Context, port: u8, index: u32, out: *mut u32) -> c_int {
        // SAFETY: the program's promise.
        status("ibv_query_gid_type", || unsafe {
            gid_entry(context, port.into(), index)?;
            fill(out, size_of::<u32>(), &SYSFS_ROCE_V2)
        })
    }

    fn _ibv_query_gid_ex(context: *mut verbs::Context, port: u32, index: u32, out: *mut GidEntry, flags: u32, size: usize) -> c_int {
        error_number("ibv_query_gid_ex", || {
            require(flags == 0, "it takes no flags")?;
            // SAFETY: the program's promise.
            unsafe { fill(out, size, &gid_entry(context, port, index)?) }
        })
    }

    fn _ibv_query_gid_table(context: *mut verbs::Context, out: *mut GidEntry, room: usize, flags: u32, size: usize) -> isize {
        let filled = enter("ibv_query_gid_table", || {
            require(flags == 0 && room > 0, "it takes no flags, and needs room for one entry")?;
            // SAFETY: the program's promise.
            unsafe { fill(out, size, &gid_entry(context, 1, 0)?) }
        });
        filled.map_or_else(|| -errno() as isize, |()| 1)
    }

    fn ibv_query_pkey(context: *mut verbs::Context, port: u8, index: c_int, out: *mut u16) -> c_int {
        // SAFETY: the program's promise.
        status("ibv_query_pkey", || unsafe {
            Context::at(context).and(require_port(port))?;
            require(index == 0, "the soft device has only P_Key index 0")?;
            given_mut("the place for the answer", out).map(|out| *out = Pkey::DEFAULT.0.to_be())
        })
    }

    fn ibv_get_pkey_index(context: *mut verbs::Context, port: u8, pkey: u16) -> c_int {
        status("ibv_get_pkey_index", || {
            // SAFETY: the program's promise.
            unsafe { Context::at(context) }.and(require_port(port))?;
            let is_there = Pkey(u16::from_be(pkey)) == Pkey::DEFAULT;
            is_there.then_some(()).ok_or_else(|| Error::new(libc::ENOENT, "the soft device has only P_Key 0xffff"))
        })
    }
}
