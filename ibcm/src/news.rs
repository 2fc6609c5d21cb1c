//! What the host has to say besides MADs and answers.

use std::cell::RefCell;
use std::collections::HashMap;

use ibcm_cm_core::PortId;
use ibcm_host::News;

use crate::cm::IdState;
use crate::runtime::Runtime;
use crate::{Address, PortError};

impl Runtime {
    pub(crate) fn follow_news(&self, news: News) {
        match news {
            News::Stale(connection) => {
                self.with(|state, now| state.manager.end_stale(now, connection))
            }
            News::Recorded(names) => self.with(|state, _| state.manager.report_if_ended(names)),
            News::PortRemoved(port, device) => self.lose_port(port, device),
            News::AddressRemoved(ip) => self.with(|state, now| {
                state.manager.address_changed(now, |own| {
                    (own.ip() == Some(ip)).then_some(PortError::AddressRemoved(ip))
                });
            }),
            News::Failover(bond) => {
                let interfaces = RefCell::new(HashMap::new());
                let cause = |own| {
                    let Address::Ip(own) = own else { return None };
                    let interface = *interfaces
                        .borrow_mut()
                        .entry(own.ip())
                        .or_insert_with(|| self.host.interface_with(own));
                    (interface == Some(bond)).then_some(PortError::Failover(own.ip()))
                };
                self.with(|state, now| state.manager.address_changed(now, cause));
            }
            _ => {}
        }
    }

    fn lose_port(&self, port: PortId, device: String) {
        // First, so that whoever hears of it finds the new device and not the old.
        self.domains.lock().retain(|domain| domain.device().name() != device);
        self.spares.clear(Some(&device));
        self.minder.wake();
        self.with(|state, now| {
            *state.removals.entry(device).or_default() += 1;
            state.manager.device_removed(now, port, || PortError::DeviceRemoved);
            // A socket for datagrams has no worker to read its events.
            let is_removed = |key| state.manager.state(key) == Some(IdState::Removed);
            let lives = state.lives.iter().filter(|&(&key, _)| is_removed(key));
            lives.for_each(|(_, life)| life.close(Some(PortError::DeviceRemoved.into())));
        });
    }
}
