//! Copies what the stack knows about an ID into its public fields: `route`, `verbs`, `pd` and
//! `port_num`. Programs read those fields directly, so they are updated after a bind and with each
//! event that changes them.

use ibcm::mad::Path;

use crate::abi::{CmId, SaPathRec};
use crate::addresses;
use crate::error::Result;
use crate::identifier::Identifier;

const EXACTLY: u8 = 2;
/// rdma-core's `ucma_convert_path` stores the path's flags in `preference`, so we do too.
const PREFERENCE: u8 = crate::abi::PATH_FOR_ALL as u8;

fn record(path: Path) -> SaPathRec {
    SaPathRec {
        dgid: path.destination.into(),
        sgid: path.source.into(),
        dlid: path.destination_lid.0.to_be(),
        slid: path.source_lid.0.to_be(),
        raw_traffic: 0,
        flow_label: path.flow_label.to_be(),
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        reversible: 1,
        numb_path: 1,
        pkey: path.pkey.0.to_be(),
        sl: path.service_level,
        mtu_selector: EXACTLY,
        mtu: path.mtu.into(),
        rate_selector: EXACTLY,
        rate: path.rate,
        packet_life_time_selector: EXACTLY,
        packet_life_time: path.packet_lifetime.exponent(),
        preference: PREFERENCE,
    }
}

impl Identifier {
    /// Writes its addresses to the public fields, and its device once it has one.
    pub fn update_addresses(&self) -> Result<()> {
        let route = &self.public.route;
        let state = self.state.lock();
        let (local_alias, peer_alias) = (state.local_alias, state.peer_alias);
        drop(state);
        for (field, address, alias) in [
            (&route.src_storage, self.id.local_address(), local_alias),
            (&route.dst_storage, self.id.peer_address(), peer_alias),
        ] {
            if let Some(address) = address {
                let shown = alias.map_or(address, |alias| alias.with_port(address.port()));
                field.set(addresses::write(shown, self.space(), field.get()));
            }
        }
        if self.id.peer_address().is_none() {
            // SAFETY: storage holds any address.
            route
                .dst_storage
                .set(unsafe { addresses::blank_like(route.src_storage.as_ptr().cast()) });
        }
        let Some(location) = self.id.location()? else { return Ok(()) };
        route.sgid.set(location.source.into());
        route.dgid.set(location.destination.unwrap_or_default().into());
        route.pkey.set(location.pkey.0.to_be());
        if self.device.get().is_none() {
            let device = self.library.device(&location.device)?;
            self.public.pd.set(device.domain()?);
            self.public.verbs.set(device.context());
            self.public.port_num.set(location.port);
            self.device.get_or_init(|| device);
        }
        Ok(())
    }

    pub fn update_path(&self) {
        let Some(path) = self.id.path() else { return };
        let mut state = self.state.lock();
        let shown = state.path.get_or_insert_default();
        **shown = record(path);
        self.public.route.path_rec.set(&raw mut **shown);
        self.public.route.num_paths.set(1);
    }
}

export! { "1.0"
    fn rdma_get_src_port(id: *const CmId) -> u16 {
        // SAFETY: the program's promise.
        unsafe { id.as_ref() }.map_or(0, |id| addresses::port(&id.route.src_storage.get()))
    }

    fn rdma_get_dst_port(id: *const CmId) -> u16 {
        // SAFETY: the program's promise.
        unsafe { id.as_ref() }.map_or(0, |id| addresses::port(&id.route.dst_storage.get()))
    }
}
