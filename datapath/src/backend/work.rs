//! Work requests and completions, laid out as libibverbs has them, so that they pass to and from a
//! provider without conversion. The soft device takes the same structures.

use super::Handle;

/// One buffer of a request: `ibv_sge`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Segment {
    /// Its virtual address.
    pub address: u64,
    /// Its length in bytes.
    pub length: u32,
    /// The local key of its region; unused for inline data.
    pub local_key: u32,
}

impl Segment {
    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }
}

/// `ibv_recv_wr`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ReceiveRequest {
    /// Comes back in the completion.
    pub id: u64,
    /// The next request of the batch.
    pub next: *const ReceiveRequest,
    /// Its buffers.
    pub segments: *const Segment,
    /// How many buffers it has.
    pub segment_count: i32,
}

/// `ibv_send_wr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SendRequest {
    /// Comes back in the completion.
    pub id: u64,
    /// The next request of the batch.
    pub next: *const SendRequest,
    /// Its buffers.
    pub segments: *const Segment,
    /// How many buffers it has.
    pub segment_count: i32,
    /// One of [`opcode`].
    pub opcode: u32,
    /// Any of [`send_flag`].
    pub flags: u32,
    /// Immediate data in network order, or a key to invalidate in host order.
    pub immediate_or_key: u32,
    /// The peer's memory.
    pub target: Target,
    /// For XRC.
    pub remote_srq: u32,
    /// For binding a memory window.
    pub bind: Bind,
}

/// The peer's side of a request. The opcode says which field is set.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Target {
    /// For reads and writes.
    pub memory: MemoryTarget,
    /// For atomics.
    pub atomic: AtomicTarget,
    /// For datagrams.
    pub datagram: DatagramTarget,
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct DatagramTarget {
    /// The address handle.
    pub address: Handle,
    /// The peer's queue pair.
    pub qpn: u32,
    /// Its Q_Key. With bit 31 set, the sender's own is sent instead.
    pub qkey: u32,
}

/// Where a read or write goes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct MemoryTarget {
    /// The peer's virtual address.
    pub address: u64,
    /// The peer's key.
    pub key: u32,
}

/// Where an atomic operation goes, and its operands.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct AtomicTarget {
    /// The peer's virtual address.
    pub address: u64,
    /// What to compare with, or to add.
    pub compare_or_add: u64,
    /// What to store if the comparison holds.
    pub swap: u64,
    /// The peer's key.
    pub key: u32,
}

/// What a memory window is bound to.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Bind {
    /// The window.
    pub window: Handle,
    /// Its new key, which may differ from the one that it was made with in the low 8 bits only.
    pub key: u32,
    /// The range.
    pub range: BindRange,
}

/// `ibv_mw_bind_info`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct BindRange {
    /// The region that holds the range.
    pub region: Handle,
    /// The virtual address of its start.
    pub address: u64,
    /// Its length in bytes.
    pub length: u64,
    /// The bits of [`Access`](ibcm_mad::Access).
    pub access: u32,
}

/// `ibv_wc`. After an error only `id`, `status`, `vendor_error` and `qpn` are set.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct WorkCompletion {
    /// The ID of the request.
    pub id: u64,
    /// One of [`status`].
    pub status: u32,
    /// One of [`wc_opcode`].
    pub opcode: u32,
    /// The device's own error code.
    pub vendor_error: u32,
    /// The bytes that a receive or read brought, or that a write with immediate data wrote.
    pub length: u32,
    /// Immediate data in network order, or the invalidated key in host order, as `flags` says.
    pub immediate_or_key: u32,
    /// The queue pair that it belongs to.
    pub qpn: u32,
    /// A datagram's sender.
    pub source_qpn: u32,
    /// Any of [`completion_flag`].
    pub flags: u32,
    /// For QP1.
    pub pkey_index: u16,
    /// A datagram's source LID.
    pub source_lid: u16,
    /// A datagram's service level.
    pub service_level: u8,
    /// Which of our LIDs a datagram came to.
    pub path_bits: u8,
}

macro_rules! constants {
    ($(#[$meta:meta])* $module:ident { $($name:ident = $value:literal as $c_name:ident,)+ }) => {
        $(#[$meta])*
        pub mod $module {
            $(#[doc = concat!("`", stringify!($c_name), "`.")] pub const $name: u32 = $value;)+
        }
    };
}

constants! {
    /// What a send request does.
    opcode {
        WRITE = 0 as IBV_WR_RDMA_WRITE,
        WRITE_WITH_IMMEDIATE = 1 as IBV_WR_RDMA_WRITE_WITH_IMM,
        SEND = 2 as IBV_WR_SEND,
        SEND_WITH_IMMEDIATE = 3 as IBV_WR_SEND_WITH_IMM,
        READ = 4 as IBV_WR_RDMA_READ,
        COMPARE_SWAP = 5 as IBV_WR_ATOMIC_CMP_AND_SWP,
        FETCH_ADD = 6 as IBV_WR_ATOMIC_FETCH_AND_ADD,
        INVALIDATE = 7 as IBV_WR_LOCAL_INV,
        BIND = 8 as IBV_WR_BIND_MW,
        SEND_WITH_INVALIDATE = 9 as IBV_WR_SEND_WITH_INV,
    }
}

constants! {
    /// How a send request is done.
    send_flag {
        FENCE = 1 as IBV_SEND_FENCE,
        SIGNALLED = 2 as IBV_SEND_SIGNALED,
        SOLICITED = 4 as IBV_SEND_SOLICITED,
        INLINE = 8 as IBV_SEND_INLINE,
    }
}

constants! {
    /// What a completion completes.
    wc_opcode {
        SEND = 0 as IBV_WC_SEND,
        WRITE = 1 as IBV_WC_RDMA_WRITE,
        READ = 2 as IBV_WC_RDMA_READ,
        COMPARE_SWAP = 3 as IBV_WC_COMP_SWAP,
        FETCH_ADD = 4 as IBV_WC_FETCH_ADD,
        BIND = 5 as IBV_WC_BIND_MW,
        INVALIDATE = 6 as IBV_WC_LOCAL_INV,
        RECEIVE = 128 as IBV_WC_RECV,
        RECEIVE_OF_WRITE = 129 as IBV_WC_RECV_RDMA_WITH_IMM,
    }
}

constants! {
    /// What else a completion carries.
    completion_flag {
        GLOBAL_HEADER = 1 as IBV_WC_GRH,
        IMMEDIATE = 2 as IBV_WC_WITH_IMM,
        INVALIDATED = 8 as IBV_WC_WITH_INV,
    }
}

constants! {
    /// How a request ended.
    status {
        SUCCESS = 0 as IBV_WC_SUCCESS,
        LOCAL_LENGTH = 1 as IBV_WC_LOC_LEN_ERR,
        LOCAL_OPERATION = 2 as IBV_WC_LOC_QP_OP_ERR,
        LOCAL_PROTECTION = 4 as IBV_WC_LOC_PROT_ERR,
        FLUSHED = 5 as IBV_WC_WR_FLUSH_ERR,
        WINDOW_BIND = 6 as IBV_WC_MW_BIND_ERR,
        BAD_RESPONSE = 7 as IBV_WC_BAD_RESP_ERR,
        LOCAL_ACCESS = 8 as IBV_WC_LOC_ACCESS_ERR,
        REMOTE_INVALID_REQUEST = 9 as IBV_WC_REM_INV_REQ_ERR,
        REMOTE_ACCESS = 10 as IBV_WC_REM_ACCESS_ERR,
        REMOTE_OPERATION = 11 as IBV_WC_REM_OP_ERR,
        RETRIES_EXCEEDED = 12 as IBV_WC_RETRY_EXC_ERR,
        RNR_RETRIES_EXCEEDED = 13 as IBV_WC_RNR_RETRY_EXC_ERR,
    }
}
