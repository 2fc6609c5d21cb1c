//! Registers clients, and cleans up after those that have died.
//!
//! A client with no connection is absent, as all are just after a restart. An absent client keeps
//! its resources. It counts as dead only when the lock on its file in the claims folder is free.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ibcm_cm_core::PortId;
use rand::seq::IteratorRandom;
use rustix::net::{AddressFamily, SocketType, socketpair};

use super::Server;
use super::client_state::ClientState;
use super::conn::{ConnKey, Stage, Violation};
use super::journal::{Identity, Key, Value};
use crate::leases::Leases;
use crate::protocol::{
    DEFAULT_TOS, FromBroker, LATER_PORTS, LEASES, OWN_VERSION_ONLY, SlotToken, VERSIONS, encode,
};
use crate::{Slot, socket};

/// The first and the longest pause between checks of an absent client. The first is short, because
/// a dying process closes its socket and its lock at slightly different times.
const LIVENESS_PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(200)];

/// The limit on a client's name, which every row of the status repeats.
const LONGEST_NAME: usize = 32;

impl Server {
    /// Handles `Enter`: gives the client a slot, and sends the welcome with its descriptors.
    pub(super) fn enter(
        &mut self,
        key: ConnKey,
        name: String,
        mut ports: Vec<PortId>,
        slot_token: Option<SlotToken>,
    ) -> Result<(), Violation> {
        let follows_ports = ports.contains(&LATER_PORTS);
        let versions = [VERSIONS, OWN_VERSION_ONLY].map(|marker| ports.contains(&marker));
        let default_tos = self.default_tos.filter(|_| ports.contains(&DEFAULT_TOS));
        // If the table cannot be created, the client makes a call for each bind.
        let (leases, table) =
            ports.contains(&LEASES).then(Leases::create).and_then(Result::ok).unzip();
        ports.retain(|port| self.ports.contains_key(port));
        if ports.is_empty() {
            return Err("none of its ports is served".into());
        }
        let (pid, uid) = (self.conns[&key].pid, self.conns[&key].uid);
        let slot_token = self.slot_token_for(uid, slot_token)?;
        let SlotToken { slot, token } = slot_token;
        let short = |cause: std::io::Error| format!("the broker is short of resources: {cause}");
        let (replies, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, socket::FLAGS, None)
                .map_err(|cause| short(cause.into()))?;
        let is_new = !self.clients.contains_key(&slot);
        let lock = is_new.then(|| self.journal.liveness_lock(slot)).transpose().map_err(short)?;

        if is_new {
            self.router.give_up_cleanup(slot);
        }
        self.router.set_user(slot, uid);
        let name = name.chars().take(LONGEST_NAME).collect();
        let identity = Identity { pid, uid, name, token, ports };
        self.journal.set(Key::Client(slot), Some(&Value::Client(identity.clone())));
        let client = self.clients.entry(slot).or_default();
        (client.identity, client.follows_ports, client.leases) = (identity, follows_ports, leases);
        [client.knows_versions, client.has_own_version_only] = versions;
        client.services.values_mut().flatten().for_each(|bound| bound.is_confirmed = false);
        client.groups.values_mut().for_each(|joined| joined.is_confirmed = false);
        // The client has given up waiting on its earlier connection.
        if let Some((old, _)) = client.sockets.replace((key, replies)) {
            self.close_conn(old);
        }
        self.conns.entry(key).and_modify(|conn| conn.stage = Stage::Entered(slot));
        self.flush();

        let passed =
            [table.as_ref().map(AsFd::as_fd), Some(theirs.as_fd()), lock.as_ref().map(AsFd::as_fd)];
        let passed: Vec<_> = passed.into_iter().flatten().collect();
        let welcome: FromBroker = match table {
            Some(_) => FromBroker::WelcomeWithLeases(slot_token),
            None => FromBroker::Welcome(slot_token),
        };
        self.announce_reach(slot);
        if let Some(tos) = default_tos {
            self.send_on(key, &FromBroker::DefaultTos(tos));
        }
        let _ = socket::send_with(&self.conns[&key].socket, &encode(&welcome), &passed);
        // A port may have come since its greeting.
        self.announce_ports(slot);
        for ids in self.router.recorded(slot) {
            self.send_on(key, &FromBroker::Recorded(ids));
        }
        self.end_connections_in_doubt(slot);
        tracing::debug!("process {pid} of user {uid} has entered");
        Ok(())
    }

    /// Picks a slot for a new client, or checks the token of a returning one. An unknown token is
    /// accepted if its slot is unused, because the last broker's journal may have been deleted.
    fn slot_token_for(&self, uid: u32, shown: Option<SlotToken>) -> Result<SlotToken, Violation> {
        let slots = (1..=Slot::LAST.0).map(Slot).filter(|slot| !self.clients.contains_key(slot));
        let owned = self.clients.values().filter(|client| client.identity.uid == uid).count();
        let has_room = uid == 0 || owned < usize::from(Slot::LAST.0 / 2);
        let Some(slot_token) = shown else {
            // If no slot is unused, a dead client's slot is taken before its cleanup has ended.
            let unused = slots.clone().filter(|&slot| self.router.count_of(slot) == 0);
            let emptiest = || slots.min_by_key(|&slot| self.router.count_of(slot));
            let slot = unused.choose(&mut rand::rng()).or_else(emptiest).filter(|_| has_room);
            let slot = slot
                .ok_or("the broker, or this user's share of it, has no room for another client")?;
            return Ok(SlotToken { slot, token: rand::random() });
        };
        // Only the token is compared, not the user: a daemon may have given up root since it
        // entered.
        let is_its_own = |client: &ClientState| client.identity.token == slot_token.token;
        let is_unused = slots.into_iter().any(|slot| slot == slot_token.slot)
            && self.router.count_of(slot_token.slot) == 0;
        let is_good =
            self.clients.get(&slot_token.slot).map_or_else(|| has_room && is_unused, is_its_own);
        is_good.then_some(slot_token).ok_or_else(|| "its place has been given up".into())
    }

    /// Notes that a client has no connection, and reaps it at once if it has died.
    pub(super) fn mark_absent(&mut self, slot: Slot) {
        self.clients.entry(slot).and_modify(|client| client.sockets = None);
        if self.journal.lives(slot) {
            self.liveness_check = Some((Instant::now() + LIVENESS_PAUSES[0], LIVENESS_PAUSES[0]));
        } else {
            self.reap_client(slot);
        }
    }

    pub(super) fn check_liveness_if_due(&mut self) {
        if let Some((_, pause)) = self.liveness_check.take_if(|(due, _)| *due <= Instant::now()) {
            let pause = (2 * pause).min(LIVENESS_PAUSES[1]);
            self.liveness_check = self.check_liveness().then(|| (Instant::now() + pause, pause));
        }
    }

    /// Reaps the absent clients that have died, and says whether any other is absent.
    pub(super) fn check_liveness(&mut self) -> bool {
        let absent = self.clients.iter().filter(|(_, client)| client.sockets.is_none());
        let (living, dead): (Vec<Slot>, _) =
            absent.map(|(&slot, _)| slot).partition(|&slot| self.journal.lives(slot));
        dead.into_iter().for_each(|slot| self.reap_client(slot));
        !living.is_empty()
    }

    /// Frees a client's ports, leaves its groups and tells its peers.
    pub(super) fn reap_client(&mut self, slot: Slot) {
        self.drop_resources(slot, true);
        if let Some(client) = self.clients.remove(&slot) {
            tracing::debug!("process {} has gone", client.identity.pid);
            for (key, _) in self.requesters.extract_if(|_, (owner, _)| *owner == slot) {
                self.abandoned.insert(key, client.identity.uid);
                *self.abandoned_by.entry(client.identity.uid).or_default() += 1;
            }
        }
        self.journal.set(Key::Client(slot), None);
        self.journal.remove_liveness_lock(slot);
        self.router.clean_up(self.now, slot);
    }

    /// Frees a client's bindings and groups: all of them, or only the unconfirmed ones.
    pub(super) fn drop_resources(&mut self, slot: Slot, all: bool) {
        let Some(client) = self.clients.get(&slot) else { return };
        let bindings =
            client.services.values().flatten().filter(|bound| all || !bound.is_confirmed);
        let bindings: Vec<_> = bindings.map(|bound| bound.binding).collect();
        let groups = client.groups.iter().filter(|(_, joined)| all || !joined.is_confirmed);
        let groups: Vec<_> = groups.map(|(&name, _)| name).collect();
        bindings.iter().for_each(|binding| self.release(slot, binding));
        groups.into_iter().for_each(|(id, group)| self.leave(slot, id, group));
    }

    /// The client in a slot. It panics if the slot has none.
    pub(super) fn client(&mut self, slot: Slot) -> &mut ClientState {
        self.clients.get_mut(&slot).expect("it has entered")
    }

    pub(super) fn send_to_client(&mut self, slot: Slot, message: &FromBroker<&[u8]>) {
        if let Some(key) = self.clients.get(&slot).and_then(ClientState::conn) {
            self.send_on(key, message);
        }
    }
}
