//! The methods for ports where ib_cm owns the standard class version.
//!
//! They choose the versions in which a request is sent, and pass the tracer's copies of the answers
//! to the right `TracedPort`.

use std::task::Poll;

use ibcm_cm_core::{PortId, Versions};
use ibcm_mad::Qpn;

use super::LocalHost;
use super::receiving::MADS_PER_TURN;
use crate::addr::{Lister, Listing, QueuePairOwners};
use crate::port::{Kind, Port};
use crate::source::Source;
use crate::traced_port::TracedPort;
use crate::{Input, Reach};

fn traced(port: &Port) -> Option<&TracedPort> {
    port.claim.get()?.traced.as_deref()
}

impl LocalHost {
    /// Whom a port can reach, once it is claimed.
    pub fn reach(&self, port: PortId) -> Option<Reach> {
        self.ports.lock().by_id(port).ok()?.claim.get()?.reach.clone()
    }

    /// Whether ib_cm serves a port.
    pub fn has_kernel_cm(&self, port: PortId) -> bool {
        self.port(port)
            .is_ok_and(|port| matches!(&port.kind, Kind::Hardware(it) if it.has_kernel_cm()))
    }

    /// The class versions in which to send a request through a port. For a REQ, give its `qpn`,
    /// unless that is known to be a queue pair of this process.
    pub fn versions(&self, port: PortId, qpn: Option<Qpn>) -> Versions {
        self.versions_with(self.reach(port), port, qpn)
    }

    /// Like [`versions`](Self::versions), but with a reach that a broker has reported.
    ///
    /// A peer ends any connection whose QPN a new REQ names (Linux's `cm_match_req`). A QPN that is
    /// not ours may be in use by ib_cm, now or later, so it is sent only in ibcm's own version.
    #[inline]
    pub fn versions_with(&self, reach: Option<Reach>, port: PortId, qpn: Option<Qpn>) -> Versions {
        match (reach, qpn) {
            (Some(Reach::BesideKernel), Some(qpn)) if self.holds(port, qpn) != Some(true) => {
                Versions::BesideKernel
            }
            (reach, _) => reach.map(|reach| reach.versions()).unwrap_or_default(),
        }
    }

    fn holds(&self, port: PortId, qpn: Qpn) -> Option<bool> {
        let (port, owners) = (self.port(port).ok()?, QueuePairOwners::open().ok()?);
        let device = port.kind.device_name();
        let mut owner = owners.owner(device, qpn, &Listing::default());
        if owner.is_pending() {
            owner = owners.owner(device, qpn, &Lister::open().ok()?.list([device.into()]));
        }
        let Poll::Ready(Ok(Some(owner))) = owner else { return None };
        Some(owner.is_process(std::process::id()))
    }

    /// Reads a batch of the tracer's MADs, and returns whether more may be waiting.
    pub(super) fn read_tracer(&self, into: &mut Vec<Input>) -> bool {
        let Some(Ok(tracer)) = self.class.tracer.get() else { return false };
        let (ports, mut count) = (self.ports(), 0);
        for record in std::iter::from_fn(|| tracer.take()).take(MADS_PER_TURN) {
            count += 1;
            let takes = |port: &Port| {
                traced(port)
                    .is_some_and(|it| it.port == record.port() && it.offer(&record, port.tables()))
            };
            if let Some(port) = ports.iter().find(|port| takes(port)) {
                self.read_mads(port, Source::Cm(port.id), into);
            }
        }
        // Losses are handled once the ring is empty. Earlier MADs must be seen first, such as the
        // REP of a connection whose DREQ was lost.
        if let Some(losses) = (count < MADS_PER_TURN).then(|| tracer.take_losses()).flatten() {
            let all = ports.iter().filter_map(|port| traced(port));
            let in_doubt: Vec<_> = all.flat_map(|port| port.in_doubt(&losses)).collect();
            tracing::warn!(
                "the tracer's ring had no room for {} MADs; ending the {} connections whose DREQ may be among them",
                losses.count,
                in_doubt.len()
            );
            into.extend(in_doubt.into_iter().map(Input::Stale));
        }
        count == MADS_PER_TURN
    }
}
