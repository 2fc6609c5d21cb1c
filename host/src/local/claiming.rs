//! Making a port ours.

use std::sync::Arc;

use ibcm_mad::port::{MadPort, UmadPort};

use super::{LocalHost, Source};
use crate::Result;
use crate::outbox::{Outbox, Outlet};
use crate::port::{Claim, Kind, Port};
use crate::subnet::Subnet;

impl LocalHost {
    pub(super) fn claim<'a>(&self, port: &'a Port) -> Result<&'a Claim> {
        let wrappers = self.wrappers.lock();
        if let Some(claim) = port.claim.get() {
            return Ok(claim);
        }
        let wrap = |mads: Arc<dyn MadPort>| wrappers.iter().fold(mads, |mads, wrap| wrap(mads));
        let mut claim = port.open(&self.ports)?;
        claim.mads = wrap(claim.mads);
        let mut outlet = None;
        if port.is_infiniband {
            let (own, mut settings) = (port.open_sa()?, self.subnet_settings.clone());
            // Subscriptions are the port's, so ending ours would end those of whoever gets Reports.
            settings.subscribe &= own.as_ref().is_none_or(UmadPort::receives_reports);
            let own = own.map(|mads| wrap(Arc::new(mads)));
            own.as_ref().map(|mads| Source::Sa(port.id).watch(&self.epoll, &**mads)).transpose()?;
            let mads = own.unwrap_or_else(|| claim.mads.clone());
            claim.subnet = Some(Subnet::new(mads, settings));
        } else if let Kind::Hardware(tables) = &port.kind {
            if self.outbox.get().is_none() {
                let outbox = Outbox::start(self.unsent.clone())?;
                self.outbox.get_or_init(|| outbox);
            }
            outlet = Some(Outlet { id: port.id, tables: tables.clone(), mads: claim.mads.clone() });
        }
        Source::Cm(port.id).watch(&self.epoll, &*claim.mads)?;
        outlet.map(|outlet| self.outlets[usize::from(port.id.0)].get_or_init(|| Arc::new(outlet)));
        Ok(port.claim.get_or_init(|| claim))
    }
}
