//! The state that a queue pair's requester and responder share. `Endpoint` holds the lasting part,
//! which UD queue pairs have too. `Context` adds what `Transport::step` lends them for one call.

use std::time::Instant;

use ibcm_datapath::backend::{AsyncEvent, Handle, status};
use ibcm_mad::{Access, Pkey, QpAttributes, QpState, Qpn};
use rustix::io::Errno;

use super::completions::Completions;
use super::congestion::CongestionWindow;
use super::memory::{AccessDenied, Accessor, Memory, View};
use super::route::{Route, Wire};
use super::work_queue::WorkQueue;
use crate::Counters;
use crate::packet::{Buffer, Header, Opcode};

/// What a queue pair tells the watcher that it was made with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpEvent {
    /// The first packet has arrived while the queue pair is in RTR, or its responder has failed.
    Async(AsyncEvent),
    /// The queue pair has gone to ERR, and takes no more receives from its shared queue
    /// (`IBV_EVENT_QP_LAST_WQE_REACHED`).
    LastReceive,
}

/// A callback for a queue pair's events. It runs under the device's lock, so it must not call the
/// device.
pub type Watcher = Box<dyn Fn(QpEvent) + Send>;

/// A queue pair's identity and settings.
pub struct Endpoint {
    pub qpn: Qpn,
    pub accessor: Accessor,
    /// The protection domain of its receives: the shared queue's if it has one, and otherwise its
    /// own.
    pub receive_domain: Handle,
    pub shared_queue: Option<Handle>,
    pub sends: Completions,
    pub receives: Completions,
    pub watcher: Option<Watcher>,
    pub attributes: QpAttributes,
    /// The path MTU in bytes, from RTR on.
    pub mtu: u32,
    /// How often the connection has changed its path, as far as this end knows.
    pub migrations: u8,
}

impl Endpoint {
    pub fn state(&self) -> QpState {
        self.attributes.state.unwrap_or(QpState::Reset)
    }

    /// Handles a request that the current state does not allow. In ERR the request completes as
    /// flushed, and in any other state the post fails with `EINVAL`.
    pub fn flush_or_refuse(&self, queue: &Completions, id: u64) -> Result<(), Errno> {
        if self.state() != QpState::Error {
            return Err(Errno::INVAL);
        }
        queue.fail(id, status::FLUSHED);
        Ok(())
    }

    /// The memory as its receives may use it.
    pub fn receive_view<'a>(&self, memory: &'a Memory) -> View<'a> {
        memory.view(Accessor { domain: self.receive_domain, ..self.accessor }, Access::LOCAL_WRITE)
    }

    pub fn report(&self, event: QpEvent) {
        if let Some(watcher) = &self.watcher {
            watcher(event);
        }
    }

    /// Reports `LastReceive` if the queue pair has a shared queue. Call it after flushing the
    /// receives on the way to ERR.
    pub fn report_last_receive(&self) {
        if self.shared_queue.is_some() {
            self.report(QpEvent::LastReceive);
        }
    }
}

/// The queue pair must go to ERR. The request at fault has been completed.
pub struct Failed;

/// Everything outside its own state that one step of a connected queue pair touches.
pub struct Context<'a> {
    pub now: Instant,
    pub endpoint: &'a Endpoint,
    pub route: Route,
    pub pkey: Pkey,
    pub window: &'a mut CongestionWindow,
    pub memory: &'a Memory,
    /// The receives in its shared queue, if it has one.
    pub shared_receives: Option<&'a mut WorkQueue<u64>>,
    pub counters: &'a mut Counters,
    pub buffer: &'a mut Buffer,
    /// Set when the retries are used up, and the alternate path is to be tried.
    pub path_failed: bool,
}

impl<'a> Context<'a> {
    pub fn view(&self, need: Access) -> View<'a> {
        self.memory.view(self.endpoint.accessor, need)
    }

    pub fn header(&self, opcode: Opcode, sequence: u64) -> Header {
        let peer = self.endpoint.attributes.peer_qpn.unwrap_or_default();
        Header {
            pkey: self.pkey,
            migrated: !self.endpoint.is_armed(),
            migrations: self.endpoint.migrations,
            ..Header::new(opcode, peer, sequence)
        }
    }

    /// Sends a packet whose `length` bytes of data come from `fill`, unless that fails.
    pub fn send(
        &mut self,
        wire: &mut dyn Wire,
        header: &Header,
        length: u32,
        fill: impl Fn(&mut [u8]) -> Result<(), AccessDenied>,
    ) -> Result<(), AccessDenied> {
        wire.send_filled(&self.route, (header, length as usize, &fill), self.buffer)
    }

    pub fn send_empty(&mut self, wire: &mut dyn Wire, header: &Header) {
        // A packet with no data touches no memory, so this cannot fail.
        let _ = self.send(wire, header, 0, |_| Ok(()));
    }
}
