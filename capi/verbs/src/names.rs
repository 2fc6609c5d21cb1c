//! The `ibv_*_str` functions, which name states, events and statuses. Scripts match these strings,
//! so they are exactly rdma-core's.

use std::ffi::{CStr, c_char, c_int};

const UNKNOWN: &CStr = c"unknown";

const NODE_TYPES: &[&CStr] = &[
    UNKNOWN,
    c"InfiniBand channel adapter",
    c"InfiniBand switch",
    c"InfiniBand router",
    c"iWARP NIC",
    c"usNIC",
    c"usNIC UDP",
    c"unspecified",
];

const PORT_STATES: &[&CStr] =
    &[c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"];

const EVENTS: &[&CStr] = &[
    c"CQ error",
    c"local work queue catastrophic error",
    c"invalid request local work queue error",
    c"local access violation work queue error",
    c"communication established",
    c"send queue drained",
    c"path migrated",
    c"path migration request error",
    c"local catastrophic error",
    c"port active",
    c"port error",
    c"LID change",
    c"P_Key change",
    c"SM change",
    c"SRQ catastrophic error",
    c"SRQ limit reached",
    c"last WQE reached",
    c"client reregistration",
    c"GID table change",
    c"WQ fatal",
    c"Device link speed change",
];

const STATUSES: &[&CStr] = &[
    c"success",
    c"local length error",
    c"local QP operation error",
    c"local EE context operation error",
    c"local protection error",
    c"Work Request Flushed Error",
    c"memory management operation error",
    c"bad response error",
    c"local access error",
    c"remote invalid request error",
    c"remote access error",
    c"remote operation error",
    c"transport retry counter exceeded",
    c"RNR retry counter exceeded",
    c"local RDD violation error",
    c"remote invalid RD request",
    c"aborted error",
    c"invalid EE context number",
    c"invalid EE context state",
    c"fatal error",
    c"response timeout error",
    c"general error",
    c"TM error",
    c"TM software rendezvous",
];

const OPCODES: &[&CStr] = &[
    c"rdma-write",
    c"rdma-write-with-imm",
    c"send",
    c"send-with-imm",
    c"rdma-read",
    c"atomic-cmp-and-swp",
    c"atomic-fetch-and-add",
    c"local-inv",
    c"bind-mw",
    c"send-with-inv",
    c"tso",
    c"driver1",
    UNKNOWN,
    UNKNOWN,
    c"flush",
    c"atomic-write",
];

fn name(names: &[&'static CStr], number: c_int) -> *const c_char {
    names.get(number as usize).unwrap_or(&UNKNOWN).as_ptr()
}

export! { "1.1"
    fn ibv_node_type_str(number: c_int) -> *const c_char { name(NODE_TYPES, number) }
    fn ibv_port_state_str(number: c_int) -> *const c_char { name(PORT_STATES, number) }
    fn ibv_event_type_str(number: c_int) -> *const c_char { name(EVENTS, number) }
    fn ibv_wc_status_str(number: c_int) -> *const c_char { name(STATUSES, number) }
}

export_private! {
    fn ibv_wr_opcode_str(number: c_int) -> *const c_char { name(OPCODES, number) }
}
