//! Tests of arming an alternate path, migrating to it, and following a peer that has migrated.

use std::net::IpAddr;

use ibcm_datapath::backend::opcode::*;
use ibcm_datapath::backend::status::*;
use ibcm_mad::Migration::{Armed, Migrated, Rearm};
use ibcm_mad::*;

use super::network::{LATENCY, Network};
use crate::packet::{Header, Opcode, Operation};

const CLIENT: usize = 0;
const SERVER: usize = 1;

/// A connection whose paths differ in their service level, which starts at 0.
struct Ends {
    net: Network,
    qpns: [Qpn; 2],
}

fn path(peer: IpAddr, service_level: u8) -> AlternatePath {
    let global = Some(GlobalRoute { gid: peer.into(), ..Default::default() });
    let address = AddressVector { global, service_level, ..Default::default() };
    AlternatePath { address, port: 1, pkey_index: 0, ack_timeout: Timeout::from_exponent(15) }
}

impl Ends {
    fn new(mut net: Network) -> Self {
        Self { qpns: net.connect(|_| ()).into(), net }
    }

    fn set(&mut self, end: usize, alternate: Option<AlternatePath>, to: Migration) -> bool {
        let mut change = QpAttributes::default();
        (change.alternate, change.migration) = (alternate, Some(to));
        let Network { client, server, cable, .. } = &mut self.net;
        let host = if end == CLIENT { client } else { server };
        host.transport.modify(self.qpns[end], &change, cable.now, cable).is_ok()
    }

    fn arm(&mut self, end: usize, level: u8) {
        let peer = [self.net.server.address, self.net.client.address][end];
        assert!(self.set(end, Some(path(peer, level)), Rearm));
    }

    fn query(&self, end: usize) -> QpAttributes {
        [&self.net.client, &self.net.server][end].transport.query(self.qpns[end]).unwrap()
    }

    fn paths(&self) -> [(u8, Migration); 2] {
        [CLIENT, SERVER]
            .map(|end| self.query(end))
            .map(|now| (now.address.unwrap().service_level, now.migration.unwrap_or(Migrated)))
    }

    fn write(&mut self) -> Vec<u32> {
        self.net.post(self.qpns[CLIENT], WRITE, 0..2000);
        self.net.settle();
        self.net.client.statuses()
    }
}

#[test]
fn an_idle_peer_follows_and_the_alternate_becomes_the_primary() {
    let mut ends = Ends::new(Network::new(0.0, 0));
    let alternate = path(ends.net.server.address, 3);
    [CLIENT, SERVER].into_iter().for_each(|end| ends.arm(end, 3));
    assert_eq!(ends.query(CLIENT).alternate, Some(alternate));
    assert_eq!(ends.paths(), [(0, Armed); 2]);
    assert!(ends.set(CLIENT, None, Migrated));
    ends.net.settle();
    assert_eq!(ends.paths(), [(3, Migrated); 2]);
    let now = ends.query(CLIENT);
    assert_eq!((now.alternate, now.ack_timeout), (None, Some(alternate.ack_timeout)));
    assert_eq!(ends.write(), [SUCCESS]);
}

#[test]
fn rounds_from_either_end_survive_loss_and_a_peer_that_arms_late() {
    let mut ends = Ends::new(Network::new(0.2, 1));
    for round in 0..300 {
        let (old, new) = ((round % 16) as u8, ((round + 1) % 16) as u8);
        for end in [round % 2, 1 - round % 2] {
            ends.arm(end, new);
            assert_eq!(ends.write(), [SUCCESS]);
        }
        assert_eq!(ends.paths(), [(old, Armed); 2], "round {round}");
        ends.net.post(ends.qpns[CLIENT], READ, 0..2000);
        ends.net.run_for(LATENCY);
        assert!(ends.set(round / 2 % 2, None, Migrated));
        assert_eq!(ends.write(), [SUCCESS; 2]);
        assert_eq!(ends.paths(), [(new, Migrated); 2], "round {round}");
    }
}

#[test]
fn a_peer_that_follows_does_not_move_an_end_that_is_armed_again() {
    let mut ends = Ends::new(Network::new(0.0, 0));
    [CLIENT, SERVER].into_iter().for_each(|end| ends.arm(end, 1));
    assert!(ends.set(CLIENT, None, Migrated));
    ends.arm(CLIENT, 2);
    assert_eq!(ends.write(), [SUCCESS]);
    assert_eq!(ends.paths(), [(1, Armed), (1, Migrated)]);
}

#[test]
fn used_up_retries_migrate_once_and_then_fail() {
    let mut ends = Ends::new(Network::new(0.0, 0));
    [CLIENT, SERVER].into_iter().for_each(|end| ends.arm(end, 1));
    ends.net.cable.loses = Box::new(|header| !header.migrated);
    assert_eq!(ends.write(), [SUCCESS]);
    assert_eq!(ends.paths(), [(1, Migrated); 2]);

    ends.arm(CLIENT, 2);
    ends.net.cable.loses = Box::new(|_| true);
    assert_eq!(ends.write(), [RETRIES_EXCEEDED]);
    assert_eq!(ends.paths()[CLIENT], (2, Migrated));
}

#[test]
fn a_peer_that_does_not_count_or_a_stranger_moves_nobody() {
    let mut ends = Ends::new(Network::new(0.0, 0));
    ends.arm(CLIENT, 1);
    let (peer, outsider) = (ends.net.server.address, IpAddr::from([192, 0, 2, 9]));
    let ack = Header::new(Opcode::only(Operation::Acknowledge), ends.qpns[CLIENT], 0);
    for (from, migrated, migrations) in [(peer, false, 0), (peer, true, 0), (outsider, true, 1)] {
        let header = Header { migrated, migrations, ..ack };
        ends.net.client.transport.receive(from, &header, &[], ends.net.cable.now);
        assert_eq!(ends.paths()[CLIENT], (0, Armed));
    }
}

#[test]
fn an_alternate_that_is_missing_or_wrong_is_refused() {
    let mut ends = Ends::new(Network::new(0.0, 0));
    let (before, good) = (ends.query(CLIENT), path(ends.net.server.address, 1));
    for alternate in [
        None,
        Some(AlternatePath { port: 2, ..good }),
        Some(AlternatePath { pkey_index: 1, ..good }),
        Some(AlternatePath { address: AddressVector::default(), ..good }),
    ] {
        assert!(!ends.set(CLIENT, alternate, Rearm), "{alternate:?}");
        assert_eq!(ends.query(CLIENT), before);
    }
}
