//! The C libraries' declarations against the installed headers, and against rdma-sys.

#[path = "../../../capi/src/abi.rs"]
mod abi;
#[path = "../../../capi/src/soft/abi.rs"]
mod soft_abi;

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use abi::*;
use ibcm_datapath::verbs::abi::{Context, ContextOps, DeviceAttr, DeviceAttrEx, Mw, PortAttr};
use soft_abi::*;

const HEADERS: &str =
    "#include <stddef.h>\n#include <infiniband/ib.h>\n#include <rdma/rdma_cma.h>\n";

fn size_of_field<Whole, Field>(_: fn(&Whole) -> *const Field) -> usize {
    size_of::<Field>()
}

#[test]
fn every_size_offset_and_constant_is_that_of_the_headers() {
    let mut source = HEADERS.to_owned();
    let mut claim = |expression: &str, ours: usize| {
        source += &format!(
            "_Static_assert(({expression}) == {ours}ul, \"{expression} is {ours} for us\");\n"
        );
    };
    macro_rules! fields {
        ($ours:ident $theirs:ident: $($field:ident $(= $path:literal)?)+) => {$(
            let (whole, path) = (stringify!($theirs), [$($path,)? stringify!($field)][0]);
            claim(&format!("offsetof(struct {whole}, {path})"), offset_of!($ours, $field));
            claim(&format!("sizeof(((struct {whole} *)0)->{path})"), size_of_field(|it: &$ours| &raw const it.$field));
        )+};
    }
    macro_rules! constants {
        ($($name:ident)+) => {$(claim(stringify!($name), $name as usize);)+};
    }
    fields!(SockaddrIb sockaddr_ib:
        sib_family sib_pkey sib_flowinfo sib_addr sib_sid sib_sid_mask sib_scope_id);
    claim("sizeof(struct sockaddr_ib)", size_of::<SockaddrIb>());
    fields!(EventChannel rdma_event_channel:
        fd);
    claim("sizeof(struct rdma_event_channel)", size_of::<EventChannel>());
    fields!(SaPathRec ibv_sa_path_rec:
        dgid sgid dlid slid raw_traffic flow_label hop_limit traffic_class reversible numb_path
        pkey sl mtu_selector mtu rate_selector rate packet_life_time_selector packet_life_time
        preference);
    claim("sizeof(struct ibv_sa_path_rec)", size_of::<SaPathRec>());
    fields!(PathData ibv_path_data:
        flags reserved path);
    claim("sizeof(struct ibv_path_data)", size_of::<PathData>());
    fields!(CmId rdma_cm_id:
        verbs channel context qp route ps port_num event send_cq_channel send_cq recv_cq_channel
        recv_cq srq pd qp_type);
    claim("sizeof(struct rdma_cm_id)", size_of::<CmId>());
    fields!(ConnParam rdma_conn_param:
        private_data private_data_len responder_resources initiator_depth flow_control
        retry_count rnr_retry_count srq qp_num);
    claim("sizeof(struct rdma_conn_param)", size_of::<ConnParam>());
    fields!(UdParam rdma_ud_param:
        private_data private_data_len ah_attr qp_num qkey);
    claim("sizeof(struct rdma_ud_param)", size_of::<UdParam>());
    fields!(CmEvent rdma_cm_event:
        id listen_id event status param);
    claim("sizeof(struct rdma_cm_event)", size_of::<CmEvent>());
    fields!(Addrinfo rdma_addrinfo:
        ai_flags ai_family ai_qp_type ai_port_space ai_src_len ai_dst_len ai_src_addr
        ai_dst_addr ai_src_canonname ai_dst_canonname ai_route_len ai_route ai_connect_len
        ai_connect ai_next);
    claim("sizeof(struct rdma_addrinfo)", size_of::<Addrinfo>());
    fields!(JoinAttr rdma_cm_join_mc_attr_ex:
        comp_mask join_flags addr);
    claim("sizeof(struct rdma_cm_join_mc_attr_ex)", size_of::<JoinAttr>());
    fields!(Ece ibv_ece:
        vendor_id options comp_mask);
    claim("sizeof(struct ibv_ece)", size_of::<Ece>());
    fields!(XrcdInitAttr ibv_xrcd_init_attr:
        comp_mask fd oflags);
    claim("sizeof(struct ibv_xrcd_init_attr)", size_of::<XrcdInitAttr>());
    fields!(QpInitAttrEx ibv_qp_init_attr_ex:
        qp_context send_cq recv_cq srq cap qp_type sq_sig_all comp_mask pd xrcd);
    fields!(SrqInitAttrEx ibv_srq_init_attr_ex:
        srq_context max_wr="attr.max_wr" max_sge="attr.max_sge" srq_limit="attr.srq_limit"
        comp_mask srq_type pd xrcd cq);
    fields!(Route rdma_route:
        src_storage="addr.src_storage" dst_storage="addr.dst_storage" sgid="addr.addr.ibaddr.sgid"
        dgid="addr.addr.ibaddr.dgid" pkey="addr.addr.ibaddr.pkey" path_rec num_paths);
    let extended = [
        ("create_qp_ex", offset_of!(ExtendedOps, create_qp_ex)),
        ("create_srq_ex", offset_of!(ExtendedOps, create_srq_ex)),
        ("open_xrcd", offset_of!(ExtendedOps, open_xrcd)),
    ];
    for (name, offset) in extended {
        let before = format!(
            "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {name})"
        );
        claim(&before, size_of::<ExtendedOps>() - offset);
    }
    constants!(
        RDMA_CM_EVENT_ADDR_RESOLVED RDMA_CM_EVENT_ADDR_ERROR RDMA_CM_EVENT_ROUTE_RESOLVED
        RDMA_CM_EVENT_ROUTE_ERROR RDMA_CM_EVENT_CONNECT_REQUEST RDMA_CM_EVENT_CONNECT_RESPONSE
        RDMA_CM_EVENT_CONNECT_ERROR RDMA_CM_EVENT_UNREACHABLE RDMA_CM_EVENT_REJECTED
        RDMA_CM_EVENT_ESTABLISHED RDMA_CM_EVENT_DISCONNECTED RDMA_CM_EVENT_MULTICAST_JOIN
        RDMA_CM_EVENT_MULTICAST_ERROR RDMA_CM_EVENT_TIMEWAIT_EXIT AF_IB RDMA_PS_IPOIB
        RDMA_PS_TCP RDMA_PS_UDP RDMA_PS_IB RAI_PASSIVE RAI_NUMERICHOST RAI_FAMILY RDMA_OPTION_ID
        RDMA_OPTION_IB RDMA_OPTION_ID_TOS RDMA_OPTION_ID_REUSEADDR RDMA_OPTION_ID_AFONLY
        RDMA_OPTION_ID_ACK_TIMEOUT RDMA_OPTION_IB_PATH RDMA_CM_JOIN_MC_ATTR_ADDRESS
        RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER IBV_QPT_UC
        IBV_QPT_XRC_SEND IBV_QPT_XRC_RECV IBV_EVENT_COMM_EST IBV_QP_INIT_ATTR_PD
        IBV_QP_INIT_ATTR_XRCD IBV_SRQ_INIT_ATTR_TYPE IBV_SRQ_INIT_ATTR_PD IBV_SRQ_INIT_ATTR_XRCD
        IBV_SRQ_INIT_ATTR_CQ IBV_SRQT_BASIC IBV_SRQT_XRC IBV_XRCD_INIT_ATTR_FD
        IBV_XRCD_INIT_ATTR_OFLAGS);
    constants!(RDMA_CM_EVENT_DEVICE_REMOVAL RDMA_CM_EVENT_ADDR_CHANGE);
    claim("RDMA_MAX_RESP_RES", MAX_READS.into());
    claim(
        "IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL",
        PATH_FOR_ALL as usize,
    );

    // What the soft device's verbs fill in.
    fields!(Device ibv_device:
        _ops node_type transport_type name dev_name dev_path ibdev_path);
    claim("sizeof(struct ibv_device)", size_of::<Device>());
    fields!(GidEntry ibv_gid_entry:
        gid gid_index port_num gid_type ndev_ifindex);
    claim("sizeof(struct ibv_gid_entry)", size_of::<GidEntry>());
    fields!(Pd ibv_pd:
        context handle);
    claim("sizeof(struct ibv_pd)", size_of::<Pd>());
    fields!(Ah ibv_ah:
        context pd handle);
    claim("sizeof(struct ibv_ah)", size_of::<Ah>());
    fields!(MwBind ibv_mw_bind:
        wr_id send_flags bind_info);
    claim("sizeof(struct ibv_mw_bind)", size_of::<MwBind>());
    fields!(CqEx ibv_cq_ex:
        context channel cq_context handle cqe comp_mask status wr_id start_poll next_poll end_poll
        read_opcode read_vendor_err read_byte_len read_imm_data read_qp_num read_src_qp
        read_wc_flags read_slid read_sl read_dlid_path_bits);
    claim("sizeof(struct ibv_cq_ex)", size_of::<CqEx>());
    fields!(CqInitAttrEx ibv_cq_init_attr_ex:
        cqe cq_context channel comp_vector wc_flags comp_mask flags);
    fields!(Srq ibv_srq:
        context srq_context pd handle);
    claim("sizeof(struct ibv_srq)", size_of::<Srq>());
    fields!(SrqAttr ibv_srq_attr:
        max_wr max_sge srq_limit);
    claim("sizeof(struct ibv_srq_attr)", size_of::<SrqAttr>());
    fields!(WholeQpInitAttrEx ibv_qp_init_attr_ex:
        qp_context send_cq recv_cq srq cap qp_type sq_sig_all comp_mask pd xrcd create_flags
        max_tso_header rwq_ind_tbl rx_hash_conf source_qpn send_ops_flags);
    claim("sizeof(struct ibv_qp_init_attr_ex)", size_of::<WholeQpInitAttrEx>());
    fields!(QpEx ibv_qp_ex:
        comp_mask wr_id wr_flags);
    fields!(DataBuf ibv_data_buf:
        addr length);
    claim("sizeof(struct ibv_data_buf)", size_of::<DataBuf>());
    fields!(DeviceAttr ibv_device_attr:
        fw_ver node_guid sys_image_guid max_mr_size page_size_cap vendor_id vendor_part_id hw_ver
        max_qp max_qp_wr device_cap_flags max_sge max_sge_rd max_cq max_cqe max_mr max_pd
        max_qp_rd_atom max_ee_rd_atom max_res_rd_atom max_qp_init_rd_atom max_ee_init_rd_atom
        atomic_cap max_ee max_rdd max_mw max_raw_ipv6_qp max_raw_ethy_qp max_mcast_grp
        max_mcast_qp_attach max_total_mcast_qp_attach max_ah max_fmr max_map_per_fmr max_srq
        max_srq_wr max_srq_sge max_pkeys local_ca_ack_delay phys_port_cnt);
    claim("sizeof(struct ibv_device_attr)", size_of::<DeviceAttr>());
    fields!(DeviceAttrEx ibv_device_attr_ex:
        orig_attr device_cap_flags_ex phys_port_cnt_ex);
    fields!(PortAttr ibv_port_attr:
        state max_mtu active_mtu gid_tbl_len port_cap_flags max_msg_sz bad_pkey_cntr qkey_viol_cntr
        pkey_tbl_len lid sm_lid lmc max_vl_num sm_sl subnet_timeout init_type_reply active_width
        active_speed phys_state link_layer flags);
    fields!(ContextOps ibv_context_ops:
        _compat_query_device _compat_query_port alloc_mw bind_mw dealloc_mw poll_cq req_notify_cq
        post_srq_recv post_send post_recv);
    claim("sizeof(struct ibv_context_ops)", size_of::<ContextOps>());
    fields!(Context ibv_context:
        device ops cmd_fd async_fd num_comp_vectors mutex abi_compat);
    claim("sizeof(struct ibv_context)", size_of::<Context>());
    fields!(Mw ibv_mw: context pd rkey handle type_="type");
    fields!(CqEx ibv_cq: context channel cq_context handle cqe);
    macro_rules! builders {
        ($($name:ident)+) => {$(
            let offset = offset_of!(QpEx, builders) + offset_of!(Builders, $name);
            claim(concat!("offsetof(struct ibv_qp_ex, ", stringify!($name), ")"), offset);
        )+};
    }
    // The last, `wr_flush`, is newer than these headers.
    builders!(
        wr_atomic_cmp_swp wr_atomic_fetch_add wr_bind_mw wr_local_inv wr_rdma_read wr_rdma_write
        wr_rdma_write_imm wr_send wr_send_imm wr_send_inv wr_send_tso wr_set_ud_addr wr_set_xrc_srqn
        wr_set_inline_data wr_set_inline_data_list wr_set_sge wr_set_sge_list wr_start wr_complete
        wr_abort wr_atomic_write);
    macro_rules! from_the_end {
        ($($name:ident)+) => {$(
            let theirs = concat!("sizeof(struct verbs_context) - offsetof(struct verbs_context, ", stringify!($name), ")");
            claim(theirs, size_of::<VerbsContext>() - offset_of!(VerbsContext, $name));
        )+};
    }
    from_the_end!(query_port create_cq_ex query_device_ex create_qp_ex sz context);
    constants!(
        IBV_NODE_CA IBV_TRANSPORT_IB IBV_ATOMIC_HCA IBV_GID_TYPE_ROCE_V2 IBV_PORT_DOWN
        IBV_PORT_ACTIVE IBV_PORT_CM_SUP IBV_PORT_IP_BASED_GIDS IBV_DEVICE_SYS_IMAGE_GUID
        IBV_DEVICE_RC_RNR_NAK_GEN IBV_DEVICE_MEM_WINDOW IBV_DEVICE_MEM_MGT_EXTENSIONS
        IBV_EVENT_SRQ_LIMIT_REACHED IBV_EVENT_QP_LAST_WQE_REACHED IBV_ACCESS_ZERO_BASED
        IBV_ACCESS_HUGETLB IBV_ACCESS_OPTIONAL_RANGE IBV_REREG_MR_CHANGE_TRANSLATION
        IBV_REREG_MR_CHANGE_PD IBV_REREG_MR_CHANGE_ACCESS IBV_REREG_MR_ERR_INPUT IBV_MW_TYPE_1
        IBV_WC_STANDARD_FLAGS IBV_CQ_INIT_ATTR_MASK_FLAGS IBV_CREATE_CQ_ATTR_SINGLE_THREADED
        IBV_SRQ_MAX_WR IBV_SRQ_LIMIT IBV_QP_INIT_ATTR_CREATE_FLAGS IBV_QP_INIT_ATTR_SEND_OPS_FLAGS
        IBV_QP_CUR_STATE IBV_QPS_SQD);

    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}

/// rdma-sys binds an older rdma-core, so each of its structures may be shorter than ours.
#[test]
fn the_tables_of_the_soft_device_are_where_rdma_sys_has_them() {
    use rdma_sys::{ibv_context, ibv_context_ops, ibv_cq_ex, ibv_device, ibv_qp_ex, verbs_context};
    macro_rules! same {
        ($ours:ident $theirs:ident: $($field:ident)+) => {$(
            assert_eq!(offset_of!($ours, $field), offset_of!($theirs, $field), stringify!($field));
        )+};
    }
    same!(Device ibv_device: node_type transport_type name dev_name dev_path ibdev_path);
    same!(Context ibv_context: device ops cmd_fd async_fd num_comp_vectors mutex abi_compat);
    same!(ContextOps ibv_context_ops:
        alloc_mw bind_mw dealloc_mw poll_cq req_notify_cq post_srq_recv post_send post_recv);
    same!(CqEx ibv_cq_ex: cqe status wr_id start_poll next_poll end_poll read_dlid_path_bits);
    same!(QpEx ibv_qp_ex: comp_mask wr_id wr_flags);
    let abort = offset_of!(QpEx, builders) + offset_of!(Builders, wr_abort);
    assert_eq!(abort, offset_of!(ibv_qp_ex, wr_abort));
    macro_rules! same_from_the_end {
        ($($field:ident)+) => {$(assert_eq!(
            size_of::<VerbsContext>() - offset_of!(VerbsContext, $field),
            size_of::<verbs_context>() - offset_of!(verbs_context, $field),
        );)+};
    }
    same_from_the_end!(query_port create_cq_ex query_device_ex create_qp_ex sz context);
}
