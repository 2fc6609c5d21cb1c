//! Making a port ours.

use std::collections::BTreeMap;
use std::sync::Arc;

use ibcm_cm_core::{LocalPort, PortId};
use ibcm_mad::port::{BesideKernelPort, MadPort, UmadPort};

use super::LocalHost;
use crate::Result;
use crate::ipoib::Interface;
use crate::port::{Claim, Port};
use crate::source::Source;
use crate::subnet::Subnet;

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
                mads = capture.tap(mads, port.shared_tables());
            }
            // Outside the capture, which is to show what was on the wire.
            if port.is_beside_kernel {
                mads = Arc::new(BesideKernelPort::new(mads));
            }
            wrappers.iter().fold(mads, |mads, wrap| wrap(mads))
        };
        let mut claim = port.open(&self.ports())?;
        let Some(cm) = claim.mads.take().map(wrap) else {
            return Ok(port.claim.get_or_init(|| claim));
        };
        if port.is_infiniband {
            let (own, mut settings) = (port.open_sa()?, self.subnet_settings.clone());
            // Subscriptions are the port's, so ending ours would end those of whoever gets Reports.
            settings.subscribe &= own.as_ref().is_none_or(UmadPort::receives_reports);
            let own = own.map(|mads| wrap(Arc::new(mads)));
            own.as_ref()
                .map(|mads| Source::Sa(port.id).watch(&self.poller, &**mads))
                .transpose()?;
            let mads = own.unwrap_or_else(|| cm.clone());
            claim.subnet = Some(self.enter_subnet(port, &claim, mads, settings)?);
        }
        Source::Cm(port.id).watch(&self.poller, &*cm)?;
        claim.mads = Some(cm);
        let claim = port.claim.get_or_init(|| claim);
        // A subnet has deadlines to keep.
        self.poller.wake();
        Ok(claim)
    }

    /// With an IPoIB interface of our own for each partition in which the port has an address.
    fn enter_subnet(
        &self,
        port: &Port,
        claim: &Claim,
        mads: Arc<dyn MadPort>,
        settings: ibcm_sa_client::Settings,
    ) -> Result<Subnet> {
        let gid = port.tables().gid(0)?.map(|entry| entry.gid).unwrap_or_default();
        let subnet = Subnet::new(mads, settings, gid);
        let mut partitions = BTreeMap::<_, Vec<_>>::new();
        for (own, near) in self.resolvers.ours(&self.ports()) {
            if near.port.id == port.id {
                partitions.entry(near.pkey.as_full()).or_default().push(own.ip);
            }
        }
        port.poll_status(&subnet);
        for (pkey, addresses) in partitions {
            let partition = (pkey, port.pkey_index(pkey)?);
            let interface =
                Interface::new(&claim.device, claim.local.number, partition, gid, &addresses)?;
            for descriptor in interface.bell().descriptors() {
                Source::Frames(port.id).watch(&self.poller, descriptor)?;
            }
            subnet.with(|state, _| state.interfaces.push(interface));
        }
        Ok(subnet)
    }
}
