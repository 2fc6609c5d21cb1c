//! Joins and leaves multicast groups for clients, through the `LocalHost`.
//!
//! Each membership is in the journal, so that a restarted broker can join again, or leave on behalf
//! of a client that has died.

use std::task::Poll;
use std::time::Duration;

use ibcm_cm_core::id::{Address, IdKey};
use ibcm_host::JoinRequest;
use ibcm_mcast::Group;

use super::Server;
use super::bindings::not_its_port;
use super::client_state::Joined;
use super::journal::{Key, Value};
use super::quotas::GROUPS;
use crate::Slot;
use crate::protocol::{FromBroker, WireError};

const REJOIN_TIMEOUT: Duration = Duration::from_secs(60);

impl Server {
    pub(super) fn join(
        &mut self,
        slot: Slot,
        id: IdKey,
        request: JoinRequest,
        timeout: Duration,
        since: Duration,
    ) -> Result<Poll<Group>, WireError> {
        self.leave(slot, id, request.group);
        let client = self.client(slot);
        if !client.identity.ports.contains(&request.port) {
            return Err(not_its_port(request.local));
        }
        GROUPS.room(&self.clients, slot, |it| it.groups.len())?;
        let key = IdKey::from(self.next_number());
        // The journal comes first. If the broker dies during the join, the next one can still leave
        // the group at the SA.
        self.journal.set(Key::Group(slot, id, request.group), Some(&Value::Group(request, since)));
        self.flush();
        let answer = self.host.join(key, &request, timeout).inspect_err(|_| {
            self.journal.set(Key::Group(slot, id, request.group), None);
        })?;
        let group = if let Poll::Ready(group) = answer { Some(group) } else { None };
        self.requesters.insert(key, (slot, id));
        let joined = Joined { key, request, group, since, is_confirmed: true };
        self.group_count += 1;
        self.client(slot).groups.insert((id, request.group), joined);
        Ok(answer)
    }

    pub(super) fn rejoin(&mut self, slot: Slot, id: IdKey, request: JoinRequest, since: Duration) {
        if let Err(error) = self.join(slot, id, request, REJOIN_TIMEOUT, since) {
            self.journal.set(Key::Group(slot, id, request.group), None);
            self.send_to_client(slot, &FromBroker::Group(id, request.group, Err(error)));
        }
    }

    pub(super) fn confirm_group(&mut self, slot: Slot, id: IdKey, request: JoinRequest) {
        match self.client(slot).groups.get_mut(&(id, request.group)) {
            Some(joined) => joined.is_confirmed = true,
            None => self.rejoin(slot, id, request, self.now),
        }
        // The group may have moved, or the first answer may have been lost. The client ignores this
        // message if it is no news.
        if let Some(group) =
            self.client(slot).groups.get(&(id, request.group)).and_then(|it| it.group)
        {
            self.send_to_client(slot, &FromBroker::Group(id, request.group, Ok(group)));
        }
    }

    pub(super) fn leave(&mut self, slot: Slot, id: IdKey, group: Address) {
        if let Some(joined) = self.client(slot).groups.remove(&(id, group)) {
            self.group_count -= 1;
            self.requesters.remove(&joined.key);
            self.host.leave(joined.key, group);
            self.journal.set(Key::Group(slot, id, group), None);
        }
    }
}
