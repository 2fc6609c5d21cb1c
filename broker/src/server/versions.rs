//! The class versions of each port and client, and what it takes to share a port with ib_cm.

use std::task::{Poll, ready};

use ibcm_cm_core::{PortId, Via};
use ibcm_host::Reach;
use ibcm_mad::cm::{BESIDE_KERNEL_VERSION, CLASS_VERSION, CmMad, Message, RejectReason};

use super::Server;
use super::mads::{Refusal, require};
use crate::Slot;
use crate::protocol::FromBroker;

/// Where a MAD has its class version.
const CLASS_VERSION_AT: usize = 2;

impl Server {
    pub(super) fn note_reach(&mut self, port: PortId) {
        self.reach.extend(self.host.reach(port).map(|reach| (port, reach)));
        self.about.beside_kernel = self.reach.values().any(|reach| !reach.owns_class());
    }

    pub(super) fn announce_reach(&mut self, slot: Slot) {
        if self.clients[&slot].knows_versions {
            let all = self.reach.iter().map(|(&port, reach)| (port, reach.clone())).collect();
            self.send_to_client(slot, &FromBroker::Reach(all));
        }
    }

    pub(super) fn is_beside_kernel(&self, port: PortId) -> bool {
        self.about.beside_kernel && self.reach.get(&port).is_some_and(|reach| !reach.owns_class())
    }

    /// A client of release 0.1.0 cannot ask a second time. Beside the kernel it gets what a broker of
    /// that release gave it: our own version alone.
    pub(super) fn set_wire_version(&self, slot: Slot, via: &Via, mad: &mut CmMad) {
        if !self.clients[&slot].knows_versions {
            let of_port =
                if self.is_beside_kernel(via.port) { BESIDE_KERNEL_VERSION } else { CLASS_VERSION };
            mad.class_version =
                self.router.version_for(self.now, slot, via, &mad.message).unwrap_or(of_port);
        }
    }

    /// A MAD as a client is to see it.
    pub(super) fn with_known_version(&self, slot: Slot, mut bytes: Vec<u8>) -> Vec<u8> {
        if bytes[CLASS_VERSION_AT] != CLASS_VERSION
            && self.clients.get(&slot).is_some_and(|it| !it.knows_versions)
        {
            bytes[CLASS_VERSION_AT] = CLASS_VERSION;
        }
        bytes
    }

    /// Beside ib_cm, a REQ in version 2 must name a queue pair of the very process that sends it.
    /// For any other, the peer might take a connection of our kernel's for stale, and end it.
    pub(super) fn check_version(
        &mut self,
        slot: Slot,
        port: PortId,
        mad: &CmMad,
    ) -> Poll<Result<(), Refusal>> {
        if mad.class_version != CLASS_VERSION || !self.is_beside_kernel(port) {
            return Poll::Ready(Ok(()));
        }
        let qpn = match &mad.message {
            Message::Request(_) | Message::SidrRequest(_)
                if self.reach[&port] != Reach::BesideKernel =>
            {
                let cause = "no answer in class version 2 could be read";
                return Poll::Ready(Err((RejectReason::UnsupportedClassVersion, cause)));
            }
            Message::Request(request) => request.qpn,
            // A DREQ must get out even if the records are lost. It takes both comm IDs to do harm.
            Message::SidrRequest(_) | Message::DisconnectRequest(_) => return Poll::Ready(Ok(())),
            other => {
                let is_known = self.router.has_standard_connection(other.comm_ids()[0]);
                return require(is_known, RejectReason::InvalidCommId, "it has no such connection")
                    .into();
            }
        };
        let owner = match self.host.device(port) {
            Ok(device) => ready!(self.owners.owner(device.name(), qpn)).ok().flatten(),
            Err(_) => None,
        };
        let is_held = owner.is_some_and(|owner| owner.is_process(self.clients[&slot].identity.pid));
        require(is_held, RejectReason::NoQueuePair, "it does not hold that queue pair").into()
    }

    /// Whether a traced MAD is for no client's connection. A client that has merely named one of the
    /// kernel's comm IDs must not be given what the kernel is sent.
    pub(super) fn is_the_kernels(&self, port: PortId, message: &Message) -> bool {
        self.about.beside_kernel
            && self.reach.get(&port) == Some(&Reach::BesideKernel)
            && !matches!(message, Message::SidrReply(_) | Message::DisconnectReply(_))
            && !self.router.has_standard_connection(message.comm_ids()[1])
    }

    /// For a client that was away, or whose broker was. ib_cm has answered any DREQ meanwhile.
    pub(super) fn end_connections_in_doubt(&mut self, slot: Slot) {
        let records = self.router.records_of(slot);
        let in_doubt = records
            .filter(|it| it.class_version == CLASS_VERSION && self.is_beside_kernel(it.via.port));
        let ids: Vec<_> = in_doubt.filter_map(|record| record.ours).collect();
        ids.into_iter().for_each(|(id, _)| self.send_to_client(slot, &FromBroker::Stale(id)));
    }
}
