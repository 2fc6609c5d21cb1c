//! An `rdma_cm_event` from the time that the program reads it until `rdma_ack_cm_event`. Its ID
//! keeps a list of such events, because destroying or migrating the ID must wait for them.
//! `convert` fills the events in.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::Arc;

use ibcm::{Address, ConnParams};

use crate::abi::{self, CmEvent, ConnParam, EventParam, UdParam};
use crate::error::{Error, Result};
use crate::identifier::{Identifier, Unacknowledged};

const NAMES: [&CStr; 20] = [
    c"RDMA_CM_EVENT_ADDR_RESOLVED",
    c"RDMA_CM_EVENT_ADDR_ERROR",
    c"RDMA_CM_EVENT_ROUTE_RESOLVED",
    c"RDMA_CM_EVENT_ROUTE_ERROR",
    c"RDMA_CM_EVENT_CONNECT_REQUEST",
    c"RDMA_CM_EVENT_CONNECT_RESPONSE",
    c"RDMA_CM_EVENT_CONNECT_ERROR",
    c"RDMA_CM_EVENT_UNREACHABLE",
    c"RDMA_CM_EVENT_REJECTED",
    c"RDMA_CM_EVENT_ESTABLISHED",
    c"RDMA_CM_EVENT_DISCONNECTED",
    c"RDMA_CM_EVENT_DEVICE_REMOVAL",
    c"RDMA_CM_EVENT_MULTICAST_JOIN",
    c"RDMA_CM_EVENT_MULTICAST_ERROR",
    c"RDMA_CM_EVENT_ADDR_CHANGE",
    c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
    c"RDMA_CM_EVENT_ADDRINFO_RESOLVED",
    c"RDMA_CM_EVENT_ADDRINFO_ERROR",
    c"RDMA_CM_EVENT_USER",
    c"RDMA_CM_EVENT_INTERNAL",
];

pub fn event_name(kind: u32) -> &'static CStr {
    NAMES.get(kind as usize).unwrap_or(&c"UNKNOWN EVENT")
}

/// An event that the program holds. It is in its ID's unacknowledged list from `hold` until it is
/// dropped.
#[repr(C)]
pub struct Event {
    pub public: CmEvent,
    pub owner: Arc<Identifier>,
    serial: u64,
    private_data: Vec<u8>,
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.owner.library.stack.is_inherited() {
            return;
        }
        let held = &mut self.owner.state.lock().unacknowledged;
        held.retain(|it| it.serial != self.serial);
        self.owner.acknowledged.notify_all();
    }
}

/// Acknowledges and frees an event, which must have come from `Channel::take_event`.
pub unsafe fn acknowledge(event: *mut CmEvent) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(event.cast::<Event>()) });
}

/// What a synchronous call returns for its event.
pub fn outcome(event: &CmEvent) -> Result<()> {
    let errno = if event.event == abi::RDMA_CM_EVENT_REJECTED {
        libc::ECONNREFUSED
    } else {
        event.status.abs()
    };
    let cause = || {
        format!(
            "it ended in {} with status {}",
            event_name(event.event).to_string_lossy(),
            event.status
        )
    };
    if event.status == 0 { Ok(()) } else { Err(Error::new(errno, cause())) }
}

impl Event {
    /// Starts a blank event for `owner`, or returns `None` if that ID is being destroyed.
    pub fn hold(owner: Arc<Identifier>) -> Option<Box<Self>> {
        let mut state = Some(owner.state.lock()).filter(|state| !state.is_destroyed)?;
        let serial = state.reported;
        state.reported += 1;
        state.unacknowledged.push(Unacknowledged { serial, kind: u32::MAX, join: None });
        drop(state);
        let param = EventParam { ud: UdParam::default() };
        let public =
            CmEvent { id: owner.pointer(), listen_id: ptr::null(), event: 0, status: 0, param };
        let mut held = Box::new(Self { public, owner, serial, private_data: Vec::new() });
        // SAFETY: zeros are valid in all its fields, and clear what one variant leaves as padding.
        unsafe { (&raw mut held.public.param).write_bytes(0, 1) };
        Some(held)
    }

    /// Sets the event's `RDMA_CM_EVENT_*` type.
    pub fn name(&mut self, kind: u32) {
        let held = &mut self.owner.state.lock().unacknowledged;
        held.iter_mut().filter(|it| it.serial == self.serial).for_each(|it| it.kind = kind);
        self.public.event = kind;
    }

    /// Records in the ID's unacknowledged list which multicast join this event reports.
    pub fn mark(&self, held: &mut [Unacknowledged], join: (Address, usize)) {
        held.iter_mut().filter(|it| it.serial == self.serial).for_each(|it| it.join = Some(join));
    }

    /// Sets the private data. `param.conn` and `param.ud` both start with it, so this serves
    /// either.
    pub fn set_private_data(&mut self, private_data: Vec<u8>) {
        self.private_data = private_data;
        self.public.param.conn.private_data = self.private_data.as_ptr().cast();
        self.public.param.conn.private_data_len = self.private_data.len() as u8;
    }

    pub fn set_params(&mut self, params: ConnParams) {
        self.public.param.conn = ConnParam {
            responder_resources: params.responder_resources,
            initiator_depth: params.initiator_depth,
            flow_control: params.flow_control.into(),
            retry_count: params.retry_count,
            rnr_retry_count: params.rnr_retry_count,
            srq: params.srq.into(),
            qp_num: params.qpn.0,
            ..ConnParam::default()
        };
        self.set_private_data(params.private_data);
    }

    /// Returns the event type `good` or `bad` for an outcome. A failure is logged, and becomes the
    /// event's status.
    pub fn either(&mut self, outcome: Result<()>, good: u32, bad: u32) -> u32 {
        outcome.map_or_else(|error| self.fail(error, bad), |()| good)
    }

    pub fn fail(&mut self, error: impl Into<Error>, kind: u32) -> u32 {
        self.public.status = -error.into().log(&event_name(kind).to_string_lossy());
        kind
    }
}

export! { "1.0"
    fn rdma_event_str(kind: u32) -> *const c_char {
        event_name(kind).as_ptr()
    }
}
