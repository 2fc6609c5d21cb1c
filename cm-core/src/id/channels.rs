//! Event channels. An event is held by its ID; a channel holds only whose turn it is.

use std::collections::{BTreeMap, VecDeque};

use crate::id::{CallError, Event, IdKey, Manager};

/// Names an event channel. No two ever have the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChannelKey(u64);

pub(crate) type Turns = BTreeMap<u64, IdKey>;

impl<F> Manager<F> {
    /// Makes a channel. It takes no room while no event waits on it, so it needs no destroying.
    pub fn create_channel(&mut self) -> ChannelKey {
        ChannelKey(self.next_number())
    }

    /// Whether an event waits.
    pub fn has_event(&self, channel: ChannelKey) -> bool {
        self.channels.contains_key(&channel)
    }

    /// The next channel for which [`has_event`](Self::has_event) may have changed.
    pub fn poll_changed_channel(&mut self) -> Option<ChannelKey> {
        self.changed_channels.pop()
    }

    /// Takes the oldest event of a channel.
    pub fn take_event(&mut self, channel: ChannelKey) -> Option<(IdKey, Event<F>)> {
        let key = *self.channels.get(&channel)?.first_key_value()?.1;
        let (turn, event) = self.ids.get_mut(&key)?.events.pop_front()?;
        self.dequeue(channel, turn);
        self.leave_backlog(key, &event);
        Some((key, event))
    }

    /// The oldest event of a channel, which stays there.
    pub fn next_event(&self, channel: ChannelKey) -> Option<(IdKey, &Event<F>)> {
        let key = *self.channels.get(&channel)?.first_key_value()?.1;
        Some((key, &self.ids.get(&key)?.events.front()?.1))
    }

    /// Moves an ID to another channel, with its unread events and a listener's unread requests.
    pub fn migrate(&mut self, key: IdKey, to: ChannelKey) -> Result<(), CallError> {
        let id = self.id(key)?;
        let from = std::mem::replace(&mut id.channel, to);
        let turns: Vec<u64> = id.events.iter().map(|&(turn, _)| turn).collect();
        let requests = id.unread_requests.clone();
        for turn in turns {
            self.dequeue(from, turn);
            self.enqueue(to, turn, key);
        }
        requests.into_iter().try_for_each(|request| self.migrate(request, to))
    }

    pub(crate) fn report(&mut self, key: IdKey, event: Event<F>) {
        let turn = self.next_number();
        let Ok(id) = self.id(key) else { return };
        id.events.push_back((turn, event));
        let channel = id.channel;
        self.enqueue(channel, turn, key);
    }

    pub(crate) fn discard_events(&mut self, key: IdKey) {
        let Ok(id) = self.id(key) else { return };
        let channel = id.channel;
        for (turn, event) in std::mem::take(&mut id.events) {
            self.dequeue(channel, turn);
            self.leave_backlog(key, &event);
        }
    }

    fn leave_backlog(&mut self, key: IdKey, event: &Event<F>) {
        if let Event::ConnectRequest { listener, .. } = event {
            self.ids.get_mut(listener).map(|listener| listener.unread_requests.remove(&key));
        }
    }

    pub(crate) fn discard_events_if(&mut self, key: IdKey, is_void: impl Fn(&Event<F>) -> bool) {
        let Ok(id) = self.id(key) else { return };
        let (void, kept): (VecDeque<_>, _) =
            id.events.drain(..).partition(|(_, event)| is_void(event));
        let channel = id.channel;
        id.events = kept;
        void.into_iter().for_each(|(turn, _)| self.dequeue(channel, turn));
    }

    fn enqueue(&mut self, channel: ChannelKey, turn: u64, key: IdKey) {
        self.channels.entry(channel).or_default().insert(turn, key);
        self.changed_channels.push(channel);
    }

    fn dequeue(&mut self, channel: ChannelKey, turn: u64) {
        let Some(turns) = self.channels.get_mut(&channel) else { return };
        turns.remove(&turn);
        if turns.is_empty() {
            self.channels.remove(&channel);
            self.changed_channels.push(channel);
        }
    }
}
