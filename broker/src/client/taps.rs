//! Lets a client use captures and port wrappers, although it has no port of its own.
//!
//! For each of the broker's ports, a `Relay` poses as a [`MadPort`]. The capture and the wrappers
//! are layered on it, and see only this client's MADs.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ibcm_cm_core::id::Arrival;
use ibcm_cm_core::{PortId, Via};
use ibcm_host::{Capture, Input, PortWrapper};
use ibcm_mad::cm::{CmMad, RejectReason};
use ibcm_mad::port::{Envelope, MadPort, PortTables};
use ibcm_sys::Mutex;
use ibcm_sys::Wakeup;

use rustix::event::epoll::EventFlags;

use super::conn::{BrokerConn, SOCKET};

/// How many `Arrival`s are remembered. Wrappers pass on only a MAD's bytes, and may delay them, so
/// the arrival that the broker sent with a request is looked up afterwards.
const REMEMBERED_ARRIVALS: usize = 1024;
/// The bytes that identify a request: from its transaction ID to its sender's comm ID.
const NAME: std::ops::Range<usize> = 8..28;

type Arrivals = VecDeque<(Vec<u8>, Result<Arrival, RejectReason>)>;

pub(super) struct Taps {
    conn: Arc<BrokerConn>,
    capture: Option<Arc<Capture>>,
    wrappers: Vec<PortWrapper>,
    ports: Mutex<HashMap<PortId, Arc<Tap>>>,
    arrivals: Mutex<Arrivals>,
}

/// The innermost and the outermost of one port's layers.
pub(super) struct Tap {
    relay: Arc<Relay>,
    pub outer: Arc<dyn MadPort>,
}

struct Relay {
    conn: Arc<BrokerConn>,
    port: PortId,
    unread: Mutex<VecDeque<Envelope>>,
    /// A `MadPort` must have a descriptor. This one never becomes readable, because the thread that
    /// fills `unread` also drains it.
    silence: Wakeup,
}

impl MadPort for Relay {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        self.conn.send_mad(Via { port: self.port, peer: mad.peer }, &mad.bytes);
        Ok(())
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        Ok(self.unread.lock().pop_front())
    }
}

impl AsFd for Relay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.silence.as_fd()
    }
}

impl Taps {
    pub fn if_needed(
        conn: &Arc<BrokerConn>,
        capture: Option<Arc<Capture>>,
        wrappers: Vec<PortWrapper>,
    ) -> Option<Self> {
        let (conn, (ports, arrivals)) = (conn.clone(), Default::default());
        (capture.is_some() || !wrappers.is_empty()).then_some(Self {
            conn,
            capture,
            wrappers,
            ports,
            arrivals,
        })
    }

    /// Returns a port's tap, or `None` if this process has not found the port's device yet.
    pub fn get_or_open(
        &self,
        port: PortId,
        tables: impl FnOnce() -> Option<Arc<dyn PortTables>>,
    ) -> io::Result<Option<Arc<Tap>>> {
        let mut ports = self.ports.lock();
        if let Some(tap) = ports.get(&port) {
            return Ok(Some(tap.clone()));
        }
        let Some(tables) = tables() else { return Ok(None) };
        let (conn, unread) = (self.conn.clone(), Mutex::default());
        let relay = Arc::new(Relay { conn, port, unread, silence: Wakeup::new()? });
        let inner = match self.capture.clone() {
            Some(capture) => capture.tap(relay.clone(), tables),
            None => relay.clone(),
        };
        let outer = self.wrappers.iter().fold(inner, |mads, wrap| wrap(mads));
        self.conn.poller.watch(&*outer, SOCKET, EventFlags::IN)?;
        Ok(Some(ports.entry(port).or_insert(Arc::new(Tap { relay, outer })).clone()))
    }

    pub fn close(&self, port: PortId) {
        self.ports
            .lock()
            .remove(&port)
            .into_iter()
            .for_each(|tap| self.conn.poller.unwatch(&*tap.outer));
    }

    /// Puts a MAD from the broker into the innermost layer.
    pub fn deliver(
        &self,
        tap: &Tap,
        via: Via,
        bytes: Vec<u8>,
        arrival: Result<Arrival, RejectReason>,
    ) {
        let mut arrivals = self.arrivals.lock();
        arrivals.truncate(REMEMBERED_ARRIVALS);
        arrivals.push_front((bytes.get(NAME).unwrap_or_default().to_vec(), arrival));
        tap.relay.unread.lock().push_back(Envelope { peer: via.peer, bytes });
    }

    /// Takes the MADs that have come out of the outermost layers.
    pub fn receive(&self, into: &mut Vec<Input>) {
        let taps: Vec<_> = self.ports.lock().values().cloned().collect();
        for (port, outer) in taps.iter().map(|tap| (tap.relay.port, &tap.outer)) {
            while let Ok(Some(Envelope { peer, bytes })) = outer.receive() {
                let arrivals = self.arrivals.lock();
                let found = arrivals.iter().find(|(name, _)| Some(&name[..]) == bytes.get(NAME));
                let arrival = found.map_or(Err(RejectReason::NoResources), |&(_, arrival)| arrival);
                let mad = CmMad::parse(&bytes).ok();
                into.push(Input::Mad { via: Via { port, peer }, bytes, mad, arrival });
            }
        }
    }
}
