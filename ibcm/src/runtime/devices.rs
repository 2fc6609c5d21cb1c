//! The shared protection domain of each device, and the loss of a device. The domain is made on
//! first use, and from then on the background thread watches that device's asynchronous events.

use std::time::Instant;

use ibcm_cm_core::PortId;
use ibcm_cm_core::id::{CallError, IdKey, IdState};
use ibcm_datapath::{Domain, Limits};
use ibcm_sys::MutexGuard;
use rustix::event::epoll::EventFlags;

use super::state::{Core, Job};
use super::step::Runtime;
use crate::{PortError, Result};

/// The poller's token for the asynchronous events of any device.
pub(super) const ASYNC_EVENTS: u64 = 1 << 32;

impl Runtime {
    /// The shared protection domain of an ID's device.
    pub fn domain(&self, key: IdKey) -> Result<Domain> {
        let core = self.lock();
        let (port, known) = core.domain(key)?;
        let known = known.cloned();
        drop(core);
        known.map_or_else(|| self.create_domain(port), Ok)
    }

    /// Notes that the program has asked the stack for a shared domain, and so means to share.
    pub fn note_given(&self, shared: &Domain) {
        self.lock()
            .domains
            .iter_mut()
            .for_each(|(_, domain, is_given)| *is_given |= domain == shared);
    }

    pub fn was_given(&self, shared: &Domain) -> bool {
        self.lock().domains.iter().any(|(_, domain, is_given)| *is_given && domain == shared)
    }

    /// The limits of an ID's device. It gives the lock up if the device has to be opened.
    pub(super) fn limits(&self, core: &mut MutexGuard<'_, Core>, key: IdKey) -> Result<Limits> {
        match core.domain(key)? {
            (_, Some(domain)) => Ok(domain.device().limits()),
            (port, None) => {
                MutexGuard::unlocked(core, || Ok(self.create_domain(port)?.device().limits()))
            }
        }
    }

    #[cold]
    fn create_domain(&self, port: PortId) -> Result<Domain> {
        let device = self.host.device(port)?;
        let new = device.create_domain()?;
        let mut core = self.lock();
        // Another thread may have been quicker, and two ports may have one device.
        let known = core.domains.iter().find(|(_, domain, _)| *domain.device() == device);
        let (domain, is_given) = known.map_or((new.clone(), false), |it| (it.1.clone(), it.2));
        core.domains.push((port, domain.clone(), is_given));
        drop(core);
        // If the device has gone meanwhile, its domains may have been dropped before we added this.
        if !self.host.device(port).is_ok_and(|current| current == device) {
            self.lock().domains.retain(|(_, known, _)| *known != domain);
            return Err(PortError::DeviceRemoved.into());
        }
        if let Some((poller, events)) = self.host.poller().zip(device.incidents())
            && domain == new
        {
            // By edge, or the descriptor of a device that has gone would be ready for ever.
            poller.watch(events, ASYNC_EVENTS, EventFlags::IN | EventFlags::ET)?;
        }
        Ok(domain)
    }
}

impl Core {
    /// An ID's port, and its domain if that has been made.
    pub fn domain(&self, key: IdKey) -> Result<(PortId, Option<&Domain>), CallError> {
        let port = self.ids.port(key).ok_or_else(|| self.ids.refusal(key))?;
        if self.ids.state(key) == Some(IdState::Removed) {
            return Err(CallError::WrongState(IdState::Removed));
        }
        Ok((port, self.domains.iter().find(|(own, ..)| *own == port).map(|(_, domain, _)| domain)))
    }

    pub(super) fn remove_port(&mut self, now: Instant, port: PortId, device: String) {
        let is_gone = |domain: &Domain| domain.device().name() == device;
        let domains: Vec<_> =
            self.domains.extract_if(.., |(_, domain, _)| is_gone(domain)).collect();
        let pools = self.pools.remove(is_gone);
        self.run(Job::Drop(Box::new((pools, domains))));
        *self.removals.entry(device).or_default() += 1;
        self.ids.device_removed(now, port, || PortError::DeviceRemoved);
        // Nobody reads the events of a socket for datagrams.
        let removed = self.ids.ids().filter(|&key| self.ids.state(key) == Some(IdState::Removed));
        for key in removed.collect::<Vec<_>>() {
            self.close(key, Some(PortError::DeviceRemoved.into()));
        }
    }
}
