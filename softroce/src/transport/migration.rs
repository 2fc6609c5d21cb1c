//! Automatic path migration: moves an RC queue pair to its alternate path, and follows a peer that
//! has moved.
//!
//! MigReq is clear while a queue pair is armed, so the bit alone cannot tell a peer that has moved
//! from one that is not armed yet. Each packet therefore also counts its sender's migrations, and
//! only MigReq with a count ahead of ours is a request. Other devices always send a count of 0.

use std::net::IpAddr;
use std::time::Instant;

use ibcm_mad::{Migration, QpAttributes, Qpn};

use super::Transport;
use super::attributes::move_to_alternate;
use super::endpoint::Endpoint;
use crate::packet::{Header, MIGRATION_COUNTS};

impl Endpoint {
    pub fn is_armed(&self) -> bool {
        self.attributes.migration == Some(Migration::Armed)
    }

    pub fn count_migration(&mut self) {
        // The count skips 0 when it wraps, because 0 marks a peer that does not count.
        self.migrations = self.migrations % (MIGRATION_COUNTS - 1) + 1;
    }

    /// Whether the packet's sender has migrated more often than we have. The counts wrap.
    fn is_behind(&self, header: &Header) -> bool {
        let lead = header.migrations.wrapping_sub(self.migrations) % MIGRATION_COUNTS;
        header.migrations != 0 && (1..MIGRATION_COUNTS / 2).contains(&lead)
    }
}

impl Transport {
    /// Migrates if a packet that may have come by the alternate path asks for it.
    pub(super) fn follow_peer(&mut self, from: IpAddr, header: &Header, now: Instant) {
        let pair = self.pairs.get_mut(&header.destination).filter(|pair| pair.is_connected());
        let Some(pair) = pair.filter(|pair| pair.endpoint.is_behind(header)) else { return };
        let QpAttributes { address, pkey_index, alternate, .. } = pair.endpoint.attributes;
        let came_by = |address, pkey_index| {
            self.port.route(&address).is_ok_and(|route| route.address == from)
                && self.port.admits(pkey_index, header.pkey)
        };
        if header.migrated
            && pair.endpoint.is_armed()
            && alternate.is_some_and(|path| came_by(path.address, path.pkey_index))
        {
            pair.endpoint.migrations = header.migrations;
            self.migrate(header.destination, now);
        } else if address.zip(pkey_index).is_some_and(|(address, index)| came_by(address, index)) {
            // The packet came by our current path, so we only catch up with the count. If we did
            // not, the old count would make us migrate as soon as we are armed.
            pair.endpoint.migrations = header.migrations;
        }
    }

    /// Makes the alternate path the primary one. The caller has already counted the migration.
    pub(super) fn migrate(&mut self, qpn: Qpn, now: Instant) {
        let Some(pair) = self.pairs.get_mut(&qpn) else { return };
        move_to_alternate(&mut pair.endpoint.attributes);
        self.take_new_path(qpn, now);
    }

    /// Switches to the path in the attributes. The peer may be idle, so a stale ACK tells it of the
    /// move.
    pub(super) fn take_new_path(&mut self, qpn: Qpn, now: Instant) {
        let Some(pair) = self.pairs.get_mut(&qpn) else { return };
        let route = pair.endpoint.attributes.address.and_then(|to| self.port.route(&to).ok());
        let Some(route) = route else { return };
        if let Some(old) = pair.link.replace(self.schedule.link(qpn, route, self.max_window)) {
            self.schedule.unlink(qpn, old);
        }
        let mut ack = None;
        self.step(qpn, now, |_, responder, context| {
            ack = Some((route, responder.stale_ack(context)));
            Ok(())
        });
        self.pending_acks.extend(ack);
    }
}
