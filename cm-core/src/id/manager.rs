//! The table of IDs, over the table of connections.

use std::collections::HashMap;
use std::time::Instant;

use crate::{Choices, Counters, Endpoint, Link, PortId, Transmit, Via};
use ibcm_mad::cm::{CmMad, Message, RejectReason};
use ibcm_mad::{CommId, ServiceId};
use ibcm_sidr::{LookupId, Lookups};

use crate::id::channels::Turns;
use crate::id::state::Id;
use crate::id::{
    Address, Arrival, Binding, CallError, ChannelKey, IdKey, IdKind, IdOptions, IdState,
};

/// All the IDs and event channels of one process. `F` is the host's kind of failure.
pub struct Manager<F> {
    pub(crate) endpoint: Endpoint,
    pub(crate) ids: HashMap<IdKey, Id<F>>,
    pub(crate) by_connection: HashMap<CommId, IdKey>,
    pub(crate) lookups: Lookups,
    pub(crate) by_lookup: HashMap<LookupId, IdKey>,
    pub(crate) listeners: HashMap<ServiceId, Vec<IdKey>>,
    pub(crate) channels: HashMap<ChannelKey, Turns>,
    pub(crate) changed_channels: Vec<ChannelKey>,
    numbers: u64,
    early_resends: bool,
}

impl<F> Manager<F> {
    /// A manager with no IDs.
    pub fn new(choices: Box<dyn Choices>) -> Self {
        Self {
            endpoint: Endpoint::new(choices),
            ids: HashMap::new(),
            by_connection: HashMap::new(),
            lookups: Lookups::default(),
            by_lookup: HashMap::new(),
            listeners: HashMap::new(),
            channels: HashMap::new(),
            changed_channels: Vec::new(),
            numbers: 0,
            early_resends: true,
        }
    }

    /// Sets what [`IdOptions::early_resends`] starts as, for IDs made from now on.
    pub fn set_early_resends(&mut self, early: bool) {
        self.early_resends = early;
    }

    /// Makes an ID whose events go to `channel`.
    pub fn create_id(&mut self, channel: ChannelKey, kind: IdKind) -> IdKey {
        let key = IdKey(self.next_number());
        let mut id = Id::new(channel, kind);
        id.options.early_resends = self.early_resends;
        self.ids.insert(key, id);
        key
    }

    /// Ends whatever an ID was doing and tells its peer. No event follows, and unread ones are
    /// discarded. Returns the binding, for the host to free.
    pub fn destroy_id(&mut self, now: Instant, key: IdKey) -> Option<Binding> {
        self.discard_events(key);
        self.release_connection(now, key);
        let id = self.ids.remove(&key)?;
        if let (IdState::Listening, Some(binding)) = (id.state, id.binding) {
            self.stop_listening(key, binding);
        }
        for request in id.unread_requests {
            self.destroy_id(now, request);
        }
        id.binding
    }

    /// Every ID, in no order.
    pub fn ids(&self) -> impl Iterator<Item = IdKey> {
        self.ids.keys().copied()
    }

    /// An ID's state, unless it has been destroyed.
    pub fn state(&self, key: IdKey) -> Option<IdState> {
        Some(self.ids.get(&key)?.state)
    }

    /// What an ID was made as.
    pub fn kind(&self, key: IdKey) -> Option<IdKind> {
        Some(self.ids.get(&key)?.kind)
    }

    /// What the host has set aside for it.
    pub fn binding(&self, key: IdKey) -> Option<Binding> {
        self.ids.get(&key)?.binding
    }

    /// An ID's options, to read or change. Each takes effect at the step that uses it.
    pub fn options(&mut self, key: IdKey) -> Result<&mut IdOptions, CallError> {
        Ok(&mut self.id(key)?.options)
    }

    /// Our address and port, once bound or resolved.
    pub fn local_address(&self, key: IdKey) -> Option<Address> {
        self.ids.get(&key)?.local
    }

    /// The peer's address and port.
    pub fn peer_address(&self, key: IdKey) -> Option<Address> {
        self.ids.get(&key)?.peer
    }

    /// The RDMA port that an ID is tied to by now.
    pub fn port(&self, key: IdKey) -> Option<PortId> {
        let id = self.ids.get(&key)?;
        let resolved = id.resolution.as_ref().map(|resolution| resolution.port.id);
        id.link.map(|link| link.port.id).or(resolved).or_else(|| id.binding?.port)
    }

    /// Whether [`Event::Disconnected`](crate::id::Event::Disconnected) came of the peer's silence.
    pub fn disconnect_timed_out(&self, key: IdKey) -> bool {
        let connection = self.ids.get(&key).and_then(|id| id.connection);
        connection.is_some_and(|connection| self.endpoint.disconnect_timed_out(connection))
    }

    /// The link, once the route is known.
    pub fn link(&self, key: IdKey) -> Option<Link> {
        self.ids.get(&key)?.link
    }

    /// Takes a MAD from the wire. With a REQ or SIDR_REQ, the host says where it arrived or why it cannot be.
    pub fn receive(
        &mut self,
        now: Instant,
        via: Via,
        bytes: &[u8],
        arrival: Result<Arrival, RejectReason>,
    ) {
        if let Ok(mad @ CmMad { message: Message::SidrRequest(_) | Message::SidrReply(_), .. }) =
            CmMad::parse(bytes)
        {
            self.on_lookup(now, via, mad, arrival);
            return self.follow_lookups();
        }
        if let Some(incoming) = self.endpoint.receive(now, via, bytes) {
            self.on_request(incoming, arrival);
        }
        self.follow_connections(now);
    }

    /// When [`handle_timers`](Self::handle_timers) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.endpoint.next_deadline().into_iter().chain(self.lookups.next_deadline()).min()
    }

    /// Fires the timers that are due. Feed in waiting MADs first: they may be the answers.
    pub fn handle_timers(&mut self, now: Instant) {
        self.lookups.handle_timers(now);
        self.follow_lookups();
        self.endpoint.handle_timers(now);
        self.follow_connections(now);
    }

    /// The next MAD to send. Send them in this order.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.endpoint.poll_transmit().or_else(|| self.lookups.poll_transmit())
    }

    /// What has been sent, received and dropped.
    pub fn counters(&self) -> Counters {
        self.endpoint.counters() + self.lookups.counters()
    }

    /// Whether an ID's connection has ended with the peer's DREP.
    pub fn disconnect_was_answered(&self, key: IdKey) -> bool {
        let connection = self.ids.get(&key).and_then(|id| id.connection);
        connection.is_some_and(|connection| self.endpoint.disconnect_was_answered(connection))
    }

    /// How many connections are held, those of destroyed IDs that are still closing included.
    pub fn connection_count(&self) -> usize {
        self.endpoint.connection_count()
    }

    /// Whether a DREQ of ours awaits its answer, even one of a destroyed ID.
    pub fn is_disconnecting(&self) -> bool {
        self.endpoint.is_disconnecting()
    }

    pub(crate) fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    pub(crate) fn id(&mut self, key: IdKey) -> Result<&mut Id<F>, CallError> {
        self.ids.get_mut(&key).ok_or(CallError::Destroyed)
    }

    pub(crate) fn in_state(
        &mut self,
        key: IdKey,
        wanted: IdState,
    ) -> Result<&mut Id<F>, CallError> {
        let id = self.id(key)?;
        if id.state == wanted { Ok(id) } else { Err(id.refusal()) }
    }

    pub(crate) fn release_connection(&mut self, now: Instant, key: IdKey) {
        if let Some(lookup) = self.ids.get_mut(&key).and_then(|id| id.lookup.take()) {
            self.by_lookup.remove(&lookup);
            self.lookups.release(now, lookup);
        }
        if let Some(connection) = self.ids.get_mut(&key).and_then(|id| id.connection.take()) {
            self.by_connection.remove(&connection);
            self.endpoint.release(now, connection);
        }
    }
}
