//! Captures and port wrappers in a client, which see its own MADs as if a port carried them.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ibcm_cm_core::id::Arrival;
use ibcm_cm_core::{PortId, Via};
use ibcm_host::{Input, Settings};
use ibcm_mad::cm::{CmMad, RejectReason};
use ibcm_mad::port::{Envelope, MadPort, PortTables};
use ibcm_sys::Mutex;
use ibcm_sys::Wakeup;

use rustix::event::epoll::EventFlags;

use super::conn::{BrokerConn, SOCKET};
use crate::{Result, ServedPort};

/// A wrapper may hold a request back for this many later ones.
const REMEMBERED_ARRIVALS: usize = 1024;
/// A request's transaction ID, attribute and comm ID, which tell it from others.
const NAME: std::ops::Range<usize> = 8..28;

type Arrivals = VecDeque<(Vec<u8>, Result<Arrival, RejectReason>)>;

pub(super) struct Taps {
    /// The innermost port and the outermost.
    ports: HashMap<PortId, (Arc<Relay>, Arc<dyn MadPort>)>,
    arrivals: Mutex<Arrivals>,
}

struct Relay {
    conn: Arc<BrokerConn>,
    port: PortId,
    unread: Mutex<VecDeque<Envelope>>,
    /// Never raised: the thread that delivers also reads.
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
        served: &[ServedPort],
        settings: &Settings,
        tables: impl Fn(&ServedPort) -> Option<Arc<dyn PortTables>>,
    ) -> Result<Option<Self>> {
        if settings.capture.is_none() && settings.wrappers.is_empty() {
            return Ok(None);
        }
        let mut ports = HashMap::new();
        for port in served {
            let (conn, unread) = (conn.clone(), Mutex::default());
            let relay = Arc::new(Relay { conn, port: port.id, unread, silence: Wakeup::new()? });
            let inner = match settings.capture.clone().zip(tables(port)) {
                Some((capture, tables)) => capture.tap(relay.clone(), tables),
                None => relay.clone(),
            };
            let outer = settings.wrappers.iter().fold(inner, |mads, wrap| wrap(mads));
            relay.conn.poller.watch(&*outer, SOCKET, EventFlags::IN)?;
            ports.insert(port.id, (relay, outer));
        }
        Ok(Some(Self { ports, arrivals: Mutex::default() }))
    }

    /// A port that has come later has none.
    pub fn has(&self, port: PortId) -> bool {
        self.ports.contains_key(&port)
    }

    pub fn send(&self, port: PortId, mad: &Envelope) {
        if let Some((_, outer)) = self.ports.get(&port) {
            // A wrapper that fails has lost it.
            let _ = outer.send(mad);
        }
    }

    pub fn deliver(&self, via: Via, bytes: Vec<u8>, arrival: Result<Arrival, RejectReason>) {
        let mut arrivals = self.arrivals.lock();
        arrivals.truncate(REMEMBERED_ARRIVALS);
        arrivals.push_front((bytes.get(NAME).unwrap_or_default().to_vec(), arrival));
        if let Some((relay, _)) = self.ports.get(&via.port) {
            relay.unread.lock().push_back(Envelope { peer: via.peer, bytes });
        }
    }

    pub fn receive(&self, into: &mut Vec<Input>) {
        for (&port, (_, outer)) in &self.ports {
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
