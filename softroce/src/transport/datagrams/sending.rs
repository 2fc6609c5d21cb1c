//! Creates address handles and sends datagrams. A send completes as soon as the `Wire` has taken
//! its packet. If the wire has no room, the packet waits in its queue pair, and
//! `Transport::transmit` tries again.

use std::io;
use std::time::{Duration, Instant};

use ibcm_datapath::backend::{
    Handle, PartialPost, SendRequest, WorkCompletion, opcode, send_flag, status, wc_opcode,
};
use ibcm_mad::{Access, AddressVector, Lid, QpState, Qpn};
use rustix::io::Errno;

use super::headers::{self, LinkHeader};
use super::{Address, Unsent};
use crate::icrc;
use crate::packet::{BTH_SIZE, Extra, Header, Opcode, Operation};
use crate::transport::endpoint::Endpoint;
use crate::transport::queue_pair::segments;
use crate::transport::send_work::copy_inline;
use crate::transport::work_queue::total_length;
use crate::transport::{Addressing, Transport, Wire, post_each};

/// If this bit is set in a request's Q_Key, the queue pair's own Q_Key is sent instead.
const OWN_QKEY: u32 = 1 << 31;
const DETH_SIZE: usize = 8;
/// How long to wait before a blocked datagram is tried again. The kernel does not tell us when an
/// interface's queue has room again.
const RETRY_PAUSE: Duration = Duration::from_millis(1);

impl Transport {
    pub fn create_address(&mut self, domain: Handle, vector: &AddressVector) -> io::Result<Handle> {
        let route = self.port.datagram_route(vector)?;
        Ok(Handle(self.datagrams.addresses.insert(Address { domain, vector: *vector, route }) + 1))
    }

    pub fn destroy_address(&mut self, address: Handle) -> io::Result<()> {
        self.datagrams.addresses.try_remove(address.0.wrapping_sub(1)).ok_or(Errno::INVAL)?;
        Ok(())
    }

    /// # Safety
    ///
    /// The requests are as the back end's `post_send` describes them, with datagram targets.
    pub unsafe fn send_datagrams<'a>(
        &mut self,
        qpn: Qpn,
        list: impl IntoIterator<Item = &'a SendRequest>,
        wire: &mut dyn Wire,
    ) -> Result<(), PartialPost> {
        post_each(Some(&mut (self, wire)), list, |(transport, wire), request| {
            // SAFETY: the caller's promise.
            unsafe { transport.send_datagram(qpn, request, *wire) }
        })
    }

    unsafe fn send_datagram(
        &mut self,
        qpn: Qpn,
        request: &SendRequest,
        wire: &mut dyn Wire,
    ) -> Result<(), Errno> {
        let pair = self.datagrams.pairs.get_mut(&qpn).ok_or(Errno::INVAL)?;
        let endpoint = &pair.endpoint;
        if endpoint.state() != QpState::ReadyToSend {
            return endpoint.flush_or_refuse(&endpoint.sends, request.id);
        }
        let extra = match request.opcode {
            opcode::SEND => Extra::None,
            opcode::SEND_WITH_IMMEDIATE => Extra::Immediate,
            _ => return Err(Errno::INVAL),
        };
        // SAFETY: the caller's promise.
        let (list, target) = unsafe {
            (segments(request.segments, request.segment_count)?, request.target.datagram)
        };
        let has = |flag| request.flags & flag != 0;
        let length = total_length(list) as usize;
        let fits = if has(send_flag::INLINE) {
            length <= pair.capacity.inline_bytes as usize
        } else {
            list.len() <= pair.capacity.send_segments as usize
        };
        let address = (self.datagrams.addresses.get(target.address.0.wrapping_sub(1)))
            .filter(|address| address.domain == endpoint.accessor.domain)
            .ok_or(Errno::INVAL)?;
        if !fits || length > self.datagrams.mtu || target.qpn > Qpn::MULTICAST.0 {
            return Err(Errno::INVAL);
        }
        if pair.send_room() == 0 {
            return Err(Errno::NOMEM);
        }

        let own_qkey = endpoint.attributes.qkey.filter(|_| target.qkey & OWN_QKEY != 0);
        let pkey = endpoint.attributes.pkey_index.and_then(|index| self.port.pkey(index));
        let opcode = Opcode { extra, ..Opcode::only(Operation::Datagram) };
        let header = Header {
            solicited: has(send_flag::SOLICITED),
            // If the table's entry has been cleared, we send a P_Key that no receiver accepts.
            pkey: pkey.unwrap_or_default(),
            qkey: own_qkey.unwrap_or(target.qkey),
            source: qpn,
            extra: u32::from_be(request.immediate_or_key),
            ..Header::new(opcode, Qpn(target.qpn), pair.next_sequence)
        };
        let link = link_header(self.port.addressing, &address.vector, extra, length);
        let ahead = link.map_or(0, |link| link.length());
        let (packet, start) = header.emit(ahead + length, &mut self.buffer);
        if let Some(link) = link {
            link.emit(&mut packet[start..]);
        }
        let data = &mut packet[start + ahead..][..length];
        if has(send_flag::INLINE) {
            // SAFETY: the caller's promise.
            unsafe { copy_inline(list, data) };
        } else if self
            .memory
            .view(endpoint.accessor, Access::empty())
            .gather(list, 0, data)
            .is_err()
        {
            pair.flush_unsent();
            pair.endpoint.sends.fail(request.id, status::LOCAL_PROTECTION);
            pair.fail();
            return Ok(());
        }
        pair.next_sequence += 1;
        let (id, opcode, length) = (request.id, wc_opcode::SEND, length as u32);
        let completion = WorkCompletion { id, opcode, length, ..Default::default() };
        let (route, is_signalled, is_next) =
            (address.route, has(send_flag::SIGNALLED), pair.unsent.is_empty());
        let sent = if !is_next {
            Ok(false)
        } else if self.port.is_cut_off() {
            self.counters.dropped_send_failed += 1;
            Ok(true)
        } else {
            wire.send_datagram(&route, packet)
        };
        if !finish(&pair.endpoint, &sent, completion, is_signalled) {
            let packet = packet.to_vec();
            pair.unsent.push_back(Unsent { route, packet, completion, is_signalled });
            if is_next && !self.datagrams.blocked.contains(&qpn) {
                self.datagrams.blocked.push_back(qpn);
            }
        }
        Ok(())
    }

    /// Sends the waiting datagrams, one from each queue pair in turn, until the wire is full.
    pub(in crate::transport) fn send_unsent(&mut self, now: Instant, wire: &mut dyn Wire) {
        let datagrams = &mut self.datagrams;
        while let Some(&qpn) = datagrams.blocked.front() {
            if let Some(pair) = datagrams.pairs.get_mut(&qpn)
                && let Some(next) = pair.unsent.front_mut()
            {
                let sent = wire.send_datagram(&next.route, &mut next.packet);
                if !finish(&pair.endpoint, &sent, next.completion, next.is_signalled) {
                    return datagrams.retry_at = Some(now + RETRY_PAUSE);
                }
                pair.unsent.pop_front();
                datagrams.blocked.rotate_left(1);
            } else {
                datagrams.blocked.pop_front();
            }
        }
    }
}

/// Completes a send and returns true, or returns false if it must wait for room. If the kernel
/// refused the packet, the send fails but the queue pair stays in RTS.
fn finish(of: &Endpoint, sent: &io::Result<bool>, work: WorkCompletion, signals: bool) -> bool {
    match sent {
        Ok(false) => return false,
        Ok(true) if signals => of.sends.complete(work, false),
        Ok(true) => {}
        Err(_) => of.sends.fail(work.id, status::LOCAL_OPERATION),
    }
    true
}

/// The link header of a datagram on a simulated subnet. It is built for each datagram, because the
/// port's LID and GID can change during an address handle's life.
fn link_header(
    addressing: Addressing,
    vector: &AddressVector,
    extra: Extra,
    length: usize,
) -> Option<LinkHeader> {
    let Addressing::ByLid { map, lid, gid } = addressing else { return None };
    let immediate = if extra == Extra::None { 0 } else { size_of::<u32>() };
    let length = BTH_SIZE + DETH_SIZE + immediate + length.next_multiple_of(4) + icrc::SIZE;
    Some(LinkHeader {
        source: Lid(lid.unwrap_or_default().0 | map.path_bits(vector.path_bits.into())),
        destination: vector.lid,
        service_level: vector.service_level,
        global: vector.global.map(|route| headers::global(gid, &route, length)),
    })
}
