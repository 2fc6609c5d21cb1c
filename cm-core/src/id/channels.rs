//! Event channels, and the events that have not been read.
//!
//! An ID holds its own events. Its channel, if it has one, holds only their order, as serial
//! numbers. Discarding an event leaves a stale entry in that order, which `take_event` skips.

use super::event::Event;
use super::manager::{Channel, Manager};
use super::state::CallError;
use super::table::{ChannelKey, IdKey};

/// How many stale entries a channel's order may have, beyond one for each event.
const SLACK: usize = 64;

impl<F, T: Default, C: Default> Manager<F, T, C> {
    /// Makes a channel.
    pub fn create_channel(&mut self) -> ChannelKey {
        ChannelKey(self.channels.insert(Box::default()))
    }

    /// Ends a channel. Its IDs go on, and nobody reads their events until they migrate.
    pub fn destroy_channel(&mut self, channel: ChannelKey) -> Option<C> {
        Some(self.channels.remove(channel.0)?.data)
    }

    /// How many events wait on a channel, and its owner's data.
    #[inline]
    pub fn channel(&mut self, channel: ChannelKey) -> Option<(usize, &mut C)> {
        self.channels.get_mut(channel.0).map(|Channel { unread, data, .. }| (*unread, data))
    }

    /// Every channel, in no order.
    pub fn channels(&self) -> impl Iterator<Item = ChannelKey> {
        self.channels.iter().map(|(key, _)| ChannelKey(key))
    }

    /// Whether an event waits.
    pub fn has_event(&self, channel: ChannelKey) -> bool {
        self.channels.get(channel.0).is_some_and(|channel| channel.unread > 0)
    }

    /// The next channel that has got an event, or lost its last one.
    #[inline]
    pub fn poll_changed_channel(&mut self) -> Option<ChannelKey> {
        self.changed_channels.pop()
    }

    /// The next ID with no channel that has got an event.
    #[inline]
    pub fn poll_changed_id(&mut self) -> Option<IdKey> {
        self.changed_ids.pop()
    }

    /// Takes the oldest event of a channel.
    pub fn take_event(&mut self, channel: ChannelKey) -> Option<(IdKey, Event<F>)> {
        loop {
            let (serial, key) = self.channels.get_mut(channel.0)?.order.pop_front()?;
            let oldest = self.ids.get(key.0).and_then(|id| id.events.first());
            if oldest.is_some_and(|&(own, _)| own == serial) {
                return Some((key, self.take_event_of(key)?));
            }
        }
    }

    /// Takes the oldest event of an ID.
    #[inline]
    pub fn take_event_of(&mut self, key: IdKey) -> Option<Event<F>> {
        let id = self.ids.get_mut(key.0).filter(|id| !id.events.is_empty())?;
        let oldest = if id.events.len() == 1 { id.events.pop()? } else { id.events.remove(0) };
        let ((_, event), channel) = (oldest, id.channel);
        if channel.is_some() {
            self.subtract_unread(channel, 1);
        }
        if let Event::ConnectRequest { listener, .. } = event
            && let Some(listener) = self.ids.get_mut(listener.0)
        {
            listener.unread_requests -= 1;
        }
        Some(event)
    }

    /// Moves an ID to the end of another channel, or off any, with its unread events and a
    /// listener's unread requests.
    pub fn migrate(
        &mut self,
        key: IdKey,
        to: impl Into<Option<ChannelKey>>,
    ) -> Result<(), CallError> {
        let (id, to) = (self.id(key)?, to.into());
        if id.channel == to {
            return Ok(());
        }
        let from = std::mem::replace(&mut id.channel, to);
        let events = std::mem::take(&mut id.events);
        self.subtract_unread(from, events.len());
        events.into_iter().for_each(|(_, event)| self.report(key, event));
        self.unread_requests(key).into_iter().try_for_each(|request| self.migrate(request, to))
    }

    /// Makes [`poll_changed_id`](Self::poll_changed_id) return an ID again, if it has an unread
    /// event.
    pub fn mark_changed(&mut self, key: IdKey) {
        if self.ids.get(key.0).is_some_and(|id| !id.events.is_empty()) {
            self.changed_ids.push(key);
        }
    }

    /// The IDs of a listener's unread requests, oldest first.
    pub(crate) fn unread_requests(&self, listener: IdKey) -> Vec<IdKey> {
        if self.ids.get(listener.0).is_none_or(|id| id.unread_requests == 0) {
            return Vec::new();
        }
        self.ids_where(|id| id.unread_request() == Some(listener))
    }

    /// Queues an event for an ID, and marks the ID or its channel as changed.
    pub(crate) fn report(&mut self, key: IdKey, event: Event<F>) {
        let serial = self.next_serial();
        let Some(id) = self.ids.get_mut(key.0) else { return };
        let Some(channel) = id.channel else {
            id.events.push((serial, event));
            return self.changed_ids.push(key);
        };
        id.events.push((serial, event));
        if let Some(Channel { order, unread, .. }) = self.channels.get_mut(channel.0) {
            order.push_back((serial, key));
            *unread += 1;
            self.changed_channels.push(channel);
        }
    }

    /// Queues an event that the owner has made up, behind the ID's other events.
    pub fn post_event(&mut self, key: IdKey, kind: u32, status: i32, argument: u64) {
        self.report(key, Event::Posted(kind, status, argument));
    }

    pub(crate) fn discard_events(&mut self, key: IdKey) {
        while self.take_event_of(key).is_some() {}
    }

    /// Discards the unread events that `should_discard` picks. It must not pick a `ConnectRequest`,
    /// as the listener's count of those is not updated.
    pub(crate) fn discard_events_if(
        &mut self,
        key: IdKey,
        should_discard: impl Fn(&Event<F>) -> bool,
    ) {
        let Ok(id) = self.id(key) else { return };
        let (before, channel) = (id.events.len(), id.channel);
        id.events.retain(|(_, event)| !should_discard(event));
        let discarded = before - id.events.len();
        self.subtract_unread(channel, discarded);
    }

    /// Notes that some events have left a channel. Their entries in its order become stale.
    fn subtract_unread(&mut self, channel: Option<ChannelKey>, count: usize) {
        let Some(key) = channel.filter(|_| count > 0) else { return };
        let Some(Channel { order, unread, .. }) = self.channels.get_mut(key.0) else { return };
        *unread -= count;
        if *unread == 0 {
            order.clear();
            self.changed_channels.push(key);
        } else if order.len() > 2 * *unread + SLACK {
            let events = |key: &IdKey| self.ids.get(key.0).into_iter().flat_map(|id| &id.events);
            order.retain(|(serial, key)| events(key).any(|(own, _)| own == serial));
        }
    }
}
