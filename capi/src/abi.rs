//! The structures of `rdma_cma.h`, and those of `verbs.h` that only this library needs. Fields keep
//! their C names. What the program may change between our calls is in a `Cell`.
//!
//! The exported functions take and return these structures. A test compiles this file on its own,
//! and compares the layouts with the installed headers.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};

use ibcm_datapath::verbs::abi::{AhAttr, Context, Gid, Qp, QpInitAttr, SrqInitAttr};
use libc::{sockaddr, socklen_t};

pub type Opaque = *mut c_void;

pub const RDMA_CM_EVENT_ADDR_RESOLVED: u32 = 0;
pub const RDMA_CM_EVENT_ADDR_ERROR: u32 = 1;
pub const RDMA_CM_EVENT_ROUTE_RESOLVED: u32 = 2;
pub const RDMA_CM_EVENT_ROUTE_ERROR: u32 = 3;
pub const RDMA_CM_EVENT_CONNECT_REQUEST: u32 = 4;
pub const RDMA_CM_EVENT_CONNECT_RESPONSE: u32 = 5;
pub const RDMA_CM_EVENT_CONNECT_ERROR: u32 = 6;
pub const RDMA_CM_EVENT_UNREACHABLE: u32 = 7;
pub const RDMA_CM_EVENT_REJECTED: u32 = 8;
pub const RDMA_CM_EVENT_ESTABLISHED: u32 = 9;
pub const RDMA_CM_EVENT_DISCONNECTED: u32 = 10;
pub const RDMA_CM_EVENT_DEVICE_REMOVAL: u32 = 11;
pub const RDMA_CM_EVENT_MULTICAST_JOIN: u32 = 12;
pub const RDMA_CM_EVENT_MULTICAST_ERROR: u32 = 13;
pub const RDMA_CM_EVENT_ADDR_CHANGE: u32 = 14;
pub const RDMA_CM_EVENT_TIMEWAIT_EXIT: u32 = 15;

pub const AF_IB: c_int = 27;
pub const RDMA_PS_IPOIB: u32 = 0x0002;
pub const RDMA_PS_TCP: u32 = 0x0106;
pub const RDMA_PS_UDP: u32 = 0x0111;
pub const RDMA_PS_IB: u32 = 0x013f;
/// `RDMA_MAX_RESP_RES` and `RDMA_MAX_INIT_DEPTH`.
pub const MAX_READS: u8 = 0xff;

pub const RAI_PASSIVE: c_int = 1;
pub const RAI_NUMERICHOST: c_int = 2;
pub const RAI_FAMILY: c_int = 8;

pub const RDMA_OPTION_ID: c_int = 0;
pub const RDMA_OPTION_IB: c_int = 1;
pub const RDMA_OPTION_ID_TOS: c_int = 0;
pub const RDMA_OPTION_ID_REUSEADDR: c_int = 1;
pub const RDMA_OPTION_ID_AFONLY: c_int = 2;
pub const RDMA_OPTION_ID_ACK_TIMEOUT: c_int = 3;
pub const RDMA_OPTION_IB_PATH: c_int = 1;

pub const RDMA_CM_JOIN_MC_ATTR_ADDRESS: u32 = 1;
pub const RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS: u32 = 2;
pub const RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER: u32 = 1;

pub const IBV_QPT_UC: u32 = 3;
pub const IBV_QPT_XRC_SEND: u32 = 9;
pub const IBV_QPT_XRC_RECV: u32 = 10;
pub const IBV_EVENT_COMM_EST: u32 = 4;
pub const IBV_QP_INIT_ATTR_PD: u32 = 1;
pub const IBV_QP_INIT_ATTR_XRCD: u32 = 2;
pub const IBV_SRQ_INIT_ATTR_TYPE: u32 = 1;
pub const IBV_SRQ_INIT_ATTR_PD: u32 = 2;
pub const IBV_SRQ_INIT_ATTR_XRCD: u32 = 4;
pub const IBV_SRQ_INIT_ATTR_CQ: u32 = 8;
pub const IBV_SRQT_BASIC: u32 = 0;
pub const IBV_SRQT_XRC: u32 = 1;
pub const IBV_XRCD_INIT_ATTR_FD: u32 = 1;
pub const IBV_XRCD_INIT_ATTR_OFLAGS: u32 = 2;
/// The flags of a path for both MADs and data, in both directions: GMP, PRIMARY and BIDIRECTIONAL.
pub const PATH_FOR_ALL: u32 = 1 | 2 | 8 | 32;

/// `sockaddr_storage`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Storage(pub [u64; 16]);

/// `sockaddr_ib`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct SockaddrIb {
    pub sib_family: u16,
    pub sib_pkey: u16,
    pub sib_flowinfo: u32,
    pub sib_addr: Gid,
    pub sib_sid: u64,
    pub sib_sid_mask: u64,
    pub sib_scope_id: u64,
}

/// `rdma_event_channel`.
#[repr(C)]
pub struct EventChannel {
    pub fd: c_int,
}

/// `ibv_sa_path_rec`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct SaPathRec {
    pub dgid: Gid,
    pub sgid: Gid,
    pub dlid: u16,
    pub slid: u16,
    pub raw_traffic: c_int,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub reversible: c_int,
    pub numb_path: u8,
    pub pkey: u16,
    pub sl: u8,
    pub mtu_selector: u8,
    pub mtu: u8,
    pub rate_selector: u8,
    pub rate: u8,
    pub packet_life_time_selector: u8,
    pub packet_life_time: u8,
    pub preference: u8,
}

/// `ibv_path_data`.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct PathData {
    pub flags: u32,
    pub reserved: u32,
    pub path: [u8; 64],
}

/// `rdma_route`, with its nested structures spread out.
#[derive(Default)]
#[repr(C)]
pub struct Route {
    pub src_storage: Cell<Storage>,
    pub dst_storage: Cell<Storage>,
    pub sgid: Cell<Gid>,
    pub dgid: Cell<Gid>,
    pub pkey: Cell<u16>,
    pub path_rec: Cell<*mut SaPathRec>,
    pub num_paths: Cell<c_int>,
}

/// `rdma_cm_id`.
#[derive(Default)]
#[repr(C)]
pub struct CmId {
    pub verbs: Cell<*mut Context>,
    pub channel: Cell<*const EventChannel>,
    pub context: Cell<Opaque>,
    pub qp: Cell<*mut Qp>,
    pub route: Route,
    pub ps: Cell<u32>,
    pub port_num: Cell<u8>,
    pub event: Cell<*mut CmEvent>,
    pub send_cq_channel: Cell<Opaque>,
    pub send_cq: Cell<Opaque>,
    pub recv_cq_channel: Cell<Opaque>,
    pub recv_cq: Cell<Opaque>,
    pub srq: Cell<Opaque>,
    pub pd: Cell<Opaque>,
    pub qp_type: Cell<u32>,
}

/// `rdma_conn_param`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ConnParam {
    pub private_data: *const c_void,
    pub private_data_len: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: u8,
    pub qp_num: u32,
}

/// `rdma_ud_param`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct UdParam {
    pub private_data: *const c_void,
    pub private_data_len: u8,
    pub ah_attr: AhAttr,
    pub qp_num: u32,
    pub qkey: u32,
}

#[repr(C)]
pub union EventParam {
    pub conn: ConnParam,
    pub ud: UdParam,
    pub arg: u64,
}

/// `rdma_cm_event`.
#[repr(C)]
pub struct CmEvent {
    pub id: *const CmId,
    pub listen_id: *const CmId,
    pub event: u32,
    pub status: c_int,
    pub param: EventParam,
}

/// `rdma_addrinfo`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Addrinfo {
    pub ai_flags: c_int,
    pub ai_family: c_int,
    pub ai_qp_type: u32,
    pub ai_port_space: u32,
    pub ai_src_len: socklen_t,
    pub ai_dst_len: socklen_t,
    pub ai_src_addr: *mut sockaddr,
    pub ai_dst_addr: *mut sockaddr,
    pub ai_src_canonname: *mut c_char,
    pub ai_dst_canonname: *mut c_char,
    pub ai_route_len: usize,
    pub ai_route: Opaque,
    pub ai_connect_len: usize,
    pub ai_connect: Opaque,
    pub ai_next: *mut Addrinfo,
}

/// `rdma_cm_join_mc_attr_ex`.
#[repr(C)]
pub struct JoinAttr {
    pub comp_mask: u32,
    pub join_flags: u32,
    pub addr: *const sockaddr,
}

/// `ibv_ece`.
pub use ibcm_datapath::verbs::abi::Ece;

/// The start of `ibv_qp_init_attr_ex`. Its `comp_mask` lies in the padding of `ibv_qp_init_attr`.
#[derive(Default)]
#[repr(C)]
pub struct QpInitAttrEx {
    pub qp_context: Opaque,
    pub send_cq: Opaque,
    pub recv_cq: Opaque,
    pub srq: Opaque,
    pub cap: ibcm_datapath::backend::Capacity,
    pub qp_type: u32,
    pub sq_sig_all: c_int,
    pub comp_mask: u32,
    pub pd: Opaque,
    pub xrcd: Opaque,
}

/// The start of `ibv_srq_init_attr_ex`.
#[derive(Default)]
#[repr(C)]
pub struct SrqInitAttrEx {
    pub srq_context: Opaque,
    pub max_wr: u32,
    pub max_sge: u32,
    pub srq_limit: u32,
    pub comp_mask: u32,
    pub srq_type: u32,
    pub pd: Opaque,
    pub xrcd: Opaque,
    pub cq: Opaque,
}

/// `ibv_xrcd_init_attr`.
#[repr(C)]
pub struct XrcdInitAttr {
    pub comp_mask: u32,
    pub fd: c_int,
    pub oflags: c_int,
}

/// The end of `verbs_context`, which lies just before each `ibv_context`.
#[repr(C)]
pub struct ExtendedOps {
    pub create_qp_ex: Option<unsafe extern "C" fn(*mut Context, *mut QpInitAttrEx) -> *mut Qp>,
    pub get_srq_num: usize,
    pub create_srq_ex: Option<unsafe extern "C" fn(*mut Context, *mut SrqInitAttrEx) -> Opaque>,
    pub open_xrcd: Option<unsafe extern "C" fn(*mut Context, *mut XrcdInitAttr) -> Opaque>,
    pub close_xrcd: usize,
    pub placeholder: u64,
    pub sz: usize,
}

impl From<&QpInitAttr> for QpInitAttrEx {
    fn from(
        &QpInitAttr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }: &QpInitAttr,
    ) -> Self {
        Self { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, ..Self::default() }
    }
}

impl From<&QpInitAttrEx> for QpInitAttr {
    fn from(
        &QpInitAttrEx { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, .. }: &QpInitAttrEx,
    ) -> Self {
        Self { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }
    }
}

impl From<&SrqInitAttr> for SrqInitAttrEx {
    fn from(&SrqInitAttr { srq_context, max_wr, max_sge, srq_limit }: &SrqInitAttr) -> Self {
        Self { srq_context, max_wr, max_sge, srq_limit, ..Self::default() }
    }
}
