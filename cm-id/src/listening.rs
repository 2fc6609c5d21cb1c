//! Listeners: which one gets a request, and how many may wait.

use ibcm_cm_core::{Dropped, Incoming};
use ibcm_mad::cm::{IpHeader, RejectReason, Transport};

use crate::id::Id;
use crate::{
    Address, Arrival, Binding, CallError, Event, IbAddress, IdKey, IdState, Manager, Terms,
};

const LARGEST_BACKLOG: usize = 1024;

/// Our address and the peer's, if a listener on `bound` takes what has arrived. One on AF_IB takes
/// IP requests too, but sees only their GIDs.
fn ends(bound: Address, arrival: &Arrival) -> Option<[Address; 2]> {
    let path = &arrival.link.path;
    let ends = match bound {
        Address::Ip(_) => arrival.ip?.map(Address::Ip),
        Address::Ib(bound) => [
            IbAddress { gid: path.source, pkey: path.pkey, ..bound }.into(),
            IbAddress { pkey: path.pkey, ..IbAddress::new(path.destination, 0) }.into(),
        ],
    };
    bound.covers(&ends[0]).then_some(ends)
}

impl<F> Manager<F> {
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
        arrival: Result<Arrival, RejectReason>,
    ) {
        let (listener_key, arrival, [local, peer]) = match self.choose_listener(&incoming, arrival)
        {
            Ok(chosen) => chosen,
            Err(reason) => return self.endpoint.refuse(incoming, reason),
        };
        let key = IdKey(self.next_number());
        let listener = self.ids.get_mut(&listener_key).expect("it was just chosen");
        if listener.unread_requests.len() >= listener.backlog {
            return self.endpoint.ignore(incoming, Dropped::BacklogFull);
        }
        listener.unread_requests.insert(key);
        let terms = Terms::of_request(incoming.request(), local.ip().map_or(0, |_| IpHeader::SIZE));
        let connection = self.endpoint.admit(incoming, arrival.link, arrival.alternate);
        let id = Id {
            state: IdState::Requested,
            options: listener.options,
            local: Some(local),
            peer: Some(peer),
            link: Some(arrival.link),
            connection: Some(connection),
            ..Id::new(listener.channel, listener.kind)
        };
        self.ids.insert(key, id);
        self.by_connection.insert(connection, key);
        self.report(key, Event::ConnectRequest { listener: listener_key, terms });
    }

    /// The checks come in the order of Linux's, so that a requester sees the same reasons.
    fn choose_listener(
        &self,
        incoming: &Incoming,
        arrival: Result<Arrival, RejectReason>,
    ) -> Result<(IdKey, Arrival, [Address; 2]), RejectReason> {
        let request = incoming.request();
        let mut on_port = (self.listeners.get(&request.service_id).into_iter().flatten())
            .filter_map(|key| Some((*key, self.ids.get(key)?.binding?)))
            .filter(|(_, binding)| binding.port.is_none_or(|port| port == incoming.via().port))
            .peekable();
        on_port.peek().ok_or(RejectReason::InvalidServiceId)?;
        let arrival = arrival?;
        let (key, ends) = on_port
            .find_map(|(key, binding)| Some((key, ends(binding.address, &arrival)?)))
            .filter(|_| request.transport == Transport::ReliableConnected)
            .ok_or(RejectReason::Consumer)?;
        // Linux takes any MTU, and the connection then dies on its first full packet.
        let largest =
            arrival.largest_mtu.min(self.ids[&key].options.mtu.unwrap_or(arrival.largest_mtu));
        if request.mtu.bytes().is_none() || request.mtu.min(largest) != request.mtu {
            return Err(RejectReason::InvalidMtu);
        }
        Ok((key, arrival, ends))
    }
}
