//! Our events as `rdma_cm_event`s.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use ibcm::cm::{EventKind, Id};
use ibcm::{Address, ConnParams};
use ibcm_datapath::verbs::raw_address;

use crate::abi::{self, CmEvent, ConnParam, EventParam, UdParam};
use crate::channels::Channel;
use crate::fault::{Fault, Outcome};
use crate::identifier::{Identifier, Unacknowledged};

const NAMES: [&CStr; 16] = [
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
];

pub fn event_name(kind: u32) -> &'static CStr {
    NAMES.get(kind as usize).unwrap_or(&c"UNKNOWN EVENT")
}

/// An event that the program has. It counts against its owner from `hold` to its drop.
#[repr(C)]
pub struct Held {
    pub public: CmEvent,
    owner: Arc<Identifier>,
    serial: u64,
    private_data: Vec<u8>,
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.owner.library.stack.is_inherited() {
            return;
        }
        let held = &mut self.owner.state.lock().unacknowledged;
        held.iter().position(|it| it.serial == self.serial).map(|place| held.swap_remove(place));
        self.owner.acknowledged.notify_all();
    }
}

/// The event must be from [`Channel::take_event`], and is gone afterwards.
pub unsafe fn acknowledge(event: *mut CmEvent) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(event.cast::<Held>()) });
}

/// What a synchronous call returns for its event.
pub fn outcome(event: &CmEvent) -> Outcome<()> {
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
    if event.status == 0 { Ok(()) } else { Err(Fault::new(errno, cause())) }
}

impl Held {
    /// Unless the ID is being destroyed.
    fn hold(owner: Arc<Identifier>) -> Option<Box<Self>> {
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

    fn name(&mut self, kind: u32) {
        let held = &mut self.owner.state.lock().unacknowledged;
        held.iter_mut().filter(|it| it.serial == self.serial).for_each(|it| it.kind = kind);
        self.public.event = kind;
    }

    /// Marks it, among its owner's, as the event of one join of a group.
    pub fn mark(&self, held: &mut [Unacknowledged], join: (Address, usize)) {
        held.iter_mut().filter(|it| it.serial == self.serial).for_each(|it| it.join = Some(join));
    }

    /// Both forms of the parameters start with it.
    fn carry(&mut self, private_data: Vec<u8>) {
        self.private_data = private_data;
        self.public.param.conn.private_data = self.private_data.as_ptr().cast();
        self.public.param.conn.private_data_len = self.private_data.len() as u8;
    }

    fn carry_terms(&mut self, terms: ConnParams) {
        self.public.param.conn = ConnParam {
            responder_resources: terms.responder_resources,
            initiator_depth: terms.initiator_depth,
            flow_control: terms.flow_control.into(),
            retry_count: terms.retry_count,
            rnr_retry_count: terms.rnr_retry_count,
            srq: terms.srq.into(),
            qp_num: terms.qpn.0,
            ..ConnParam::default()
        };
        self.carry(terms.private_data);
    }

    /// The kind of event for an outcome. A failure is logged, and becomes the status.
    pub fn either(&mut self, outcome: Outcome<()>, good: u32, bad: u32) -> u32 {
        outcome.map_or_else(|fault| self.fail(fault, bad), |()| good)
    }

    pub fn fail(&mut self, fault: impl Into<Fault>, kind: u32) -> u32 {
        self.public.status = -fault.into().log(&event_name(kind).to_string_lossy());
        kind
    }

    fn take_request(&mut self, id: Id, terms: ConnParams) -> Outcome<()> {
        let (listener, state) = (&self.owner.public, self.owner.state.lock());
        let (channel, is_synchronous) = (state.channel.clone(), state.is_synchronous);
        drop(state);
        let channel = if is_synchronous { Channel::new()? } else { channel };
        // The listener may have moved since the request was taken.
        id.migrate(&channel.events)?;
        let new = Identifier::adopt(
            id,
            channel,
            is_synchronous,
            listener.context.get(),
            listener.ps.get(),
            listener.qp_type.get(),
        );
        new.state.lock().their_ece = terms.ece;
        new.show_addresses().inspect_err(|_| drop(new.destroy()))?;
        (!new.is_for_datagrams()).then(|| new.show_path());
        (self.public.listen_id, self.public.id) = (self.public.id, new.pointer());
        if new.is_for_datagrams() {
            self.carry(terms.private_data)
        } else {
            self.carry_terms(terms)
        }
        Ok(())
    }

    /// Returns its kind, or `None` for an event that C has no name for.
    fn describe(&mut self, kind: EventKind) -> Option<u32> {
        let owner = self.owner.clone();
        Some(match kind {
            EventKind::AddressResolved => self.either(
                owner.show_addresses(),
                abi::RDMA_CM_EVENT_ADDR_RESOLVED,
                abi::RDMA_CM_EVENT_ADDR_ERROR,
            ),
            EventKind::AddressError(error) => self.fail(error, abi::RDMA_CM_EVENT_ADDR_ERROR),
            EventKind::RouteResolved => {
                owner.show_path();
                abi::RDMA_CM_EVENT_ROUTE_RESOLVED
            }
            EventKind::RouteError(error) => self.fail(error, abi::RDMA_CM_EVENT_ROUTE_ERROR),
            EventKind::ConnectRequest(id, terms) => {
                self.take_request(id, terms)
                    .map_err(|fault| fault.log("a request is refused"))
                    .ok()?;
                abi::RDMA_CM_EVENT_CONNECT_REQUEST
            }
            EventKind::ConnectResponse(terms) => {
                owner.state.lock().their_ece = terms.ece;
                let followed = owner.queue_pair().map(|_| owner.follow_acceptance(&terms));
                self.carry_terms(terms);
                followed.map_or(abi::RDMA_CM_EVENT_CONNECT_RESPONSE, |outcome| {
                    self.either(
                        outcome,
                        abi::RDMA_CM_EVENT_ESTABLISHED,
                        abi::RDMA_CM_EVENT_CONNECT_ERROR,
                    )
                })
            }
            EventKind::Established(_) => abi::RDMA_CM_EVENT_ESTABLISHED,
            EventKind::Rejected(rejection) => {
                tracing::info!("RDMA_CM_EVENT_REJECTED: {rejection}");
                owner.flush().ok();
                self.public.status = u16::from(rejection.reason).into();
                self.carry(rejection.private_data);
                abi::RDMA_CM_EVENT_REJECTED
            }
            unanswered @ EventKind::Unreachable => {
                self.fail(unanswered.into_result().err()?, abi::RDMA_CM_EVENT_UNREACHABLE)
            }
            EventKind::Disconnected if owner.id.disconnect_timed_out() => {
                let silence = Fault::new(libc::ETIMEDOUT, "the peer never answered our DREQ");
                self.fail(silence, abi::RDMA_CM_EVENT_DISCONNECTED)
            }
            EventKind::Disconnected => abi::RDMA_CM_EVENT_DISCONNECTED,
            EventKind::DeviceRemoval => abi::RDMA_CM_EVENT_DEVICE_REMOVAL,
            EventKind::AddressChange(cause) => {
                tracing::info!("RDMA_CM_EVENT_ADDR_CHANGE: {cause}");
                abi::RDMA_CM_EVENT_ADDR_CHANGE
            }
            EventKind::TimeWaitExit => abi::RDMA_CM_EVENT_TIMEWAIT_EXIT,
            EventKind::ServiceFound(found) => {
                self.public.param.ud.ah_attr =
                    raw_address(found.address, owner.public.port_num.get());
                (self.public.param.ud.qp_num, self.public.param.ud.qkey) =
                    (found.qpn.0, found.qkey);
                self.carry(found.private_data);
                abi::RDMA_CM_EVENT_ESTABLISHED
            }
            EventKind::LookupError(error) => match error.lookup_refusal() {
                Some((status, private_data)) => {
                    tracing::info!("RDMA_CM_EVENT_UNREACHABLE: {error}");
                    self.public.status = c_int::from(u8::from(status));
                    self.carry(private_data.to_vec());
                    abi::RDMA_CM_EVENT_UNREACHABLE
                }
                None => self.fail(Fault::invalid(error), abi::RDMA_CM_EVENT_ADDR_ERROR),
            },
            EventKind::Joined(address, group) => owner.describe_join(self, address, Ok(group))?,
            EventKind::JoinError(address, error) => {
                owner.describe_join(self, address, Err(error))?
            }
            _ => return None,
        })
    }
}

impl Channel {
    /// The next event, if one comes within `timeout`.
    pub fn take_event(&self, timeout: Duration) -> Outcome<Option<*mut CmEvent>> {
        while let Some(event) = self.events.next_event_timeout(timeout)? {
            let owner = self.library.identifiers.lock().get(&event.id).cloned();
            let Some(mut held) = owner.and_then(Held::hold) else { continue };
            if let Some(kind) = held.describe(event.kind) {
                held.name(kind);
                return Ok(Some(Box::into_raw(held).cast()));
            }
        }
        Ok(None)
    }
}

export! { "1.0"
    fn rdma_event_str(kind: u32) -> *const c_char {
        event_name(kind).as_ptr()
    }
}
