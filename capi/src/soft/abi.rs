//! The structures of `verbs.h` that a provider fills in. Fields keep their C names, and a function
//! is held as its address.
//!
//! A test compiles this file on its own, and compares the layouts with the installed headers.

use std::ffi::{c_char, c_int, c_void};

use ibcm_datapath::backend::{BindRange, Capacity};
use ibcm_datapath::verbs::abi::{CompChannel, Context, Gid, Qp};

type Opaque = *mut c_void;

pub const IBV_NODE_CA: c_int = 1;
pub const IBV_TRANSPORT_IB: c_int = 0;
pub const IBV_ATOMIC_HCA: u32 = 1;
pub const IBV_GID_TYPE_ROCE_V2: u32 = 2;
pub const IBV_PORT_DOWN: u32 = 1;
pub const IBV_PORT_ACTIVE: u32 = 4;
pub const IBV_PORT_CM_SUP: u32 = 1 << 16;
pub const IBV_PORT_IP_BASED_GIDS: u32 = 1 << 26;

pub const IBV_DEVICE_SYS_IMAGE_GUID: u32 = 1 << 11;
pub const IBV_DEVICE_RC_RNR_NAK_GEN: u32 = 1 << 12;
pub const IBV_DEVICE_MEM_WINDOW: u32 = 1 << 17;
pub const IBV_DEVICE_MEM_MGT_EXTENSIONS: u32 = 1 << 21;

pub const IBV_EVENT_SRQ_LIMIT_REACHED: u32 = 15;
pub const IBV_EVENT_QP_LAST_WQE_REACHED: u32 = 16;

pub const IBV_ACCESS_ZERO_BASED: u32 = 1 << 5;
pub const IBV_ACCESS_HUGETLB: u32 = 1 << 7;
pub const IBV_ACCESS_OPTIONAL_RANGE: u32 = 0x3ff << 20;
pub const IBV_REREG_MR_CHANGE_TRANSLATION: c_int = 1;
pub const IBV_REREG_MR_CHANGE_PD: c_int = 1 << 1;
pub const IBV_REREG_MR_CHANGE_ACCESS: c_int = 1 << 2;
pub const IBV_REREG_MR_ERR_INPUT: c_int = -1;
pub const IBV_MW_TYPE_1: u32 = 1;

pub const IBV_WC_STANDARD_FLAGS: u64 = 0x7f;
pub const IBV_CQ_INIT_ATTR_MASK_FLAGS: u32 = 1;
pub const IBV_CREATE_CQ_ATTR_SINGLE_THREADED: u32 = 1;

pub const IBV_SRQ_MAX_WR: c_int = 1;
pub const IBV_SRQ_LIMIT: c_int = 1 << 1;

pub const IBV_QP_INIT_ATTR_CREATE_FLAGS: u32 = 1 << 2;
pub const IBV_QP_INIT_ATTR_SEND_OPS_FLAGS: u32 = 1 << 6;
pub const IBV_QP_CUR_STATE: c_int = 1 << 1;
pub const IBV_QPS_SQD: u32 = 4;

/// `ibv_device`.
#[repr(C)]
pub struct Device {
    pub _ops: [usize; 2],
    pub node_type: c_int,
    pub transport_type: c_int,
    pub name: [c_char; 64],
    pub dev_name: [c_char; 64],
    pub dev_path: [c_char; 256],
    pub ibdev_path: [c_char; 256],
}

/// `verbs_context`, from `query_port` on. A caller finds by `sz` that there are no older fields.
#[repr(C)]
pub struct VerbsContext {
    pub query_port: usize,
    pub before_create_cq_ex: [usize; 24],
    pub create_cq_ex: usize,
    pub private: usize,
    pub query_device_ex: usize,
    pub before_create_qp_ex: [usize; 5],
    pub create_qp_ex: usize,
    pub before_placeholder: [usize; 4],
    pub placeholder: u64,
    pub sz: usize,
    pub context: Context,
}

/// `ibv_gid_entry`.
#[repr(C)]
pub struct GidEntry {
    pub gid: Gid,
    pub gid_index: u32,
    pub port_num: u32,
    pub gid_type: u32,
    pub ndev_ifindex: u32,
}

/// `ibv_pd`.
#[repr(C)]
pub struct Pd {
    pub context: *mut Context,
    pub handle: u32,
}

/// `ibv_ah`.
#[repr(C)]
pub struct Ah {
    pub context: *mut Context,
    pub pd: Opaque,
    pub handle: u32,
}

/// `ibv_mw_bind`.
#[repr(C)]
pub struct MwBind {
    pub wr_id: u64,
    pub send_flags: u32,
    pub bind_info: BindRange,
}

/// What rdma-core's objects count their events with. Ours count them elsewhere.
#[repr(C)]
pub struct EventCount {
    pub mutex: libc::pthread_mutex_t,
    pub cond: libc::pthread_cond_t,
    pub events_completed: [u32; 2],
}

impl Default for EventCount {
    fn default() -> Self {
        let (mutex, cond) = (libc::PTHREAD_MUTEX_INITIALIZER, libc::PTHREAD_COND_INITIALIZER);
        Self { mutex, cond, events_completed: [0; 2] }
    }
}

/// `ibv_cq_ex`, which starts with `ibv_cq`.
#[derive(Default)]
#[repr(C)]
pub struct CqEx {
    pub context: *mut Context,
    pub channel: *mut CompChannel,
    pub cq_context: Opaque,
    pub handle: u32,
    pub cqe: c_int,
    pub mutex: EventCount,
    pub comp_mask: u32,
    pub status: u32,
    pub wr_id: u64,
    pub start_poll: usize,
    pub next_poll: usize,
    pub end_poll: usize,
    pub read_opcode: usize,
    pub read_vendor_err: usize,
    pub read_byte_len: usize,
    pub read_imm_data: usize,
    pub read_qp_num: usize,
    pub read_src_qp: usize,
    pub read_wc_flags: usize,
    pub read_slid: usize,
    pub read_sl: usize,
    pub read_dlid_path_bits: usize,
    /// Time stamps, VLANs, flow tags and tag matching, for which no queue can be made.
    pub other_readers: [usize; 5],
}

/// `ibv_cq_init_attr_ex`, up to its parent domain.
#[repr(C)]
pub struct CqInitAttrEx {
    pub cqe: u32,
    pub cq_context: Opaque,
    pub channel: Opaque,
    pub comp_vector: u32,
    pub wc_flags: u64,
    pub comp_mask: u32,
    pub flags: u32,
}

/// `ibv_srq`.
#[repr(C)]
pub struct Srq {
    pub context: *mut Context,
    pub srq_context: Opaque,
    pub pd: Opaque,
    pub handle: u32,
    pub mutex: EventCount,
}

/// `ibv_srq_attr`.
#[repr(C)]
pub struct SrqAttr {
    pub max_wr: u32,
    pub max_sge: u32,
    pub srq_limit: u32,
}

/// `ibv_qp_init_attr_ex`.
#[repr(C)]
pub struct WholeQpInitAttrEx {
    pub qp_context: Opaque,
    pub send_cq: Opaque,
    pub recv_cq: Opaque,
    pub srq: Opaque,
    pub cap: Capacity,
    pub qp_type: u32,
    pub sq_sig_all: c_int,
    pub comp_mask: u32,
    pub pd: Opaque,
    pub xrcd: Opaque,
    pub create_flags: u32,
    pub max_tso_header: u16,
    pub rwq_ind_tbl: Opaque,
    pub rx_hash_conf: [u64; 3],
    pub source_qpn: u32,
    pub send_ops_flags: u64,
}

/// `ibv_qp_ex`, which starts with `ibv_qp`.
#[repr(C)]
pub struct QpEx {
    pub qp_base: Qp,
    pub mutex: EventCount,
    pub comp_mask: u64,
    pub wr_id: u64,
    pub wr_flags: u32,
    pub builders: Builders,
}

/// The functions of `ibv_qp_ex`.
#[derive(Default)]
#[repr(C)]
pub struct Builders {
    pub wr_atomic_cmp_swp: usize,
    pub wr_atomic_fetch_add: usize,
    pub wr_bind_mw: usize,
    pub wr_local_inv: usize,
    pub wr_rdma_read: usize,
    pub wr_rdma_write: usize,
    pub wr_rdma_write_imm: usize,
    pub wr_send: usize,
    pub wr_send_imm: usize,
    pub wr_send_inv: usize,
    pub wr_send_tso: usize,
    pub wr_set_ud_addr: usize,
    pub wr_set_xrc_srqn: usize,
    pub wr_set_inline_data: usize,
    pub wr_set_inline_data_list: usize,
    pub wr_set_sge: usize,
    pub wr_set_sge_list: usize,
    pub wr_start: usize,
    pub wr_complete: usize,
    pub wr_abort: usize,
    pub wr_atomic_write: usize,
    pub wr_flush: usize,
}

/// `ibv_data_buf`.
#[repr(C)]
pub struct DataBuf {
    pub addr: *const c_void,
    pub length: usize,
}
