//! Serves the RDMA ports that appear while the broker runs, and announces them to the clients.
//!
//! A port that is removed stays on the list, so that it has the same ID when it returns. Each
//! client notices the removal by itself.

use ibcm_cm_core::PortId;

use super::Server;
use super::journal::{Key, Value};
use crate::protocol::FromBroker;
use crate::{ServedPort, Slot};

impl Server {
    pub(super) fn add_port(&mut self, id: PortId) {
        let name = self.host.port_names().into_iter().find(|(port, _)| *port == id);
        let (Some((_, name)), Ok(port)) = (name, self.host.claim_port(id)) else { return };
        tracing::info!("{name} has come, and is served");
        self.note_reach(id);
        let slots: Vec<_> = self.clients.keys().copied().collect();
        slots.iter().for_each(|&slot| self.announce_reach(slot));
        if self.ports.insert(id, port).is_none() {
            self.about.ports.push(ServedPort { id, name });
            self.journal.set(Key::Ports, Some(&Value::Ports(self.about.ports.clone())));
            slots.into_iter().for_each(|slot| self.announce_ports(slot));
        }
    }

    pub(super) fn announce_ports(&mut self, slot: Slot) {
        if self.clients.get(&slot).is_some_and(|client| client.follows_ports) {
            self.send_to_client(slot, &FromBroker::About(self.about()));
        }
    }

    pub(super) fn set_ports(&mut self, slot: Slot, wanted: Vec<PortId>) {
        let served =
            self.about.ports.iter().map(|port| port.id).filter(|id| wanted.contains(id)).collect();
        let identity = &mut self.client(slot).identity;
        identity.ports = served;
        let value = Value::Client(identity.clone());
        self.journal.set(Key::Client(slot), Some(&value));
    }
}
