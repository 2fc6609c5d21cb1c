//! `Manager`: the tables of IDs, channels and listeners, on top of one `Endpoint` and one table of
//! SIDR lookups.
//!
//! This file makes and destroys IDs, takes MADs in and runs the timers. The other files of `id`
//! each add the calls for one subject.

use std::collections::VecDeque;
use std::time::Instant;

use foldhash::HashMap;
use ibcm_mad::ServiceId;
use ibcm_mad::cm::{CmMad, Message, RejectReason};
use ibcm_sidr::{LookupId, Lookups};
use ibcm_sys::{Clock, MILLISECOND, Nanos, earlier};

use crate::free_list::FreeList;
use crate::id::state::Id;
use crate::id::table::Table;
use crate::id::{
    Address, Arrival, Binding, CallError, ChannelKey, IdKey, IdKind, IdOptions, IdState,
};
use crate::{Choices, Counters, Endpoint, Link, PortId, ReadDepths, ReqParams, Transmit, Via};

/// How late a time-wait may end.
const TIME_WAIT_SLACK: Nanos = 50 * MILLISECOND;

/// All the IDs and event channels of one process.
///
/// `F` is the host's kind of failure. The owner keeps a `T` with each ID and a `C` with each
/// channel, so that it needs no tables of its own.
pub struct Manager<F, T = (), C = ()> {
    pub(crate) endpoint: Endpoint,
    pub(crate) ids: Table<Id<F, T>>,
    /// We choose the keys of these maps, so a fast hash is safe.
    pub(crate) by_lookup: HashMap<LookupId, IdKey>,
    pub(crate) listeners: HashMap<ServiceId, Vec<IdKey>>,
    pub(crate) lookups: Lookups,
    pub(crate) channels: Table<Channel<C>>,
    pub(crate) changed_channels: Vec<ChannelKey>,
    pub(crate) changed_ids: Vec<IdKey>,
    pub(crate) free_reqs: FreeList<ReqParams>,
    serial: u64,
    early_resends: bool,
}

#[derive(Default)]
pub(crate) struct Channel<C> {
    /// The serial number and the ID of each unread event, and of some that have gone since.
    pub order: VecDeque<(u64, IdKey)>,
    pub unread: usize,
    pub data: C,
}

impl<F, T: Default, C: Default> Manager<F, T, C> {
    /// A manager with no IDs.
    pub fn new(choices: Box<dyn Choices>) -> Self {
        Self {
            endpoint: Endpoint::new(choices),
            ids: Table::default(),
            by_lookup: HashMap::default(),
            listeners: HashMap::default(),
            lookups: Lookups::default(),
            channels: Table::default(),
            changed_channels: Vec::new(),
            changed_ids: Vec::new(),
            free_reqs: FreeList::default(),
            serial: 0,
            early_resends: true,
        }
    }

    /// Sets what [`IdOptions::early_resends`] starts as, for IDs made from now on.
    pub fn set_early_resends(&mut self, early: bool) {
        self.early_resends = early;
    }

    /// Makes an ID whose events go to `channel`. With none, [`take_event_of`](Self::take_event_of)
    /// gives them, and a step that resolves something has no event.
    pub fn create_id(&mut self, channel: impl Into<Option<ChannelKey>>, kind: IdKind) -> IdKey {
        let options = IdOptions { early_resends: self.early_resends, ..IdOptions::default() };
        let id = Id::new(self.next_serial(), channel.into(), kind, options);
        IdKey(self.ids.insert(id))
    }

    /// Ends whatever an ID was doing and tells its peer. No event follows, and unread ones are
    /// discarded. Returns the binding, for the host to free.
    pub fn destroy_id(&mut self, now: Instant, key: IdKey) -> Option<Binding> {
        let id = self.ids.get(key.0)?;
        if id.unread_requests > 0 || !id.events.is_empty() {
            for request in self.unread_requests(key) {
                self.destroy_id(now, request);
            }
            self.discard_events(key);
        }
        self.release_connection(now, key);
        let id = self.ids.remove(key.0)?;
        if let (IdState::Listening, Some(binding)) = (id.state, id.binding) {
            self.stop_listening(key, binding);
        }
        id.binding
    }

    /// The owner's data for an ID.
    #[inline]
    pub fn data(&mut self, key: IdKey) -> Result<&mut T, CallError> {
        Ok(&mut self.id(key)?.data)
    }

    /// The read depths that would agree with the request that an ID stands for.
    pub fn asked_depths(&self, key: IdKey) -> Option<ReadDepths> {
        self.ids.get(key.0).filter(|id| id.binding.is_none()).map(|id| id.asked_depths)
    }

    /// Every ID, in no order.
    pub fn ids(&self) -> impl Iterator<Item = IdKey> {
        self.ids.iter().map(|(key, _)| IdKey(key))
    }

    /// An ID's state, unless it has been destroyed.
    pub fn state(&self, key: IdKey) -> Option<IdState> {
        Some(self.ids.get(key.0)?.state)
    }

    /// The error for a call that an ID's state does not allow.
    pub fn refusal(&self, key: IdKey) -> CallError {
        self.ids.get(key.0).map_or(CallError::Destroyed, Id::refusal)
    }

    /// Fails unless an ID has a route or a request, and has yet to connect or accept.
    pub fn require_undecided(&self, key: IdKey) -> Result<(), CallError> {
        match self.state(key) {
            Some(IdState::RouteResolved | IdState::Requested) => Ok(()),
            _ => Err(self.refusal(key)),
        }
    }

    /// If an ID stands for a request that nobody has read yet, its listener.
    pub fn listener_of_unread(&self, key: IdKey) -> Option<IdKey> {
        self.ids.get(key.0)?.unread_request()
    }

    /// An ID's port space and kind of queue pair.
    pub fn kind(&self, key: IdKey) -> Option<IdKind> {
        Some(self.ids.get(key.0)?.kind)
    }

    /// The address and port that the host has set aside for an ID.
    pub fn binding(&self, key: IdKey) -> Option<Binding> {
        self.ids.get(key.0)?.binding
    }

    /// Takes an ID's binding away, for the host to free before the ID is destroyed.
    pub fn unbind(&mut self, key: IdKey) -> Option<Binding> {
        self.ids.get_mut(key.0)?.binding.take()
    }

    /// A number for an ID that fits a poller's token. A later ID may have the same.
    pub fn slot_of(&self, key: IdKey) -> u32 {
        key.slot()
    }

    /// The latest ID for which [`slot_of`](Self::slot_of) gave this number.
    pub fn in_slot(&self, slot: u32) -> Option<IdKey> {
        self.ids.key_at(slot).map(IdKey)
    }

    /// An ID's options, to read or change. Each takes effect at the step that uses it.
    pub fn options(&mut self, key: IdKey) -> Result<&mut IdOptions, CallError> {
        Ok(&mut self.id(key)?.options)
    }

    /// Our address and port, once bound or resolved.
    pub fn local_address(&self, key: IdKey) -> Option<Address> {
        self.ids.get(key.0)?.local
    }

    /// The peer's address and port.
    pub fn peer_address(&self, key: IdKey) -> Option<Address> {
        self.ids.get(key.0)?.peer
    }

    /// The RDMA port that an ID is tied to by now.
    pub fn port(&self, key: IdKey) -> Option<PortId> {
        self.ids.get(key.0)?.port()
    }

    /// Whether [`Event::Disconnected`](crate::id::Event::Disconnected) came because our DREQ timed
    /// out.
    pub fn disconnect_timed_out(&self, key: IdKey) -> bool {
        let connection = self.ids.get(key.0).and_then(|id| id.connection);
        connection.is_some_and(|connection| self.endpoint.disconnect_timed_out(connection))
    }

    /// The link, once the route is known.
    pub fn link(&self, key: IdKey) -> Option<&Link> {
        self.ids.get(key.0)?.link.as_ref()
    }

    /// Takes a MAD from the wire, or with `None` counts a malformed one. For a REQ or SIDR_REQ,
    /// `arrival` is the host's way back to the sender, or its reason to refuse.
    pub fn receive(
        &mut self,
        now: Instant,
        via: Via,
        mad: Option<&CmMad>,
        arrival: &Result<Arrival, RejectReason>,
    ) {
        if let Some(mad @ CmMad { message: Message::SidrRequest(_) | Message::SidrReply(_), .. }) =
            mad
        {
            self.on_lookup(now, via, mad.clone(), arrival);
            return self.follow_lookups();
        }
        if let Some(CmMad { message: Message::LoadAlternatePath(lap), .. }) = mad
            && let Ok(Arrival { alternate: Some(link), .. }) = arrival
        {
            self.note_peers_port(&via, lap, &link.path);
        }
        if let Some(incoming) = self.endpoint.receive_parsed(now, via, mad) {
            self.on_request(incoming, arrival);
        }
        self.follow_connections(now);
    }

    /// When [`handle_timers`](Self::handle_timers) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        earlier(self.endpoint.next_deadline(), self.lookups.next_deadline())
    }

    /// When to call [`handle_timers`](Self::handle_timers), as a reading of the
    /// [`clock`](Self::clock). A time-wait ends a little late, so that one wake-up ends many.
    #[inline]
    pub fn next_due(&mut self) -> Option<Nanos> {
        let lookup = self.lookups.next_deadline().map(|at| self.endpoint.clock.read(at));
        earlier(self.endpoint.next_due(TIME_WAIT_SLACK), lookup)
    }

    /// Its clock, for an owner that has timers too.
    #[inline]
    pub fn clock(&mut self) -> &mut Clock {
        &mut self.endpoint.clock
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
        self.transmits().pop_front()
    }

    /// All the MADs to send, for an owner that takes them at once.
    #[inline]
    pub fn transmits(&mut self) -> &mut VecDeque<Transmit> {
        while let Some(transmit) = self.lookups.poll_transmit() {
            self.endpoint.transmits.push_back(transmit);
        }
        &mut self.endpoint.transmits
    }

    /// What has been sent, received and dropped.
    pub fn counters(&self) -> Counters {
        self.endpoint.counters() + self.lookups.counters()
    }

    /// Whether an ID's connection has ended with the peer's DREP.
    pub fn disconnect_was_answered(&self, key: IdKey) -> bool {
        let connection = self.ids.get(key.0).and_then(|id| id.connection);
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

    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// The IDs that `is_wanted` picks, oldest first. It looks at every ID.
    pub(crate) fn ids_where(&self, is_wanted: impl Fn(&Id<F, T>) -> bool) -> Vec<IdKey> {
        let wanted = self.ids.iter().filter(|(_, id)| is_wanted(id));
        let mut wanted: Vec<_> = wanted.map(|(key, id)| (id.serial, IdKey(key))).collect();
        wanted.sort();
        wanted.into_iter().map(|(_, key)| key).collect()
    }

    #[inline]
    pub(crate) fn id(&mut self, key: IdKey) -> Result<&mut Id<F, T>, CallError> {
        self.ids.get_mut(key.0).ok_or(CallError::Destroyed)
    }

    pub(crate) fn in_state(
        &mut self,
        key: IdKey,
        wanted: IdState,
    ) -> Result<&mut Id<F, T>, CallError> {
        let id = self.id(key)?;
        if id.state == wanted { Ok(id) } else { Err(id.refusal()) }
    }

    #[inline]
    pub(crate) fn release_connection(&mut self, now: Instant, key: IdKey) {
        let Some(id) = self.ids.get_mut(key.0) else { return };
        if let Some(lookup) = id.lookup.take() {
            self.by_lookup.remove(&lookup);
            self.lookups.release(now, lookup);
        }
        if let Some(connection) = id.connection.take() {
            self.endpoint.release(now, connection);
        }
        self.leave_backlog(key);
    }
}
