//! A soft device on the bridge that spoils one chosen CM message, and records all of them.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;

use ibcm::Stack;
use ibcm::mad::Qpn;
use ibcm::mad::cm::{CmMad, Message};
use ibcm::mad::port::{Direction, Envelope, MadPort};

use crate::harness::{BRIDGE, eventually};

/// The messages of one name, such as `REQ`, that go one way.
pub type Kind = (Direction, &'static str);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    None,
    /// The first of this kind never arrives.
    Lose(Kind),
    /// The second connection's REQ or REP offers the first one's queue pair, as after a reboot.
    ReuseQpn(Kind),
}

struct Record {
    fault: Fault,
    struck: bool,
    /// The comm IDs and queue pairs of the first two connections.
    offers: Vec<(u32, Qpn)>,
    delivered: Vec<(Direction, Message)>,
}

impl Record {
    /// Records a MAD and applies the fault to it. Returns `None` if the MAD is lost.
    fn pass(&mut self, direction: Direction, envelope: &Envelope) -> Option<Envelope> {
        let mut mad = CmMad::parse(&envelope.bytes).unwrap();
        let kind = (direction, mad.message.name());
        match self.fault {
            Fault::Lose(chosen) if chosen == kind && !self.struck => {
                self.struck = true;
                return None;
            }
            Fault::ReuseQpn(chosen) if chosen == kind => {
                let (id, qpn) = match &mut mad.message {
                    Message::Request(request) => (request.sender.0, &mut request.qpn),
                    Message::Reply(reply) => (reply.sender.0, &mut reply.qpn),
                    _ => panic!("{kind:?} offers no queue pair"),
                };
                if self.offers.len() < 2 && self.offers.iter().all(|offer| offer.0 != id) {
                    self.offers.push((id, *qpn));
                }
                // Resent copies of the second connection's message are changed too.
                if self.offers.get(1).is_some_and(|second| second.0 == id) {
                    (*qpn, self.struck) = (self.offers[0].1, true);
                }
                self.delivered.push((direction, mad.message.clone()));
                return Some(Envelope { peer: envelope.peer, bytes: mad.encode() });
            }
            _ => self.delivered.push((direction, mad.message)),
        }
        Some(envelope.clone())
    }
}

struct Port(Arc<dyn MadPort>, Arc<Mutex<Record>>);

impl MadPort for Port {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        let mut record = self.1.lock().unwrap();
        record.pass(Direction::Sent, mad).map_or(Ok(()), |mad| self.0.send(&mad))
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        while let Some(mad) = self.0.receive()? {
            if let Some(mad) = self.1.lock().unwrap().pass(Direction::Received, &mad) {
                return Ok(Some(mad));
            }
        }
        Ok(None)
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub struct Saboteur {
    pub stack: Stack,
    /// Its own IP address, and a port number that is free both here and on Linux.
    pub address: SocketAddr,
    record: Arc<Mutex<Record>>,
}

impl Saboteur {
    /// Runs `case` on a device of its own, and checks that the fault struck.
    pub fn run(fault: Fault, case: impl FnOnce(&Self)) {
        static NEXT_HOST: AtomicU8 = AtomicU8::new(100);
        let host = NEXT_HOST.fetch_add(1, Relaxed);
        let ip = IpAddr::from([192, 0, 2, host]);
        let [add, delete] =
            ["add", "delete"].map(|verb| format!("ip address {verb} {ip}/24 dev br0"));
        let _address = BRIDGE.change(add, delete);
        let record = Record { fault, struck: false, offers: Vec::new(), delivered: Vec::new() };
        let record = Arc::new(Mutex::new(record));
        let shared = record.clone();
        let stack = Stack::builder()
            .devices(format!("soft:{ip}").parse().unwrap())
            .wrap_ports(move |port| Arc::new(Port(port, shared.clone())))
            .open()
            .unwrap();
        let address = SocketAddr::new(ip, 20_000 + 10 * u16::from(host));
        let saboteur = Self { stack, address, record };
        case(&saboteur);
        assert!(matches!(fault, Fault::None) || saboteur.has_struck(), "{fault:?} never struck");
    }

    pub fn has_struck(&self) -> bool {
        self.record.lock().unwrap().struck
    }

    /// The messages of this kind that were not lost.
    pub fn delivered(&self, kind: Kind) -> Vec<Message> {
        let all = self.record.lock().unwrap().delivered.clone();
        let chosen = all.into_iter().filter(|(way, message)| (*way, message.name()) == kind);
        chosen.map(|(_, message)| message).collect()
    }

    /// Waits until one of this kind has got through, and gives the first.
    #[track_caller]
    pub fn wait_for(&self, kind: Kind) -> Message {
        eventually(&format!("{kind:?} gets through"), || !self.delivered(kind).is_empty());
        self.delivered(kind).swap_remove(0)
    }
}

impl Drop for Saboteur {
    /// The test runner shows this only for a test that fails.
    fn drop(&mut self) {
        let Ok(record) = self.record.lock() else { return };
        let names: Vec<_> = record.delivered.iter().map(|(way, mad)| (way, mad.name())).collect();
        let verdict = if thread::panicking() { "failed" } else { "passed" };
        println!("{} with {:?} {verdict}: {names:?}", self.address, record.fault);
    }
}
