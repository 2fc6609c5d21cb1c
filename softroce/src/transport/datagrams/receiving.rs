//! Delivers a UD packet to its queue pair, or to every queue pair that is attached to its multicast
//! group. As in rxe's `check_keys`, the P_Key and the Q_Key must match. A packet that cannot be
//! delivered is counted and dropped.

use std::slice;

use ibcm_datapath::backend::{WorkCompletion, completion_flag, status, wc_opcode};
use ibcm_mad::{Lid, QpState, Qpn};

use super::Datagrams;
use super::headers::{GRH_SIZE, IpHeader, LinkHeader};
use crate::packet::{Extra, Header, MAX_MTU, Operation};
use crate::transport::work_queue::total_length;
use crate::transport::{Addressing, Transport};

impl Transport {
    /// Handles a UD packet, or any packet that was sent to a multicast group. The caller has
    /// verified its ICRC.
    pub fn receive_datagram(&mut self, ip: &IpHeader, header: &Header, data: &[u8]) {
        let Self { datagrams: Datagrams { pairs, members, .. }, port, counters, .. } = self;
        let parsed = match port.addressing {
            Addressing::ByGid(_) => {
                Some((LinkHeader { global: Some(ip.header()), ..Default::default() }, data))
            }
            Addressing::ByLid { .. } => LinkHeader::parse(data),
        };
        let Some((link, data)) = parsed.filter(|(_, data)| {
            header.opcode.operation == Operation::Datagram && data.len() <= MAX_MTU
        }) else {
            counters.dropped_malformed += 1;
            return;
        };
        let (gid, path_bits) = match port.addressing {
            Addressing::ByGid(_) => (Some(ip.to.into()), 0),
            Addressing::ByLid { map, .. } => {
                (link.destination_gid(), map.path_bits(link.destination.0))
            }
        };
        let is_for_group = ip.to.is_multicast();
        let receivers =
            if port.is_cut_off() || is_for_group != (header.destination == Qpn::MULTICAST) {
                &[]
            } else if is_for_group {
                let attached = gid.and_then(|gid| members.get(&(gid, link.destination)));
                attached.map_or(&[][..], Vec::as_slice)
            } else {
                slice::from_ref(&header.destination)
            };
        counters.dropped_no_queue_pair += u64::from(receivers.is_empty());

        let has_immediate = header.opcode.extra == Extra::Immediate;
        let Lid(source_lid) = link.source;
        let completion = WorkCompletion {
            opcode: wc_opcode::RECEIVE,
            length: (GRH_SIZE + data.len()) as u32,
            immediate_or_key: header.extra.to_be(),
            source_qpn: header.source.0,
            flags: link.global.map_or(0, |_| completion_flag::GLOBAL_HEADER)
                | if has_immediate { completion_flag::IMMEDIATE } else { 0 },
            source_lid,
            service_level: link.service_level,
            path_bits: if is_for_group { 0 } else { path_bits as u8 },
            ..WorkCompletion::default()
        };
        for qpn in receivers {
            let Some(pair) = pairs.get_mut(qpn).filter(|pair| {
                matches!(pair.endpoint.state(), QpState::ReadyToReceive | QpState::ReadyToSend)
            }) else {
                counters.dropped_no_queue_pair += 1;
                continue;
            };
            let endpoint = &pair.endpoint;
            let pkey_index = endpoint.attributes.pkey_index.unwrap_or(0);
            if !port.admits(pkey_index, header.pkey)
                || endpoint.attributes.qkey != Some(header.qkey)
            {
                counters.dropped_wrong_key += 1;
                continue;
            }
            let receives = match endpoint.shared_queue {
                Some(queue) => &mut self.shared[queue.0].receives,
                None => &mut pair.receives,
            };
            let Some((&id, list)) = receives.get(0) else {
                counters.dropped_no_receive += 1;
                continue;
            };
            // The receive stays posted. If it failed instead, any sender could use up the receives
            // with oversized datagrams.
            if total_length(list) < completion.length.into() {
                counters.dropped_too_long += 1;
                continue;
            }
            let view = endpoint.receive_view(&self.memory);
            let placed = (view.check(list))
                .and_then(|()| view.scatter(list, 0, &link.global.unwrap_or([0; GRH_SIZE])))
                .and_then(|()| view.scatter(list, GRH_SIZE as u32, data));
            receives.pop();
            if let Some(queue) = endpoint.shared_queue {
                self.shared[queue.0].check_limit();
            }
            if placed.is_ok() {
                let completion = WorkCompletion { id, pkey_index, ..completion };
                endpoint.receives.complete(completion, header.solicited);
            } else {
                endpoint.receives.fail(id, status::LOCAL_PROTECTION);
                pair.fail();
            }
        }
    }
}
