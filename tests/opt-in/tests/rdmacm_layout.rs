//! The C library's declarations against the installed headers.

#[path = "../../../capi/src/abi.rs"]
mod abi;

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use abi::*;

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
            "_Static_assert(({expression}) == {ours}, \"{expression} is {ours} for us\");\n"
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

    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}
