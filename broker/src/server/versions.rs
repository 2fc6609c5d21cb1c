//! The server's rules for the two CM class versions, and for sharing a port with ib_cm.
//!
//! It translates versions for clients that know only one. Beside ib_cm, it also keeps clients from
//! seeing or disturbing the kernel's own connections.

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

    /// Sets the class version of a MAD from a client of release 0.1.0, which cannot retry in
    /// another version. Beside the kernel, such a client's requests go out in ibcm's own version.
    pub(super) fn set_wire_version(&self, slot: Slot, via: &Via, mad: &mut CmMad) {
        if !self.clients[&slot].knows_versions {
            let of_port =
                if self.is_beside_kernel(via.port) { BESIDE_KERNEL_VERSION } else { CLASS_VERSION };
            mad.class_version =
                self.router.version_for(self.now, slot, via, &mad.message).unwrap_or(of_port);
        }
    }

    /// Rewrites a MAD's class version to 2 for a client that knows no other.
    pub(super) fn with_known_version(&self, slot: Slot, mut bytes: Vec<u8>) -> Vec<u8> {
        if bytes[CLASS_VERSION_AT] != CLASS_VERSION
            && self.clients.get(&slot).is_some_and(|it| !it.knows_versions)
        {
            bytes[CLASS_VERSION_AT] = CLASS_VERSION;
        }
        bytes
    }

    /// Checks a MAD in class version 2 on a port beside ib_cm. A REQ must name a queue pair of the
    /// process that sends it. If it named one of the kernel's, the peer would take the kernel's
    /// connection for stale and end it, as Linux's `cm_match_req` does.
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

    /// Whether a traced MAD belongs to no client's connection. A client must not get the kernel's
    /// MADs merely by having named one of the kernel's comm IDs.
    pub(super) fn is_the_kernels(&self, port: PortId, message: &Message) -> bool {
        self.about.beside_kernel
            && self.reach.get(&port) == Some(&Reach::BesideKernel)
            && !matches!(message, Message::SidrReply(_) | Message::DisconnectReply(_))
            && !self.router.has_standard_connection(message.comm_ids()[1])
    }

    /// Tells a client that was away, or whose broker was, to end its version 2 connections beside
    /// ib_cm. The kernel has answered any DREQ meanwhile, so the peer may have gone unnoticed.
    pub(super) fn end_connections_in_doubt(&mut self, slot: Slot) {
        let records = self.router.records_of(slot);
        let in_doubt = records
            .filter(|it| it.class_version == CLASS_VERSION && self.is_beside_kernel(it.via.port));
        let ids: Vec<_> = in_doubt.filter_map(|record| record.ours).collect();
        ids.into_iter().for_each(|(id, _)| self.send_to_client(slot, &FromBroker::Stale(id)));
    }
}
