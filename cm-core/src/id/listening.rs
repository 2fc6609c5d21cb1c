//! Listeners: which one gets a request, and how many requests may wait.
//!
//! `Manager::receive` passes each new REQ here. It is refused, dropped, or given an ID of its own
//! whose first event is `ConnectRequest`.

use std::collections::hash_map::Entry;

use crate::{Dropped, Incoming, Origin, Via};
use ibcm_mad::cm::{IpHeader, RejectReason};
use ibcm_mad::{Mtu, ServiceId};

use crate::id::state::{Id, Unconfirmed};
use crate::id::{
    Address, Arrival, Binding, CallError, ConnParams, Event, IdKey, IdState, Manager, QpType,
};

/// The default of Linux's `max_backlog`, which `ucma_listen` applies in the same way.
const LARGEST_BACKLOG: usize = 1024;
/// The most unconfirmed requests from one sender. Each may cost a server two descriptors, of the
/// 1,024 that a process usually has.
const LARGEST_SHARE: usize = 256;

impl<F, T: Default, C: Default> Manager<F, T, C> {
    /// Takes requests on a bound ID. While `backlog` of them are unread, more are dropped, and
    /// their senders try again. 0 means the most, which is 1,024.
    pub fn listen(&mut self, key: IdKey, backlog: usize) -> Result<(), CallError> {
        let id = self.in_state(key, IdState::Bound)?;
        let binding = id.binding.ok_or(id.refusal())?;
        id.state = IdState::Listening;
        id.backlog = if backlog == 0 { LARGEST_BACKLOG } else { backlog.min(LARGEST_BACKLOG) };
        self.listeners.entry(binding.service_id).or_default().push(key);
        Ok(())
    }

    /// Makes a listener's backlog count each request until it is established or over, and gives one
    /// sender at most half of the backlog.
    pub fn count_unconfirmed(&mut self, key: IdKey) -> Result<(), CallError> {
        self.id(key)?.unconfirmed.get_or_insert_default();
        Ok(())
    }

    /// Counts a new request, if its listener counts those. Returns false if there is no room.
    fn enter_backlog(&mut self, listener: IdKey, sender: Origin) -> bool {
        let Some(id) = self.ids.get_mut(listener.0) else { return false };
        let Some(Unconfirmed { total, by_sender }) = id.unconfirmed.as_deref_mut() else {
            return true;
        };
        let share = (id.backlog / 2).clamp(1, LARGEST_SHARE);
        let has_room = *total < id.backlog && by_sender.get(&sender).is_none_or(|&own| own < share);
        if has_room {
            *total += 1;
            *by_sender.entry(sender).or_default() += 1;
        }
        has_room
    }

    #[inline]
    pub(crate) fn leave_backlog(&mut self, key: IdKey) {
        if let Some((listener, sender)) = self.ids.get_mut(key.0).and_then(|id| id.counted.take())
            && let Some(all) = self.ids.get_mut(listener.0).and_then(|id| id.unconfirmed.as_mut())
            && let Entry::Occupied(mut own) = all.by_sender.entry(sender)
        {
            all.total -= 1;
            *own.get_mut() -= 1;
            if *own.get() == 0 {
                own.remove();
            }
        }
    }

    pub(crate) fn stop_listening(&mut self, key: IdKey, binding: Binding) {
        let service = binding.service_id;
        let Some(listeners) = self.listeners.get_mut(&service) else { return };
        listeners.retain(|&listener| listener != key);
        if listeners.is_empty() {
            self.listeners.remove(&service);
        }
    }

    pub(crate) fn on_request(
        &mut self,
        incoming: Incoming,
        arrival: &Result<Arrival, RejectReason>,
    ) {
        let request = incoming.request();
        let wanted = QpType::serving(request.transport);
        let chosen = self.choose_listener(request.service_id, *incoming.via(), wanted, arrival);
        let (listener, arrival, ends) = match chosen {
            Ok(chosen) => chosen,
            Err(reason) => return self.endpoint.refuse(incoming, reason),
        };
        // An MTU that we cannot carry is refused. Linux takes any, and the connection then dies on
        // its first full packet.
        let largest = self
            .ids
            .get(listener.0)
            .and_then(|id| id.options.mtu)
            .into_iter()
            .fold(arrival.largest_mtu, Mtu::min);
        if request.mtu.bytes().is_none() || request.mtu.min(largest) != request.mtu {
            return self.endpoint.refuse(incoming, RejectReason::InvalidMtu);
        }
        let sender = incoming.via().origin();
        // A full backlog sends no REJ, so that the peer tries again (Linux:
        // `ucma_connect_event_handler`, `cm_destroy_id`).
        if !self.has_room(listener) || !self.enter_backlog(listener, sender) {
            return self.endpoint.ignore(incoming, Dropped::BacklogFull);
        }
        let params = ConnParams::of_request(request, ends[0].ip().map_or(0, |_| IpHeader::SIZE));
        let peer_ece = request.ece;
        let connection = self.endpoint.admit(incoming, arrival.link, arrival.alternate);
        let (key, id) = self.add_request(listener, arrival, ends, params);
        (id.connection, id.peer_ece) = (Some(connection), peer_ece);
        id.counted = Some((listener, sender));
        self.endpoint.connection(connection).owner = key.slot();
    }

    pub(crate) fn has_room(&self, listener: IdKey) -> bool {
        self.ids.get(listener.0).is_some_and(|id| id.unread_requests < id.backlog)
    }

    /// Makes and announces the ID of a request that `listener` has just been chosen for.
    pub(crate) fn add_request(
        &mut self,
        listener: IdKey,
        arrival: &Arrival,
        [local, peer]: [Address; 2],
        params: ConnParams,
    ) -> (IdKey, &mut Id<F, T>) {
        let serial = self.next_serial();
        let parent = self.ids.get_mut(listener.0).expect("it was just chosen");
        parent.unread_requests += 1;
        let mut id = Id::new(serial, parent.channel, parent.kind, parent.options);
        (id.state, id.local, id.peer) = (IdState::Requested, Some(local), Some(peer));
        (id.link, id.asked_depths) = (Some(arrival.link), params.depths());
        let key = IdKey(self.ids.insert(id));
        self.report(key, Event::ConnectRequest { listener, params });
        (key, self.ids.get_mut(key.0).expect("it was just added"))
    }

    /// Finds the listener for a request. The checks come in Linux's order, so that a requester sees
    /// the same reasons: "invalid service ID" if nothing listens for the service (`cm_match_req`),
    /// and "consumer reject" if the address or the kind of queue pair is wrong
    /// (`cma_match_private_data`, `cma_ib_check_req_qp_type`).
    pub(crate) fn choose_listener<'a>(
        &self,
        service: ServiceId,
        via: Via,
        wanted: Option<QpType>,
        arrival: &'a Result<Arrival, RejectReason>,
    ) -> Result<(IdKey, &'a Arrival, [Address; 2]), RejectReason> {
        let mut on_port = (self.listeners.get(&service).into_iter().flatten())
            .filter_map(|key| Some((*key, self.ids.get(key.0)?.binding?)))
            .filter(|(_, binding)| binding.port.is_none_or(|port| port == via.port))
            .peekable();
        on_port.peek().ok_or(RejectReason::InvalidServiceId)?;
        let arrival = arrival.as_ref().map_err(|&reason| reason)?;
        let (key, ends) = on_port
            .find_map(|(key, binding)| Some((key, binding.takes(arrival)?)))
            .filter(|(key, _)| self.kind(*key).map(|kind| kind.qp_type) == wanted)
            .ok_or(RejectReason::Consumer)?;
        Ok((key, arrival, ends))
    }
}
