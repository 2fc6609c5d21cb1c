//! A client that speaks the protocol itself.

use std::os::fd::OwnedFd;
use std::path::Path;

use ibcm::mad::cm::{CmMad, Message};
use ibcm_broker::protocol::{FromBroker, FromClient, decode, encode, preamble};
use ibcm_broker::{PrivateBroker, Slot};
use ibcm_cm_core::{PortId, Via};
use ibcm_tests::TIMEOUT;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};

pub struct Raw(pub OwnedFd);

impl Raw {
    /// Connects and reads the broker's preamble and greeting, but sends nothing.
    pub fn connect(path: &Path) -> Self {
        let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        net::connect(&socket, &SocketAddrUnix::new(path).unwrap()).unwrap();
        set_socket_timeout(&socket, Timeout::Recv, Some(TIMEOUT)).unwrap();
        let raw = Self(socket);
        assert_eq!(raw.packet(), preamble());
        assert!(matches!(raw.hear(), FromBroker::About(_)));
        raw
    }

    /// Joins as a client. It keeps neither the socket for replies nor the lock, so the broker takes
    /// it for dead as soon as it is closed.
    pub fn enter(broker: &PrivateBroker) -> (Self, Slot) {
        let raw = Self::connect(&broker.socket);
        raw.send(&preamble());
        raw.say(&FromClient::Enter("raw".into(), vec![PortId(0)], None));
        let FromBroker::Welcome(slot_token) = raw.hear() else { panic!("it was not welcome") };
        (raw, slot_token.slot)
    }

    pub fn send(&self, packet: &[u8]) {
        net::send(&self.0, packet, SendFlags::NOSIGNAL).unwrap();
    }

    pub fn say(&self, message: &FromClient) {
        self.send(&encode(message));
    }

    pub fn send_mad(&self, via: Via, message: Message) {
        self.say(&FromClient::Send(
            via,
            CmMad { class_version: 2, transaction_id: 7, message }.encode(),
        ));
    }

    pub fn packet(&self) -> Vec<u8> {
        let mut packet = vec![0; 4096];
        let (length, _) = net::recv(&self.0, &mut packet, RecvFlags::empty()).unwrap();
        packet[..length].to_vec()
    }

    pub fn hear(&self) -> FromBroker {
        decode(&self.packet()).unwrap()
    }

    #[track_caller]
    pub fn is_dismissed_for(&self, words: &str) {
        let FromBroker::Dismissed(why) = self.hear() else { panic!("it was not dismissed") };
        assert!(why.contains(words), "{why}");
        assert_eq!(self.packet(), [], "it is hung up on");
    }
}
