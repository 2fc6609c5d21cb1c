//! Taking over what an earlier broker has left.

use std::collections::HashMap;

use ibcm_cm_core::PortId;

use super::claims::{Key, Value};
use super::members::Member;
use super::{Server, uptime};

impl Server {
    /// What was held on a port that now has another number, or is not served, is dropped.
    pub(super) fn restore(&mut self, mut stored: HashMap<Key, Value>) {
        let Value::Ports(mut kept) = stored.remove(&Key::Ports).unwrap_or(Value::Ports(Vec::new()))
        else {
            return;
        };
        kept.retain(|port| self.about.ports.contains(port));
        let is_kept = |id: &PortId| kept.iter().any(|port| port.id == *id);
        self.claims.set(Key::Ports, Some(&Value::Ports(self.about.ports.clone())));

        let mut stored: Vec<_> = stored.into_iter().collect();
        stored.sort_by_key(|(key, _)| !matches!(key, Key::Client(_)));
        for entry in stored {
            match entry {
                (Key::Client(slot), Value::Client(mut identity)) => {
                    identity.ports.retain(is_kept);
                    self.members.insert(slot, Member::new(identity));
                }
                (Key::Service(slot, service), Value::Service(all))
                    if self.members.contains_key(&slot) =>
                {
                    self.unstored_services.insert((slot, service));
                    for bound in all
                        .into_iter()
                        .filter(|bound| bound.binding.port.as_ref().is_none_or(is_kept))
                    {
                        if self.host.restore(&bound.binding, bound.listens).is_ok() {
                            self.hold(slot, bound);
                        }
                    }
                }
                // A dead client's too: only a member can leave.
                (Key::Group(slot, id, _), Value::Group(joining, since))
                    if self.members.contains_key(&slot) =>
                {
                    self.rejoin(slot, id, joining, since);
                }
                (Key::Record(key), Value::Record(record)) if is_kept(&record.via.port) => {
                    self.switchboard.restore(key, record);
                }
                (key, _) => self.claims.set(key, None),
            }
        }
        let buried = self.switchboard.owners().filter(|slot| !self.members.contains_key(slot));
        buried
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|slot| self.switchboard.bury(uptime(), slot));
        self.members
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|slot| self.miss(slot));
        self.pass_on();
    }
}
