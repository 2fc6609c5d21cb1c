//! The part of libibverbs' ABI that the back end uses. Fields keep their C names.
//!
//! A structure that the library allocates is declared only as far as it is read, and says so.

#![expect(missing_docs, reason = "rdma-core documents each field under the same name")]

use std::ffi::{c_int, c_void};

use crate::backend::{Capacity, PollCq, Post, ReceiveRequest, SendRequest};

/// `ibv_context`.
#[repr(C)]
pub struct Context {
    pub device: *mut c_void,
    pub ops: ContextOps,
    pub cmd_fd: c_int,
    pub async_fd: c_int,
    pub num_comp_vectors: c_int,
    pub mutex: libc::pthread_mutex_t,
    /// All ones if a [`ContextPrefix`] lies before it.
    pub abi_compat: usize,
}

/// The end of `verbs_context`, up to its `ibv_context`.
#[repr(C)]
pub struct ContextPrefix {
    pub query_device_ex: Option<QueryDeviceEx>,
    other_operations: [usize; 10],
    placeholder: u64,
    sz: usize,
}

/// `ibv_context_ops`: the provider's fast path, which the C header reaches by inline functions.
#[derive(Default)]
#[repr(C)]
pub struct ContextOps {
    pub _compat_query_device: usize,
    pub _compat_query_port: usize,
    before_windows: [usize; 5],
    pub alloc_mw: Option<AllocMw>,
    pub bind_mw: usize,
    pub dealloc_mw: Option<DeallocMw>,
    before_poll: usize,
    pub poll_cq: Option<PollCq>,
    pub req_notify_cq: Option<ReqNotifyCq>,
    before_shared: [usize; 7],
    pub post_srq_recv: Option<Post<ReceiveRequest>>,
    before_post: [usize; 4],
    pub post_send: Option<Post<SendRequest>>,
    pub post_recv: Option<Post<ReceiveRequest>>,
    after_post: [usize; 5],
}

pub type AllocMw = unsafe extern "C" fn(*mut c_void, u32) -> *mut Mw;
pub type QueryDeviceEx =
    unsafe extern "C" fn(*mut Context, *const c_void, *mut DeviceAttrEx, usize) -> c_int;
pub type DeallocMw = unsafe extern "C" fn(*mut Mw) -> c_int;
pub type ReqNotifyCq = unsafe extern "C" fn(*mut c_void, c_int) -> c_int;

/// `ibv_async_event`.
#[derive(Default)]
#[repr(C)]
pub struct AsyncEvent {
    pub element: EventElement,
    pub event_type: u32,
}

/// What an event is about. Its type says which field is set.
#[repr(C)]
pub union EventElement {
    pub cq: *mut c_void,
    pub qp: *mut Qp,
    pub port_num: c_int,
}

impl Default for EventElement {
    fn default() -> Self {
        Self { cq: std::ptr::null_mut() }
    }
}

/// `ibv_ece`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Ece {
    pub vendor_id: u32,
    pub options: u32,
    pub comp_mask: u32,
}

pub const IBV_EVENT_CQ_ERR: u32 = 0;
pub const IBV_EVENT_QP_FATAL: u32 = 1;
pub const IBV_EVENT_QP_REQ_ERR: u32 = 2;
pub const IBV_EVENT_QP_ACCESS_ERR: u32 = 3;
pub const IBV_EVENT_COMM_EST: u32 = 4;
pub const IBV_EVENT_DEVICE_FATAL: u32 = 8;
pub const IBV_EVENT_PORT_ACTIVE: u32 = 9;
pub const IBV_EVENT_PORT_ERR: u32 = 10;
pub const IBV_EVENT_LID_CHANGE: u32 = 11;
pub const IBV_EVENT_PKEY_CHANGE: u32 = 12;
pub const IBV_EVENT_SM_CHANGE: u32 = 13;
pub const IBV_EVENT_CLIENT_REREGISTER: u32 = 17;
pub const IBV_EVENT_GID_CHANGE: u32 = 18;

/// `ibv_device_attr`.
#[derive(Default)]
#[repr(C)]
pub struct DeviceAttr {
    pub fw_ver: [[u8; 32]; 2],
    pub node_guid: u64,
    pub sys_image_guid: u64,
    pub max_mr_size: u64,
    pub page_size_cap: u64,
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub hw_ver: u32,
    pub max_qp: c_int,
    pub max_qp_wr: c_int,
    pub device_cap_flags: u32,
    pub max_sge: c_int,
    pub max_sge_rd: c_int,
    pub max_cq: c_int,
    pub max_cqe: c_int,
    pub max_mr: c_int,
    pub max_pd: c_int,
    pub max_qp_rd_atom: c_int,
    pub max_ee_rd_atom: c_int,
    pub max_res_rd_atom: c_int,
    pub max_qp_init_rd_atom: c_int,
    pub max_ee_init_rd_atom: c_int,
    pub atomic_cap: u32,
    pub max_ee: c_int,
    pub max_rdd: c_int,
    pub max_mw: c_int,
    pub max_raw_ipv6_qp: c_int,
    pub max_raw_ethy_qp: c_int,
    pub max_mcast_grp: c_int,
    pub max_mcast_qp_attach: c_int,
    pub max_total_mcast_qp_attach: c_int,
    pub max_ah: c_int,
    pub max_fmr: c_int,
    pub max_map_per_fmr: c_int,
    pub max_srq: c_int,
    pub max_srq_wr: c_int,
    pub max_srq_sge: c_int,
    pub max_pkeys: u16,
    pub local_ca_ack_delay: u8,
    pub phys_port_cnt: u8,
}

/// `ibv_device_attr_ex`.
#[derive(Default)]
#[repr(C)]
pub struct DeviceAttrEx {
    pub orig_attr: DeviceAttr,
    before_flags: [u64; 6],
    pub device_cap_flags_ex: u64,
    before_ports: [u32; 27],
    pub phys_port_cnt_ex: u32,
    /// Older providers fill in all that they know of, whatever size they are given.
    after_ports: [u64; 18],
}

/// `ibv_port_attr`.
#[derive(Default)]
#[repr(C)]
pub struct PortAttr {
    pub state: u32,
    pub max_mtu: u32,
    pub active_mtu: u32,
    pub gid_tbl_len: c_int,
    pub port_cap_flags: u32,
    pub max_msg_sz: u32,
    pub bad_pkey_cntr: u32,
    pub qkey_viol_cntr: u32,
    pub pkey_tbl_len: u16,
    pub lid: u16,
    pub sm_lid: u16,
    pub lmc: u8,
    pub max_vl_num: u8,
    pub sm_sl: u8,
    pub subnet_timeout: u8,
    pub init_type_reply: u8,
    pub active_width: u8,
    pub active_speed: u8,
    pub phys_state: u8,
    pub link_layer: u8,
    pub flags: u8,
    after_flags: [u8; 8],
}

/// `ibv_mr`.
#[repr(C)]
pub struct Mr {
    pub context: *mut Context,
    pub pd: *mut c_void,
    pub addr: *mut c_void,
    pub length: usize,
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

/// `ibv_mw`.
#[repr(C)]
pub struct Mw {
    pub context: *mut Context,
    pub pd: *mut c_void,
    pub rkey: u32,
    pub handle: u32,
    pub type_: u32,
}

/// `ibv_srq_init_attr`.
#[derive(Default)]
#[repr(C)]
pub struct SrqInitAttr {
    pub srq_context: *mut c_void,
    pub max_wr: u32,
    pub max_sge: u32,
    pub srq_limit: u32,
}

/// `ibv_comp_channel`.
#[repr(C)]
pub struct CompChannel {
    pub context: *mut Context,
    pub fd: c_int,
    pub refcnt: c_int,
}

/// The start of `ibv_qp`.
#[repr(C)]
pub struct Qp {
    pub context: *mut Context,
    pub qp_context: *mut c_void,
    pub pd: *mut c_void,
    pub send_cq: *mut c_void,
    pub recv_cq: *mut c_void,
    pub srq: *mut c_void,
    pub handle: u32,
    pub qp_num: u32,
    pub state: u32,
    pub qp_type: u32,
}

/// `ibv_qp_init_attr`.
#[derive(Default)]
#[repr(C)]
pub struct QpInitAttr {
    pub qp_context: *mut c_void,
    pub send_cq: *mut c_void,
    pub recv_cq: *mut c_void,
    pub srq: *mut c_void,
    pub cap: Capacity,
    pub qp_type: u32,
    pub sq_sig_all: c_int,
}

/// `ibv_gid`, which is aligned as two 64-bit numbers.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Gid {
    pub raw: [u8; 16],
    alignment: [u64; 0],
}

impl From<ibcm_mad::Gid> for Gid {
    fn from(gid: ibcm_mad::Gid) -> Self {
        Self { raw: gid.0, alignment: [] }
    }
}

/// `ibv_global_route`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct GlobalRoute {
    pub dgid: Gid,
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

/// `ibv_ah_attr`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct AhAttr {
    pub grh: GlobalRoute,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

/// `ibv_qp_attr`.
#[derive(Default)]
#[repr(C)]
pub struct QpAttr {
    pub qp_state: u32,
    pub cur_qp_state: u32,
    pub path_mtu: u32,
    pub path_mig_state: u32,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    pub cap: Capacity,
    pub ah_attr: AhAttr,
    pub alt_ah_attr: AhAttr,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
    pub rate_limit: u32,
}

pub const IBV_QPT_RC: u32 = 2;
pub const IBV_QPT_UD: u32 = 4;
pub const IBV_LINK_LAYER_ETHERNET: u8 = 2;
pub const IBV_QPF_GRH_REQUIRED: u8 = 1;
pub const IBV_FORK_DISABLED: c_int = 0;
pub const IB_UVERBS_DEVICE_FLUSH_GLOBAL: u64 = 1 << 38;
pub const IB_UVERBS_DEVICE_FLUSH_PERSISTENT: u64 = 1 << 39;
pub const IBV_MW_TYPE_2: u32 = 2;
pub const IBV_ATOMIC_NONE: u32 = 0;
pub const IBV_DEVICE_MEM_WINDOW_TYPE_2A: u32 = 1 << 23;
pub const IBV_DEVICE_MEM_WINDOW_TYPE_2B: u32 = 1 << 24;

pub const IBV_QP_STATE: c_int = 1;
pub const IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
pub const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
pub const IBV_QP_PORT: c_int = 1 << 5;
pub const IBV_QP_QKEY: c_int = 1 << 6;
pub const IBV_QP_AV: c_int = 1 << 7;
pub const IBV_QP_PATH_MTU: c_int = 1 << 8;
pub const IBV_QP_TIMEOUT: c_int = 1 << 9;
pub const IBV_QP_RETRY_CNT: c_int = 1 << 10;
pub const IBV_QP_RNR_RETRY: c_int = 1 << 11;
pub const IBV_QP_RQ_PSN: c_int = 1 << 12;
pub const IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
pub const IBV_QP_ALT_PATH: c_int = 1 << 14;
pub const IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
pub const IBV_QP_SQ_PSN: c_int = 1 << 16;
pub const IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
pub const IBV_QP_PATH_MIG_STATE: c_int = 1 << 18;
pub const IBV_QP_DEST_QPN: c_int = 1 << 20;
