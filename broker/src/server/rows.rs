//! Builds the rows of the status from the clients and the router's records, and updates the gauges
//! among the metrics.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use ibcm_cm_core::PortId;

use super::conn::{ConnKey, Stage};
use super::{Server, uptime};
use crate::protocol::FromBroker;
use crate::{Held, Presence, Process, Row, Slot};

impl Server {
    /// Sends the status to the next connection that waits for it. A status can be large, so each
    /// user may have only one unread, and after each the server pauses for as long as it took.
    pub(super) fn show_status_if_due(&mut self) {
        self.status_pause.take_if(|until| *until <= Instant::now());
        if self.status_pause.is_some() || self.status_queue.is_empty() {
            return;
        }
        self.status_queue.retain(|key| self.conns.contains_key(key));
        let unread = self
            .conns
            .values()
            .filter(|it| it.stage == Stage::AwaitsStatus && !it.backlog.is_empty());
        let behind: HashSet<_> = unread.map(|conn| conn.uid).collect();
        let next = self.status_queue.iter().position(|key| !behind.contains(&self.conns[key].uid));
        if let Some(key) = next.and_then(|place| self.status_queue.remove(place)) {
            let start = Instant::now();
            self.show_status(key);
            self.status_pause = Some(Instant::now() + start.elapsed());
        }
    }

    fn show_status(&mut self, key: ConnKey) {
        let slots: BTreeSet<_> = self.clients.keys().copied().chain(self.router.owners()).collect();
        let viewer = self.conns[&key].uid;
        let mut rows: Vec<_> =
            slots.into_iter().flat_map(|slot| self.rows_of(slot, viewer)).collect();
        rows.sort_by_key(|row| {
            let kind = (
                matches!(row.held, Held::Group { .. }),
                matches!(row.held, Held::Connection { .. }),
            );
            (kind, row.process.pid, std::cmp::Reverse(row.age))
        });
        rows.into_iter().for_each(|row| self.send_on(key, &FromBroker::Row(row)));
        self.send_on(key, &FromBroker::End);
    }

    fn rows_of(&self, slot: Slot, viewer: u32) -> Vec<Row> {
        let (client, now) = (self.clients.get(&slot), uptime());
        let gone = Process { pid: 0, uid: 0, name: String::new(), presence: Presence::Gone };
        let process = client.map_or(gone, |client| Process {
            pid: client.identity.pid,
            uid: client.identity.uid,
            name: client.identity.name.clone(),
            presence: if client.sockets.is_some() { Presence::Present } else { Presence::Absent },
        });
        let row = |port: Option<PortId>, since: Duration, held| {
            let port = self.about.ports.iter().find(|served| Some(served.id) == port);
            let (port, age) = (port.map(|served| served.name.clone()), now.saturating_sub(since));
            Row { process: process.clone(), port, age, held }
        };
        let bindings = client.iter().flat_map(|client| client.services.values().flatten());
        let listeners = bindings.filter(|bound| bound.listens).map(|bound| {
            let (local, service_id) = (bound.binding.address, bound.binding.service_id);
            row(bound.binding.port, bound.since, Held::Listener { local, service_id })
        });
        // Whoever knows a connection's comm IDs can end it.
        let shows_ids = viewer == 0 || viewer == process.uid;
        let connections = self.router.records_of(slot).map(|record| {
            let ends = [record.ours, record.peer.map(|peer| (peer.id, peer.qpn))];
            let held = Held::Connection {
                local: record.addresses[0],
                peer: record.addresses[1],
                state: record.state,
                qpns: ends.map(|end| end.map(|(_, qpn)| qpn)),
                comm_ids: ends.map(|end| end.filter(|_| shows_ids).map(|(id, _)| id)),
                retries: record.retries,
            };
            row(Some(record.via.port), record.since, held)
        });
        let groups = client.iter().flat_map(|client| client.groups.values()).map(|joined| {
            let ibcm_host::JoinRequest { local, group, send_only, port, .. } = joined.request;
            let gid = joined.group.map(|group| group.gid);
            row(Some(port), joined.since, Held::Group { local, group, gid, send_only })
        });
        listeners.chain(connections).chain(groups).collect()
    }

    pub(super) fn publish_levels(&self) {
        let (listeners, connections) = (self.router.listener_count(), self.router.record_count());
        self.metrics.set_levels(self.clients.len(), listeners, connections, self.group_count);
        self.metrics.set_unsent(self.host.unsent());
    }
}
