//! The runtime's part in an ID for datagrams (UD): its Q_Key and P_Key index, the result of its
//! SIDR lookup, and the lookups that the runtime answers for a `Datagram` socket.

use std::time::Instant;

use ibcm_cm_core::PortId;
use ibcm_cm_core::id::IdKey;
use ibcm_datapath::QpControl;
use ibcm_host::DatagramParams;
use ibcm_mad::{AddressVector, Qpn};

use super::entry::Phase;
use super::state::Core;
use super::step::Runtime;
use super::teardown::flush;
use crate::{Address, ConnParams, Error, ErrorKind, Mtu, PortError, PortSpace, Result};

/// Where to send datagrams for a service.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FoundService {
    /// For an address handle.
    pub address: AddressVector,
    /// Its queue pair.
    pub qpn: Qpn,
    /// The Q_Key that datagrams to it must carry.
    pub qkey: u32,
    /// The longest datagram on the path.
    pub mtu: Mtu,
    /// The service's 136 bytes, padded with zeros.
    pub private_data: Vec<u8>,
}

impl Runtime {
    /// The ID's port and address, and the parameters of its datagrams there.
    pub fn datagram_params(&self, key: IdKey) -> Result<(PortId, Address, DatagramParams)> {
        self.datagram_params_in(key, None)
    }

    /// Works as `datagram_params` does, but for the port space `space` if one is given.
    fn datagram_params_in(
        &self,
        key: IdKey,
        space: Option<PortSpace>,
    ) -> Result<(PortId, Address, DatagramParams)> {
        let mut core = self.lock();
        let (options, ids) = (*core.ids.options(key)?, &core.ids);
        let known = ids.port(key).zip(ids.local_address(key)).zip(ids.kind(key));
        let ((port, local), kind) =
            known.filter(|_| ids.is_for_datagrams(key)).ok_or(ids.refusal(key))?;
        let resolved = ids.resolution(key).map(|resolution| resolution.pkey);
        let pkey = ids.link(key).map(|link| link.path.pkey).or(resolved).or(options.pkey);
        drop(core);
        let params =
            self.host.datagram_params(port, local, pkey, space.unwrap_or(kind.port_space))?;
        Ok((port, local, DatagramParams { qkey: options.qkey.unwrap_or(params.qkey), ..params }))
    }

    /// Looks after a port's datagram queue pairs, whose P_Key index may be another partition's now.
    pub(super) fn follow_pkeys(&self, port: PortId) {
        // One worker at a time does this, or an index that was read earlier might be set last.
        let _alone = self.following_pkeys.lock();
        let core = self.lock();
        let is_affected =
            |&key: &IdKey| core.ids.port(key) == Some(port) && core.ids.is_for_datagrams(key);
        let keys: Vec<_> = core.ids.ids().filter(is_affected).collect();
        drop(core);
        for (key, queue_pair) in keys.into_iter().filter_map(|key| Some((key, self.attached(key)?)))
        {
            if let Err(cause) = self.follow_pkey(key, &queue_pair) {
                self.report(|core| core.close(key, Some(cause)));
                flush(&queue_pair);
            }
        }
    }

    /// A socket goes on at the new index. Of a queue pair that is the program's own, only the
    /// groups fail, as on Linux.
    fn follow_pkey(&self, key: IdKey, queue_pair: &QpControl) -> Result<()> {
        let socket = match &self.lock().entry(key)?.phase {
            Phase::Socket(queues) => queues.upgrade(),
            _ => None,
        };
        // The index is the same in each port space, and this one needs no subnet administrator.
        match (self.datagram_params_in(key, Some(PortSpace::Udp)).map(|(.., own)| own), socket) {
            (Ok(own), _) if queue_pair.pkey_index() == Some(own.pkey_index) => {}
            (Ok(own), Some(socket)) => socket.restart(own.port, own.pkey_index)?,
            (Ok(own), None) => self.fail_groups(key, || PortError::PkeyMoved(own.pkey)),
            // It is looked at again when the port is next active.
            (Err(cause), _) if cause.kind() == ErrorKind::PortDown => {}
            (Err(cause), _) => return Err(cause),
        }
        Ok(())
    }

    /// Checks the answer to a lookup. A Q_Key other than ours fails it, as in Linux's
    /// `cma_sidr_rep_handler`.
    pub fn found_service(&self, key: IdKey, theirs: ConnParams) -> Result<FoundService> {
        let ConnParams { qpn, qkey, private_data, .. } = theirs;
        let ours = self.datagram_params(key)?.2.qkey;
        if qkey != ours {
            let cause = format!(
                "the service has the Q_Key {qkey:#x}, and we have {ours:#x}; use the same at both ends"
            );
            return Err(Error::new(ErrorKind::Rejected, cause));
        }
        let link = *self.lock().ids.link(key).ok_or_else(Error::stopped)?;
        Ok(FoundService { address: link.data, qpn, qkey, mtu: link.path.mtu, private_data })
    }
}

impl Core {
    /// Answers a lookup that has come to a `Datagram`. One that came to another RDMA port is not
    /// accepted, and destroying its ID then refuses it.
    pub(super) fn answer_lookup(&mut self, now: Instant, listener: IdKey, request: IdKey) {
        let port = self.ids.port(request);
        if let Ok(Phase::Service(service)) = self.ids.data(listener).map(|entry| &entry.phase)
            && Some(service.0) == port
        {
            let params = service.1.clone();
            let _ = self.ids.accept(now, request, &params);
        }
        self.ids.destroy_id(now, request);
    }
}
