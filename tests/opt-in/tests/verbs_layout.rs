//! Our declarations of the verbs ABI against those of rdma-sys, and against the headers.

use std::mem::offset_of;

use ibcm_datapath::WcStatus;
use ibcm_datapath::backend::*;
use ibcm_datapath::verbs::abi;
use ibcm_mad::{Access, Migration, Mtu, QpState};
use rdma_sys::*;

fn size_of_field<Whole, Field>(_: fn(&Whole) -> *const Field) -> usize {
    size_of::<Field>()
}

/// The offset and size of a field.
macro_rules! place {
    ($type:ty, $($field:ident).+) => {
        (offset_of!($type, $($field).+), size_of_field(|whole: &$type| &raw const whole.$($field).+))
    };
}

macro_rules! field {
    ($ours:ty, $theirs:ty, $field:ident) => {
        field!($ours, $theirs, $field, $field)
    };
    ($ours:ty, $theirs:ty, $field:ident, $($c_field:ident).+) => {
        let name = concat!(stringify!($theirs), ".", stringify!($($c_field).+));
        assert_eq!(place!($ours, $field), place!($theirs, $($c_field).+), "{name}");
    };
}

/// For a structure of which we declare only the start.
macro_rules! start {
    ($ours:ty = $theirs:ty { $($field:ident $(= $($c_field:ident).+)?),+ $(,)? }) => {
        assert!(size_of::<$ours>() <= size_of::<$theirs>(), stringify!($theirs));
        assert_eq!(align_of::<$ours>(), align_of::<$theirs>(), stringify!($theirs));
        $(field!($ours, $theirs, $field $(, $($c_field).+)?);)+
    };
}

macro_rules! whole {
    ($ours:ty = $theirs:ty { $($fields:tt)+ }) => {
        assert_eq!(size_of::<$ours>(), size_of::<$theirs>(), stringify!($theirs));
        start!($ours = $theirs { $($fields)+ });
    };
}

trait Number {
    fn number(self) -> i64;
}

macro_rules! numbers {
    ($($type:ty => $convert:expr,)+) => {$(
        impl Number for $type {
            fn number(self) -> i64 {
                Some(self).map($convert).unwrap().into()
            }
        }
    )+};
}

numbers! {
    u32 => u32::from,
    i32 => i32::from,
    Mtu => u8::from,
    QpState => u32::from,
    Migration => u32::from,
    WcStatus => WcStatus::code,
    Access => |access| access.bits(),
    ibv_access_flags => |flags| flags.0,
    ibv_send_flags => |flags| flags.0,
    ibv_wc_flags => |flags| flags.0,
    ibv_device_cap_flags => |flags| flags.0,
    ibv_qp_attr_mask => |flags| flags.0,
    ibv_event_type => |event| event as u32,
}

macro_rules! constants {
    ($ours:ident = $theirs:ident { $($name:ident = $c_name:ident),+ $(,)? }) => {
        $(assert_eq!($ours::$name.number(), $theirs::$c_name.number(), stringify!($c_name));)+
    };
    ($ours:ident = $theirs:ident { $($name:ident),+ $(,)? }) => {
        constants!($ours = $theirs { $($name = $name),+ })
    };
}

#[test]
fn structures_match_rdma_sys() {
    whole!(Segment = ibv_sge { address = addr, length, local_key = lkey });
    whole!(ReceiveRequest = ibv_recv_wr {
        id = wr_id, next, segments = sg_list, segment_count = num_sge,
    });
    whole!(Capacity = ibv_qp_cap {
        sends = max_send_wr, receives = max_recv_wr, send_segments = max_send_sge,
        receive_segments = max_recv_sge, inline_bytes = max_inline_data,
    });
    whole!(
        abi::ContextOps = ibv_context_ops {
            alloc_mw,
            dealloc_mw,
            poll_cq,
            req_notify_cq,
            post_srq_recv,
            post_send,
            post_recv,
        }
    );
    whole!(
        abi::DeviceAttr = ibv_device_attr {
            fw_ver,
            node_guid,
            sys_image_guid,
            max_mr_size,
            page_size_cap,
            vendor_id,
            vendor_part_id,
            hw_ver,
            max_qp,
            max_qp_wr,
            device_cap_flags,
            max_sge,
            max_sge_rd,
            max_cq,
            max_cqe,
            max_mr,
            max_pd,
            max_qp_rd_atom,
            max_ee_rd_atom,
            max_res_rd_atom,
            max_qp_init_rd_atom,
            max_ee_init_rd_atom,
            atomic_cap,
            max_srq,
            max_srq_wr,
            max_srq_sge,
            max_pkeys,
            local_ca_ack_delay,
            phys_port_cnt,
        }
    );
    whole!(abi::Mr = ibv_mr { context, pd, addr, length, handle, lkey, rkey });
    whole!(abi::CompChannel = ibv_comp_channel { context, fd, refcnt });
    whole!(
        abi::QpInitAttr =
            ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }
    );
    whole!(
        abi::QpAttr = ibv_qp_attr {
            qp_state,
            cur_qp_state,
            path_mtu,
            path_mig_state,
            qkey,
            rq_psn,
            sq_psn,
            dest_qp_num,
            qp_access_flags,
            cap,
            ah_attr,
            alt_ah_attr,
            pkey_index,
            alt_pkey_index,
            en_sqd_async_notify,
            sq_draining,
            max_rd_atomic,
            max_dest_rd_atomic,
            min_rnr_timer,
            port_num,
            timeout,
            retry_cnt,
            rnr_retry,
            alt_port_num,
            alt_timeout,
            rate_limit,
        }
    );
    whole!(SendRequest = ibv_send_wr {
        id = wr_id, next, segments = sg_list, segment_count = num_sge, opcode, flags = send_flags,
        immediate_or_key = imm_data_invalidated_rkey_union, target = wr, remote_srq = qp_type,
        bind = bind_mw_tso_union,
    });
    whole!(Target = wr_t { memory = rdma, atomic, datagram = ud });
    whole!(DatagramTarget = ud_t { address = ah, qpn = remote_qpn, qkey = remote_qkey });
    whole!(MemoryTarget = rdma_t { address = remote_addr, key = rkey });
    whole!(AtomicTarget = atomic_t {
        address = remote_addr, compare_or_add = compare_add, swap, key = rkey,
    });
    whole!(Bind = bind_mw_t { window = mw, key = rkey, range = bind_info });
    whole!(BindRange = ibv_mw_bind_info {
        region = mr, address = addr, length, access = mw_access_flags,
    });
    whole!(WorkCompletion = ibv_wc {
        id = wr_id, status, opcode, vendor_error = vendor_err, length = byte_len,
        immediate_or_key = imm_data_invalidated_rkey_union, qpn = qp_num, source_qpn = src_qp,
        flags = wc_flags, pkey_index, source_lid = slid, service_level = sl,
        path_bits = dlid_path_bits,
    });
    whole!(abi::Gid = ibv_gid { raw });
    whole!(
        abi::GlobalRoute =
            ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class }
    );
    whole!(
        abi::AhAttr =
            ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num }
    );
    whole!(abi::SrqInitAttr = ibv_srq_init_attr {
        srq_context, max_wr = attr.max_wr, max_sge = attr.max_sge, srq_limit = attr.srq_limit,
    });
    start!(abi::Mw = ibv_mw { context, pd, rkey });
    start!(abi::Context = ibv_context { device, ops, cmd_fd, async_fd });
    whole!(abi::AsyncEvent = ibv_async_event { element, event_type });
    start!(
        abi::Qp = ibv_qp {
            context,
            qp_context,
            pd,
            send_cq,
            recv_cq,
            srq,
            handle,
            qp_num,
            state,
            qp_type
        }
    );
}

#[test]
fn constants_match_rdma_sys() {
    constants!(opcode = ibv_wr_opcode {
        WRITE = IBV_WR_RDMA_WRITE, WRITE_WITH_IMMEDIATE = IBV_WR_RDMA_WRITE_WITH_IMM,
        SEND = IBV_WR_SEND, SEND_WITH_IMMEDIATE = IBV_WR_SEND_WITH_IMM, READ = IBV_WR_RDMA_READ,
        COMPARE_SWAP = IBV_WR_ATOMIC_CMP_AND_SWP, FETCH_ADD = IBV_WR_ATOMIC_FETCH_AND_ADD,
        INVALIDATE = IBV_WR_LOCAL_INV, BIND = IBV_WR_BIND_MW,
        SEND_WITH_INVALIDATE = IBV_WR_SEND_WITH_INV,
    });
    constants!(send_flag = ibv_send_flags {
        FENCE = IBV_SEND_FENCE, SIGNALLED = IBV_SEND_SIGNALED, SOLICITED = IBV_SEND_SOLICITED,
        INLINE = IBV_SEND_INLINE,
    });
    constants!(wc_opcode = ibv_wc_opcode {
        SEND = IBV_WC_SEND, WRITE = IBV_WC_RDMA_WRITE, READ = IBV_WC_RDMA_READ,
        COMPARE_SWAP = IBV_WC_COMP_SWAP, FETCH_ADD = IBV_WC_FETCH_ADD,
        BIND = IBV_WC_BIND_MW, INVALIDATE = IBV_WC_LOCAL_INV,
        RECEIVE = IBV_WC_RECV, RECEIVE_OF_WRITE = IBV_WC_RECV_RDMA_WITH_IMM,
    });
    constants!(completion_flag = ibv_wc_flags {
        GLOBAL_HEADER = IBV_WC_GRH, IMMEDIATE = IBV_WC_WITH_IMM, INVALIDATED = IBV_WC_WITH_INV,
    });
    constants!(status = ibv_wc_status {
        SUCCESS = IBV_WC_SUCCESS, LOCAL_LENGTH = IBV_WC_LOC_LEN_ERR,
        LOCAL_OPERATION = IBV_WC_LOC_QP_OP_ERR, LOCAL_PROTECTION = IBV_WC_LOC_PROT_ERR,
        FLUSHED = IBV_WC_WR_FLUSH_ERR, WINDOW_BIND = IBV_WC_MW_BIND_ERR,
        BAD_RESPONSE = IBV_WC_BAD_RESP_ERR, LOCAL_ACCESS = IBV_WC_LOC_ACCESS_ERR,
        REMOTE_INVALID_REQUEST = IBV_WC_REM_INV_REQ_ERR, REMOTE_ACCESS = IBV_WC_REM_ACCESS_ERR,
        REMOTE_OPERATION = IBV_WC_REM_OP_ERR, RETRIES_EXCEEDED = IBV_WC_RETRY_EXC_ERR,
        RNR_RETRIES_EXCEEDED = IBV_WC_RNR_RETRY_EXC_ERR,
    });
    constants!(WcStatus = ibv_wc_status {
        LocalLength = IBV_WC_LOC_LEN_ERR, LocalOperation = IBV_WC_LOC_QP_OP_ERR,
        LocalContextOperation = IBV_WC_LOC_EEC_OP_ERR, LocalProtection = IBV_WC_LOC_PROT_ERR,
        Flushed = IBV_WC_WR_FLUSH_ERR, WindowBind = IBV_WC_MW_BIND_ERR,
        BadResponse = IBV_WC_BAD_RESP_ERR, LocalAccess = IBV_WC_LOC_ACCESS_ERR,
        RemoteInvalidRequest = IBV_WC_REM_INV_REQ_ERR, RemoteAccess = IBV_WC_REM_ACCESS_ERR,
        RemoteOperation = IBV_WC_REM_OP_ERR, RetriesExceeded = IBV_WC_RETRY_EXC_ERR,
        RnrRetriesExceeded = IBV_WC_RNR_RETRY_EXC_ERR,
        LocalDatagramDomain = IBV_WC_LOC_RDD_VIOL_ERR,
        RemoteInvalidDatagram = IBV_WC_REM_INV_RD_REQ_ERR, RemoteAborted = IBV_WC_REM_ABORT_ERR,
        InvalidContextNumber = IBV_WC_INV_EECN_ERR, InvalidContextState = IBV_WC_INV_EEC_STATE_ERR,
        Fatal = IBV_WC_FATAL_ERR, ResponseTimeout = IBV_WC_RESP_TIMEOUT_ERR,
        General = IBV_WC_GENERAL_ERR, TagMatching = IBV_WC_TM_ERR,
        RendezvousIncomplete = IBV_WC_TM_RNDV_INCOMPLETE,
    });
    constants!(abi = ibv_qp_type { IBV_QPT_RC, IBV_QPT_UD });
    constants!(
        abi = ibv_event_type {
            IBV_EVENT_QP_FATAL,
            IBV_EVENT_QP_REQ_ERR,
            IBV_EVENT_QP_ACCESS_ERR,
            IBV_EVENT_COMM_EST,
        }
    );
    constants!(abi = ibv_mw_type { IBV_MW_TYPE_2 });
    constants!(abi = ibv_atomic_cap { IBV_ATOMIC_NONE });
    constants!(
        abi = ibv_device_cap_flags { IBV_DEVICE_MEM_WINDOW_TYPE_2A, IBV_DEVICE_MEM_WINDOW_TYPE_2B }
    );
    constants!(
        abi = ibv_qp_attr_mask {
            IBV_QP_STATE,
            IBV_QP_ACCESS_FLAGS,
            IBV_QP_PKEY_INDEX,
            IBV_QP_PORT,
            IBV_QP_QKEY,
            IBV_QP_AV,
            IBV_QP_PATH_MTU,
            IBV_QP_TIMEOUT,
            IBV_QP_RETRY_CNT,
            IBV_QP_RNR_RETRY,
            IBV_QP_RQ_PSN,
            IBV_QP_MAX_QP_RD_ATOMIC,
            IBV_QP_MIN_RNR_TIMER,
            IBV_QP_SQ_PSN,
            IBV_QP_MAX_DEST_RD_ATOMIC,
            IBV_QP_DEST_QPN,
            IBV_QP_ALT_PATH,
            IBV_QP_PATH_MIG_STATE,
        }
    );
    constants!(Access = ibv_access_flags {
        LOCAL_WRITE = IBV_ACCESS_LOCAL_WRITE, REMOTE_WRITE = IBV_ACCESS_REMOTE_WRITE,
        REMOTE_READ = IBV_ACCESS_REMOTE_READ, REMOTE_ATOMIC = IBV_ACCESS_REMOTE_ATOMIC,
        BIND_WINDOW = IBV_ACCESS_MW_BIND,
    });
    constants!(QpState = ibv_qp_state {
        Reset = IBV_QPS_RESET, Init = IBV_QPS_INIT, ReadyToReceive = IBV_QPS_RTR,
        ReadyToSend = IBV_QPS_RTS, SendQueueDrained = IBV_QPS_SQD, SendQueueError = IBV_QPS_SQE,
        Error = IBV_QPS_ERR,
    });
    constants!(Migration = ibv_mig_state {
        Migrated = IBV_MIG_MIGRATED, Rearm = IBV_MIG_REARM, Armed = IBV_MIG_ARMED,
    });
    constants!(Mtu = ibv_mtu {
        Bytes256 = IBV_MTU_256, Bytes512 = IBV_MTU_512, Bytes1024 = IBV_MTU_1024,
        Bytes2048 = IBV_MTU_2048, Bytes4096 = IBV_MTU_4096,
    });
}

/// rdma-sys writes these by hand instead of generating them, so the headers have the last word.
#[test]
fn structures_that_rdma_sys_does_not_generate_match_the_headers() {
    let mut facts = Vec::new();
    macro_rules! header {
        ($ours:ty = $c:literal { $($($field:ident).+ = $c_field:literal),+ $(,)? }) => {
            facts.push((format!("sizeof({})", $c), size_of::<$ours>()));
            facts.push((format!("_Alignof({})", $c), align_of::<$ours>()));
            $(
                let offset = offset_of!($ours, $($field).+);
                facts.push((format!("offsetof({}, {})", $c, $c_field), offset));
            )+
        };
    }
    header!(SendRequest = "struct ibv_send_wr" {
        id = "wr_id", next = "next", segments = "sg_list", segment_count = "num_sge",
        opcode = "opcode", flags = "send_flags", immediate_or_key = "imm_data",
        immediate_or_key = "invalidate_rkey", target.memory.address = "wr.rdma.remote_addr",
        target.memory.key = "wr.rdma.rkey", target.atomic.address = "wr.atomic.remote_addr",
        target.atomic.compare_or_add = "wr.atomic.compare_add",
        target.atomic.swap = "wr.atomic.swap", target.atomic.key = "wr.atomic.rkey",
        target.datagram.address = "wr.ud.ah", target.datagram.qpn = "wr.ud.remote_qpn",
        target.datagram.qkey = "wr.ud.remote_qkey",
        remote_srq = "qp_type.xrc.remote_srqn", bind.window = "bind_mw.mw",
        bind.key = "bind_mw.rkey", bind.range = "bind_mw.bind_info",
    });
    header!(BindRange = "struct ibv_mw_bind_info" {
        region = "mr", address = "addr", length = "length", access = "mw_access_flags",
    });
    header!(WorkCompletion = "struct ibv_wc" {
        id = "wr_id", status = "status", opcode = "opcode", vendor_error = "vendor_err",
        length = "byte_len", immediate_or_key = "imm_data", qpn = "qp_num", source_qpn = "src_qp",
        flags = "wc_flags", pkey_index = "pkey_index", source_lid = "slid", service_level = "sl",
        path_bits = "dlid_path_bits",
    });
    header!(abi::Gid = "union ibv_gid" { raw = "raw" });
    header!(abi::GlobalRoute = "struct ibv_global_route" {
        dgid = "dgid", flow_label = "flow_label", sgid_index = "sgid_index",
        hop_limit = "hop_limit", traffic_class = "traffic_class",
    });
    header!(abi::AhAttr = "struct ibv_ah_attr" {
        grh = "grh", dlid = "dlid", sl = "sl", src_path_bits = "src_path_bits",
        static_rate = "static_rate", is_global = "is_global", port_num = "port_num",
    });
    // `ibv_port_attr` grows from version to version, so ours must only be at least as large.
    facts.extend([
        (format!("(sizeof(struct ibv_port_attr) <= {})", size_of::<abi::PortAttr>()), 1),
        ("IBV_LINK_LAYER_ETHERNET".into(), abi::IBV_LINK_LAYER_ETHERNET.into()),
    ]);
    macro_rules! same_values {
        ($($name:ident)+) => { facts.extend([$((stringify!($name).into(), abi::$name as usize)),+]) };
    }
    same_values!(
        IBV_QPF_GRH_REQUIRED IBV_FORK_DISABLED IBV_EVENT_CQ_ERR IBV_EVENT_DEVICE_FATAL
        IBV_EVENT_PORT_ACTIVE IBV_EVENT_PORT_ERR IBV_EVENT_LID_CHANGE IBV_EVENT_PKEY_CHANGE
        IBV_EVENT_SM_CHANGE IBV_EVENT_CLIENT_REREGISTER IBV_EVENT_GID_CHANGE
    );
    let in_extended = |field| format!("offsetof(struct verbs_context, {field})");
    facts.extend([
        (
            "offsetof(struct ibv_context, num_comp_vectors)".into(),
            offset_of!(abi::Context, num_comp_vectors),
        ),
        ("offsetof(struct ibv_context, abi_compat)".into(), offset_of!(abi::Context, abi_compat)),
        (
            format!("{} - {}", in_extended("context"), in_extended("query_device_ex")),
            size_of::<abi::ContextPrefix>(),
        ),
        (
            "offsetof(struct ibv_device_attr_ex, device_cap_flags_ex)".into(),
            offset_of!(abi::DeviceAttrEx, device_cap_flags_ex),
        ),
    ]);
    for (field, offset) in [
        ("bad_pkey_cntr", offset_of!(abi::PortAttr, bad_pkey_cntr)),
        ("qkey_viol_cntr", offset_of!(abi::PortAttr, qkey_viol_cntr)),
        ("link_layer", offset_of!(abi::PortAttr, link_layer)),
        ("active_mtu", offset_of!(abi::PortAttr, active_mtu)),
        ("flags", offset_of!(abi::PortAttr, flags)),
    ] {
        facts.push((format!("offsetof(struct ibv_port_attr, {field})"), offset));
    }
    ibcm_opt_in::assert_in_header("infiniband/verbs.h", &facts);
}
