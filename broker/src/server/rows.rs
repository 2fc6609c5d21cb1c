//! What the broker shows: its status, and the levels among its metrics.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use ibcm_cm_core::PortId;

use super::lines::{LineKey, Stage};
use super::{Server, uptime};
use crate::protocol::FromBroker;
use crate::{Held, Presence, Process, Row, Slot};

impl Server {
    /// A status is as large as all that clients hold. So a user has one unread at a time, and
    /// after each, none is made for as long as that one took.
    pub(super) fn show_status_if_due(&mut self) {
        self.status_rest.take_if(|until| *until <= Instant::now());
        if self.status_rest.is_some() || self.viewers.is_empty() {
            return;
        }
        self.viewers.retain(|key| self.lines.contains_key(key));
        let unread =
            self.lines.values().filter(|it| it.stage == Stage::Leaving && !it.backlog.is_empty());
        let behind: HashSet<_> = unread.map(|line| line.uid).collect();
        let next = self.viewers.iter().position(|key| !behind.contains(&self.lines[key].uid));
        if let Some(key) = next.and_then(|place| self.viewers.remove(place)) {
            let start = Instant::now();
            self.show_status(key);
            self.status_rest = Some(Instant::now() + start.elapsed());
        }
    }

    fn show_status(&mut self, key: LineKey) {
        let slots: BTreeSet<_> =
            self.members.keys().copied().chain(self.switchboard.owners()).collect();
        let viewer = self.lines[&key].uid;
        let mut rows: Vec<_> =
            slots.into_iter().flat_map(|slot| self.rows_of(slot, viewer)).collect();
        rows.sort_by_key(|row| {
            let kind = (
                matches!(row.held, Held::Group { .. }),
                matches!(row.held, Held::Connection { .. }),
            );
            (kind, row.process.pid, std::cmp::Reverse(row.age))
        });
        rows.into_iter().for_each(|row| self.say(key, &FromBroker::Row(row)));
        self.say(key, &FromBroker::End);
    }

    fn rows_of(&self, slot: Slot, viewer: u32) -> Vec<Row> {
        let (member, now) = (self.members.get(&slot), uptime());
        let gone = Process { pid: 0, uid: 0, name: String::new(), presence: Presence::Gone };
        let process = member.map_or(gone, |member| Process {
            pid: member.identity.pid,
            uid: member.identity.uid,
            name: member.identity.name.clone(),
            presence: if member.reach.is_some() { Presence::Present } else { Presence::Absent },
        });
        let row = |port: Option<PortId>, since: Duration, held| {
            let port = self.about.ports.iter().find(|served| Some(served.id) == port);
            let (port, age) = (port.map(|served| served.name.clone()), now.saturating_sub(since));
            Row { process: process.clone(), port, age, held }
        };
        let bindings = member.iter().flat_map(|member| member.services.values().flatten());
        let listeners = bindings.filter(|bound| bound.listens).map(|bound| {
            let (local, service_id) = (bound.binding.address, bound.binding.service_id);
            row(bound.binding.port, bound.since, Held::Listener { local, service_id })
        });
        // Whoever knows a connection's comm IDs can end it.
        let shows_ids = viewer == 0 || viewer == process.uid;
        let connections = self.switchboard.records_of(slot).map(|record| {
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
        let groups = member.iter().flat_map(|member| member.groups.values()).map(|joined| {
            let ibcm_host::JoinRequest { local, group, send_only, port, .. } = joined.joining;
            let gid = joined.group.map(|group| group.gid);
            row(Some(port), joined.since, Held::Group { local, group, gid, send_only })
        });
        listeners.chain(connections).chain(groups).collect()
    }

    pub(super) fn publish_levels(&self) {
        let (listeners, connections) =
            (self.switchboard.listener_count(), self.switchboard.record_count());
        self.metrics.set_levels(self.members.len(), listeners, connections, self.group_count);
        self.metrics.set_unsent(self.host.unsent());
    }
}
