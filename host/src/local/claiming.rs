//! Claims a port on its first use: registers for its CM MADs, opens its device, and adds the
//! capture and the wrappers. On InfiniBand it also starts the SA client and our IPoIB interfaces.

use std::collections::BTreeMap;
use std::sync::Arc;

use ibcm_cm_core::{LocalPort, PortId};
use ibcm_mad::port::{MadPort, UmadPort};

use super::LocalHost;
use crate::ipoib::{Interface, PortEntries, Wire};
use crate::port::{Claim, Kind, Port};
use crate::port_cache::Changes;
use crate::source::Source;
use crate::subnet::Subnet;
use crate::{Error, Reach, Result};

impl LocalHost {
    /// Takes a port's CM class, if it is not ours yet.
    pub fn claim_port(&self, port: PortId) -> Result<LocalPort> {
        Ok(self.claim(&*self.port(port)?)?.local)
    }

    pub(super) fn claim<'a>(&self, port: &'a Port) -> Result<&'a Claim> {
        if let Some(claim) = port.claim.get() {
            return Ok(claim);
        }
        let wrappers = self.wrappers.lock();
        if let Some(claim) = port.claim.get() {
            return Ok(claim);
        }
        let wrap = |mut mads: Arc<dyn MadPort>| {
            if let Some(capture) = self.capture.clone() {
                mads = capture.tap(mads, port.cache.clone());
            }
            wrappers.iter().fold(mads, |mads, wrap| wrap(mads))
        };
        // This subscribes to the port's events, so that a failed claim is retried when it comes up.
        port.cache.has_events();
        let mut claim = port.open(&self.ports())?;
        let Some(cm) = claim.mads.take().map(wrap) else {
            return Ok(port.claim.get_or_init(|| claim));
        };
        if port.is_infiniband {
            let (own, mut settings) = (port.open_sa()?, self.subnet_settings.clone());
            // The SA keeps subscriptions by port. If another agent gets the Reports, we must not
            // subscribe, because unsubscribing would end its subscriptions too.
            settings.subscribe &= own.as_ref().is_none_or(UmadPort::receives_reports);
            let own = own.map(|mads| wrap(Arc::new(mads)));
            own.as_ref()
                .map(|mads| Source::Sa(port.id).watch(&self.poller, &**mads))
                .transpose()?;
            let mads = own.unwrap_or_else(|| cm.clone());
            let subnet = Subnet::new(mads, settings);
            port.update_subnet(&subnet);
            self.update_interfaces(port, &claim, &subnet)?;
            claim.subnet = Some(subnet);
        }
        Source::Cm(port.id).watch(&self.poller, &*cm)?;
        claim.mads = Some(cm);
        let claim = port.claim.get_or_init(|| claim);
        if let (Kind::Hardware(hardware), Some(reach)) = (&port.kind, &claim.reach)
            && *reach != Reach::OwnsClass
        {
            let (name, reaches, reached_by) = (&port.name, reach.reaches(), reach.reached_by());
            let state = match (reach.owns_class(), hardware.has_kernel_cm()) {
                (true, _) => "another process has our own version of the CM class",
                (false, true) => "ib_cm has the CM class, so ibcm runs beside it",
                (false, false) => {
                    "the CM class is left to ib_cm, and until that is loaded, clients need --beside-kernel"
                }
            };
            tracing::info!("{name}: {state}. It reaches {reaches}. It is reached by {reached_by}");
        }
        // An event during the claim was not acted on, so the tables are marked as changed. The
        // poller is woken because a new subnet has deadlines.
        if claim.subnet.is_some() {
            port.cache.note(Changes::TABLES);
        }
        self.poller.wake();
        Ok(claim)
    }

    /// Keeps an IPoIB interface of our own for each partition in which the port has an address, and
    /// of which it is a member now.
    pub(super) fn update_interfaces(
        &self,
        port: &Port,
        claim: &Claim,
        subnet: &Subnet,
    ) -> Result<()> {
        let mut wanted = BTreeMap::new();
        for (own, local_end) in self.resolvers.ours(&self.ports()) {
            let (pkey, gid) = (local_end.pkey.as_full(), local_end.entry.gid);
            if local_end.port.id != port.id {
                continue;
            }
            let pkey_index = match port.pkey_index(pkey) {
                Err(Error::NotInPartition { .. }) => continue,
                other => other?,
            };
            let new = || (PortEntries { pkey_index, gid }, Vec::new());
            wanted.entry(pkey).or_insert_with(new).1.push(own.ip);
        }
        let open = |at: PortEntries| {
            let wire = Wire::new(&claim.device, claim.local.number, at.pkey_index)?;
            for descriptor in wire.bell().descriptors() {
                Source::Frames(port.id).watch(&self.poller, descriptor)?;
            }
            Ok::<_, Error>(wire)
        };
        let is_polled = !port.cache.has_events();
        subnet.with(|state, now| {
            state.close_interfaces(now, |own| {
                wanted.get(&own.pkey).is_none_or(|(_, addresses)| *addresses != own.addresses)
            });
            for (pkey, (at, addresses)) in wanted {
                match state.interfaces.iter_mut().find(|own| own.pkey == pkey) {
                    Some(own) if own.at == at => {}
                    Some(own) => own.move_to(now, at, open(at)?),
                    None => {
                        let new = Interface::new(now, (pkey, at), open(at)?, addresses, is_polled);
                        state.interfaces.push(new);
                    }
                }
            }
            Ok(())
        })
    }
}
