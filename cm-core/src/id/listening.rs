//! Listeners: which one gets a request, and how many may wait.

use crate::{Dropped, Incoming, Via};
use ibcm_mad::cm::{IpHeader, RejectReason};
use ibcm_mad::{Mtu, ServiceId};

use crate::id::state::Id;
use crate::id::{
    Address, Arrival, Binding, CallError, ConnParams, Event, IdKey, IdState, Manager, QpType,
};

const LARGEST_BACKLOG: usize = 1024;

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
        // Linux takes any MTU, and the connection then dies on its first full packet.
        let largest = self
            .ids
            .get(listener.0)
            .and_then(|id| id.options.mtu)
            .into_iter()
            .fold(arrival.largest_mtu, Mtu::min);
        if request.mtu.bytes().is_none() || request.mtu.min(largest) != request.mtu {
            return self.endpoint.refuse(incoming, RejectReason::InvalidMtu);
        }
        if !self.has_room(listener) {
            return self.endpoint.ignore(incoming, Dropped::BacklogFull);
        }
        let params = ConnParams::of_request(request, ends[0].ip().map_or(0, |_| IpHeader::SIZE));
        let peer_vendor = request.ece.vendor;
        let connection = self.endpoint.admit(incoming, arrival.link, arrival.alternate);
        let (key, id) = self.add_request(listener, arrival, ends, params);
        (id.connection, id.peer_vendor) = (Some(connection), peer_vendor);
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

    /// The checks come in the order of Linux's, so that a requester sees the same reasons.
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
