//! An RC queue pair, which joins a requester and a responder. This module resets or flushes both
//! when the state changes, and decides what may be posted in each state. `Transport` owns the queue
//! pairs and passes them their packets.

use std::slice;

use ibcm_datapath::backend::{Capacity, ReceiveRequest, Segment, SendRequest, opcode};
use ibcm_mad::{Psn, QpAttributes, QpState};
use rustix::io::Errno;

use super::endpoint::Endpoint;
use super::link::Link;
use super::requester::Requester;
use super::responder::Responder;

pub struct QueuePair {
    pub endpoint: Endpoint,
    pub requester: Requester,
    pub responder: Responder,
    /// Its peer, from RTR until it is reset or destroyed.
    pub link: Option<Link>,
    /// True in RTR until the first packet arrives, which causes `IBV_EVENT_COMM_EST`.
    pub awaits_first_packet: bool,
}

impl QueuePair {
    pub fn new(endpoint: Endpoint, capacity: &Capacity) -> Self {
        let (requester, responder) = (Requester::new(capacity), Responder::new(capacity));
        Self { endpoint, requester, responder, link: None, awaits_first_packet: false }
    }

    pub fn state(&self) -> QpState {
        self.endpoint.state()
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.state(), QpState::ReadyToReceive | QpState::ReadyToSend)
    }

    /// Applies attributes that `attributes::apply` has checked.
    pub fn set(&mut self, next: QpAttributes) {
        let from = self.state();
        self.endpoint.attributes = next;
        self.awaits_first_packet = self.state() == QpState::ReadyToReceive;
        self.endpoint.mtu = next.mtu.and_then(|mtu| mtu.bytes()).unwrap_or(0) as u32;
        match (from, self.state()) {
            (_, QpState::Reset) => {
                self.requester.reset(Psn(0));
                self.endpoint.migrations = 0;
                // A reset drops receives silently, but one from a shared queue is flushed, so that
                // the queue's owner gets the buffer back.
                match self.endpoint.shared_queue {
                    Some(_) => self.responder.flush(&self.endpoint),
                    None => self.responder.reset(),
                }
            }
            (from, QpState::Error) if from != QpState::Error => self.fail(),
            (QpState::Init, QpState::ReadyToReceive) => {
                self.responder.expect(next.receive_psn.unwrap_or_default());
            }
            (QpState::ReadyToReceive, QpState::ReadyToSend) => {
                self.requester.reset(next.send_psn.unwrap_or_default());
            }
            _ => {}
        }
    }

    /// Moves the queue pair to ERR, and flushes both of its work queues.
    pub fn fail(&mut self) {
        self.endpoint.attributes.state = Some(QpState::Error);
        self.requester.flush(&self.endpoint);
        self.responder.flush(&self.endpoint);
        self.endpoint.report_last_receive();
    }

    /// # Safety
    ///
    /// The request is as the back end's `post_send` describes it.
    pub unsafe fn post_send(&mut self, request: &SendRequest) -> Result<(), Errno> {
        let fetches =
            matches!(request.opcode, opcode::READ | opcode::COMPARE_SWAP | opcode::FETCH_ADD);
        let could_never_start = fetches && self.endpoint.attributes.initiator_depth == Some(0);
        match self.state() {
            // SAFETY: the caller's promise.
            QpState::ReadyToSend if !could_never_start => unsafe {
                let segments = segments(request.segments, request.segment_count)?;
                self.requester.post(request, segments, self.endpoint.mtu)
            },
            _ => self.endpoint.flush_or_refuse(&self.endpoint.sends, request.id),
        }
    }

    /// # Safety
    ///
    /// The request's segment list is readable.
    pub unsafe fn post_receive(&mut self, request: &ReceiveRequest) -> Result<(), Errno> {
        if self.endpoint.shared_queue.is_some() {
            return Err(Errno::INVAL);
        }
        if matches!(self.state(), QpState::Reset | QpState::Error) {
            return self.endpoint.flush_or_refuse(&self.endpoint.receives, request.id);
        }
        // SAFETY: the caller's promise.
        let segments = unsafe { segments(request.segments, request.segment_count)? };
        self.responder.post(request.id, segments)
    }
}

/// # Safety
///
/// If `count` is positive, `first` points to that many segments.
pub unsafe fn segments<'a>(first: *const Segment, count: i32) -> Result<&'a [Segment], Errno> {
    match usize::try_from(count).or(Err(Errno::INVAL))? {
        0 => Ok(&[]),
        // SAFETY: the caller's promise.
        count => Ok(unsafe { slice::from_raw_parts(first, count) }),
    }
}
