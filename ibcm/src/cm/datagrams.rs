//! An ID for datagrams: its Q_Key, its queue pair, and what a lookup finds.

use ibcm_cm_core::PortId;
use ibcm_cm_core::id::{CallError, QpType};
use ibcm_host::DatagramTerms;
use ibcm_mad::{AddressVector, Qpn};

use super::{Id, IdKey};
use crate::runtime::Runtime;
use crate::{Address, ConnParams, Error, ErrorKind, Mtu, Result};

/// Where to send datagrams for a service.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FoundService {
    /// For an address handle.
    pub address: AddressVector,
    /// Its queue pair.
    pub qpn: Qpn,
    /// The Q_Key that they must carry.
    pub qkey: u32,
    /// The longest datagram on the path.
    pub mtu: Mtu,
    /// The service's 136 bytes, padded with zeros.
    pub private_data: Vec<u8>,
}

impl Id {
    pub(crate) fn is_for_datagrams(&self) -> bool {
        self.look(|manager| manager.kind(self.key()))
            .is_some_and(|kind| kind.qp_type == QpType::Datagram)
    }
}

impl Runtime {
    /// The ID's port and address, and the terms of its datagrams there.
    pub(crate) fn datagram_terms(&self, key: IdKey) -> Result<(PortId, Address, DatagramTerms)> {
        let (port, local, pkey, space, qkey) = self.with(|state, _| {
            let manager = &mut state.manager;
            let (options, kind) =
                (*manager.options(key)?, manager.kind(key).ok_or(CallError::Destroyed)?);
            let wrong_state =
                manager.state(key).map_or(CallError::Destroyed, CallError::WrongState);
            let place = manager.port(key).zip(manager.local_address(key));
            let (port, local) =
                place.filter(|_| kind.qp_type == QpType::Datagram).ok_or(wrong_state)?;
            let resolved = manager.resolution(key).map(|resolution| resolution.pkey);
            let pkey = manager.link(key).map(|link| link.path.pkey).or(resolved).or(options.pkey);
            Ok::<_, CallError>((port, local, pkey, kind.port_space, options.qkey))
        })?;
        let terms = self.host.datagram_terms(port, local, pkey, space)?;
        Ok((port, local, DatagramTerms { qkey: qkey.unwrap_or(terms.qkey), ..terms }))
    }

    pub(super) fn found_service(&self, key: IdKey, theirs: ConnParams) -> Result<FoundService> {
        let (ConnParams { qpn, qkey, private_data, .. }, ours) =
            (theirs, self.datagram_terms(key)?.2.qkey);
        if qkey != ours {
            let cause = format!(
                "the service has the Q_Key {qkey:#x}, and we have {ours:#x}; use the same at both ends"
            );
            return Err(Error::new(ErrorKind::Rejected, cause));
        }
        let link = self.with(|state, _| state.manager.link(key)).ok_or_else(Error::stopped)?;
        Ok(FoundService { address: link.data, qpn, qkey, mtu: link.path.mtu, private_data })
    }

    /// Answers a lookup that has come to a [`Datagram`](crate::Datagram).
    pub(crate) fn serve_lookup(&self, listener: IdKey, request: IdKey) {
        self.with(|state, now| {
            let service = state.services.get(&listener);
            if let Some((_, terms)) =
                service.filter(|(port, _)| state.manager.port(request) == Some(*port))
            {
                let _it_may_have_expired = state.manager.accept(now, request, terms);
            }
            state.manager.destroy_id(now, request);
        });
    }
}
