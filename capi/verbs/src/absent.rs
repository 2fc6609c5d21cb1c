//! Stubs for the verbs that the soft device lacks, and for the functions that only a vendor's
//! provider calls. They exist so that programs and providers still load. Each ignores its arguments
//! and fails with `EOPNOTSUPP`, in the way that its kind of function reports failure.

use std::ffi::{c_int, c_void};
use std::ptr;

fn unsupported<T>(result: T) -> T {
    // SAFETY: each thread has one.
    unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
    result
}

macro_rules! absent {
    (objects $($version:literal: $($name:ident)+;)+) => {
        $(export! { $version $(fn $name() -> *mut c_void { unsupported(ptr::null_mut()) })+ })+
    };
    (numbers $number:expr, $($version:literal: $($name:ident)+;)+) => {
        $(export! { $version $(fn $name() -> c_int { unsupported($number) })+ })+
    };
    (private $result:ty = $value:expr; $($name:ident)+) => {
        export_private! { $(fn $name() -> $result { unsupported($value) })+ }
    };
}

absent! { objects
    "1.10": ibv_import_device ibv_import_pd ibv_import_mr;
    "1.12": ibv_reg_dmabuf_mr;
    "1.13": ibv_import_dm;
    "1.15": ibv_alloc_dmah;
    "1.18": ibv_create_comp_cntr;
}

// This list includes functions that return nothing, whose callers ignore the result.
absent! { numbers libc::EOPNOTSUPP,
    "1.0": ibv_copy_path_rec_from_kern ibv_copy_path_rec_to_kern ibv_copy_qp_attr_from_kern;
    "1.1": ibv_copy_ah_attr_from_kern ibv_resolve_eth_l2_from_gid;
    "1.10": ibv_query_ece ibv_set_ece ibv_unimport_pd ibv_unimport_mr;
    "1.13": ibv_unimport_dm;
    "1.15": ibv_dealloc_dmah;
    "1.16": ibv_query_port_speed;
    "1.18": _ibv_query_comp_cntr_caps ibv_destroy_comp_cntr ibv_qp_attach_comp_cntr
        ibv_inc_comp_cntr ibv_inc_err_comp_cntr ibv_read_comp_cntr ibv_read_err_comp_cntr
        ibv_set_comp_cntr ibv_set_err_comp_cntr;
}

absent! { numbers -1,
    "1.9": ibv_get_device_index;
    "1.16": ibv_dm_export_dmabuf_fd;
    "1.18": ibv_export_buf_dmabuf_fd;
}

absent! { private *mut c_void = ptr::null_mut();
    _verbs_init_and_alloc_context verbs_open_device ibv_dmabuf_heap_alloc
    ibv_dmabuf_heap_cc_shared_init
}

absent! { private c_int = libc::EOPNOTSUPP;
    __ioctl_final_num_attrs __verbs_log execute_ioctl ibv_cmd_advise_mr ibv_cmd_alloc_dm
    ibv_cmd_alloc_dmah ibv_cmd_alloc_mw ibv_cmd_alloc_pd ibv_cmd_attach_mcast ibv_cmd_close_xrcd
    ibv_cmd_create_ah ibv_cmd_create_comp_cntr ibv_cmd_create_counters ibv_cmd_create_cq
    ibv_cmd_create_cq_ex ibv_cmd_create_cq_ex2 ibv_cmd_create_flow ibv_cmd_create_flow_action_esp
    ibv_cmd_create_qp ibv_cmd_create_qp_ex ibv_cmd_create_qp_ex2 ibv_cmd_create_rwq_ind_table
    ibv_cmd_create_srq ibv_cmd_create_srq_ex ibv_cmd_create_wq ibv_cmd_dealloc_mw ibv_cmd_dealloc_pd
    ibv_cmd_dereg_mr ibv_cmd_destroy_ah ibv_cmd_destroy_comp_cntr ibv_cmd_destroy_counters
    ibv_cmd_destroy_cq ibv_cmd_destroy_flow ibv_cmd_destroy_flow_action ibv_cmd_destroy_qp
    ibv_cmd_destroy_rwq_ind_table ibv_cmd_destroy_srq ibv_cmd_destroy_wq ibv_cmd_detach_mcast
    ibv_cmd_export_dmabuf_fd ibv_cmd_free_dm ibv_cmd_free_dmah ibv_cmd_get_context
    ibv_cmd_inc_comp_cntr ibv_cmd_inc_err_comp_cntr ibv_cmd_modify_cq ibv_cmd_modify_flow_action_esp
    ibv_cmd_modify_qp ibv_cmd_modify_qp_ex ibv_cmd_modify_srq ibv_cmd_modify_wq ibv_cmd_open_qp
    ibv_cmd_open_xrcd ibv_cmd_poll_cq ibv_cmd_post_recv ibv_cmd_post_send ibv_cmd_post_srq_recv
    ibv_cmd_qp_attach_comp_cntr ibv_cmd_query_comp_cntr_caps ibv_cmd_query_context
    ibv_cmd_query_device ibv_cmd_query_device_any ibv_cmd_query_device_ex ibv_cmd_query_mr
    ibv_cmd_query_port ibv_cmd_query_port_speed ibv_cmd_query_qp ibv_cmd_query_srq
    ibv_cmd_read_comp_cntr ibv_cmd_read_counters ibv_cmd_read_err_comp_cntr ibv_cmd_reg_dm_mr
    ibv_cmd_reg_dmabuf_mr ibv_cmd_reg_mr ibv_cmd_reg_mr_ex ibv_cmd_req_notify_cq ibv_cmd_rereg_mr
    ibv_cmd_resize_cq ibv_cmd_set_comp_cntr ibv_cmd_set_err_comp_cntr ibv_dmabuf_heap_destroy
    ibv_dmabuf_heap_free ibv_get_fw_ver ibv_read_ibdev_sysfs_file verbs_init_cq verbs_set_ops
    verbs_uninit_context
}

/// Stands in for the functions by which a provider registers itself when it is loaded. No device
/// here belongs to a provider, so the call is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn ibcm_ignore_provider() {}

also_export!(ibcm_ignore_provider as ibv_register_driver, "1.1");
export! { "PRIVATE_34" fn verbs_register_driver_34() -> () {} }
also_export_private!(ibcm_ignore_provider as verbs_register_driver numbered);

/// A variable of rdma-core's that providers link to.
#[unsafe(no_mangle)]
pub static verbs_allow_disassociate_destroy: bool = false;

#[cfg(versioned)]
std::arch::global_asm!(
    ".symver verbs_allow_disassociate_destroy, verbs_allow_disassociate_destroy@@IBVERBS_PRIVATE_34"
);
also_export_private!(verbs_allow_disassociate_destroy as verbs_allow_disassociate_destroy);

/// Stands in for the verbs of version `IBVERBS_1.0`, whose structures differ from today's. A
/// program built for them loads, but gets no list of devices.
#[unsafe(no_mangle)]
pub extern "C" fn ibcm_first_abi() -> *mut c_void {
    unsupported(ptr::null_mut())
}

macro_rules! first_abi {
    ($($name:ident)+) => { $(also_export!(ibcm_first_abi as $name, "1.0");)+ };
}

first_abi! {
    ibv_ack_async_event ibv_ack_cq_events ibv_alloc_pd ibv_attach_mcast ibv_close_device
    ibv_create_ah ibv_create_cq ibv_create_qp ibv_create_srq ibv_dealloc_pd ibv_dereg_mr
    ibv_destroy_ah ibv_destroy_cq ibv_destroy_qp ibv_destroy_srq ibv_detach_mcast
    ibv_free_device_list ibv_get_async_event ibv_get_cq_event ibv_get_device_guid
    ibv_get_device_list ibv_get_device_name ibv_modify_qp ibv_modify_srq ibv_open_device
    ibv_query_device ibv_query_gid ibv_query_pkey ibv_query_port ibv_query_qp ibv_query_srq
    ibv_reg_mr ibv_resize_cq
}
