//! Routes MADs between the wire and the clients, and keeps a [`Record`] of each connection.
//!
//! The server passes received MADs to [`Router::incoming`] and clients' MADs to
//! [`Router::outgoing`]. The state machines are in the clients: the router only follows the MADs,
//! and answers by itself where there is no listener or the client has died.
//!
//! It does no I/O and reads no clock; times count from any fixed moment that outlasts a restart.
//! After each call, store [`Router::poll_change`], and only then act on
//! [`Router::poll_output`]: a record must be safe before its REQ or REP leaves.

mod cleanup;
mod incoming;
mod lookups;
mod outgoing;
mod record;
mod table;
mod versions;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use foldhash::HashMap;
use ibcm_cm_core::id::{Arrival, Binding};
use ibcm_cm_core::{ClosedRequests, CommIds, Transmit, Via};
use ibcm_mad::cm::{self, AdditionalInfo, CmMad, Message, RejectReason};
use ibcm_mad::{CommId, ServiceId};
use lookups::GivenLookups;
pub use outgoing::ForeignId;
pub use record::Record;
pub use table::RecordKey;
use table::Table;

use crate::Slot;

/// The most connections and requests on record for one client.
pub const MAX_RECORDS: usize = 131_072;
/// The most for all clients of a user other than root, dead ones included.
const MAX_RECORDS_PER_USER: usize = 2 * MAX_RECORDS;

/// An action that the server must carry out for the router.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "most are the large ones, and none is kept")]
pub enum Output {
    /// Send this MAD on the wire.
    Send(Transmit),
    /// Give this MAD to a client.
    Deliver(Slot, Via, Vec<u8>, Result<Arrival, RejectReason>),
    /// Give a client a DREP, on which the record of its connection was dropped.
    DeliverLast(Slot, Via, Vec<u8>),
    /// Tell a client that this connection is stale.
    Stale(Slot, CommId),
    /// Count a drop, for this cause.
    Dropped(&'static str),
    /// Count a resend.
    Resent,
    /// Count a handshake: whether we began it, and how long it took.
    Established(bool, Duration),
}

/// Whether a client can be given a MAD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Availability {
    /// The client is connected and keeps up.
    Ready,
    /// The client lives, but is absent or has too many unread MADs. The MAD is dropped with this
    /// cause, and the peer will send it again.
    NotNow(&'static str),
    /// The slot has no live client.
    Nobody,
}

/// The records of all clients' connections, and their listeners.
#[derive(Default)]
pub struct Router {
    table: Table,
    listeners: HashMap<ServiceId, Vec<(Slot, Binding)>>,
    /// When to resend the DREQ of a client that has died, and how often that may still be done.
    cleanup: BTreeSet<(Duration, RecordKey, u8)>,
    /// When each request in our own class version gets an MRA, if it has no answer by then.
    mras: VecDeque<(Duration, RecordKey)>,
    /// The REQs that the router has rejected itself, so that their duplicates get the same REJ.
    /// Clients remember the ones that they reject.
    refused: ClosedRequests,
    lookups: GivenLookups,
    /// The user of each slot's latest client.
    users: HashMap<Slot, u32>,
    outputs: VecDeque<Output>,
}

impl Router {
    /// Takes a record that an earlier broker has stored, and its class version.
    pub fn restore(&mut self, key: RecordKey, record: Record, class_version: u8) {
        self.table.put(key, Record { class_version, ..record });
    }

    /// The next change for the journal: a record to store, or `None` for one to erase.
    pub fn poll_change(&mut self) -> Option<(RecordKey, Option<&Record>)> {
        self.table.changed.pop_front().map(|key| (key, self.table.get(key)))
    }

    /// The next thing to do.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// Gives a client the requests for a binding.
    pub fn listen(&mut self, owner: Slot, binding: Binding) {
        self.listeners.entry(binding.service_id).or_default().push((owner, binding));
    }

    /// Stops giving a client the requests for a binding.
    pub fn stop_listening(&mut self, owner: Slot, binding: &Binding) {
        let Some(listeners) = self.listeners.get_mut(&binding.service_id) else { return };
        listeners.retain(|listener| *listener != (owner, *binding));
        if listeners.is_empty() {
            self.listeners.remove(&binding.service_id);
        }
    }

    /// Takes a client's report that one of its connections or requests is over.
    pub fn forget(&mut self, owner: Slot, ids: CommIds) {
        let by_ours = ids.ours.and_then(|id| self.table.with_our_id(id));
        let by_theirs = ids.theirs.and_then(|(origin, _, id)| self.table.at(origin, id));
        let found = by_ours.or(by_theirs.filter(|(_, record)| record.ours.is_none()));
        let Some((key, record)) = found.filter(|(_, record)| record.owner == owner) else { return };
        // The client has dropped one copy of the REQ, but may still accept a later copy.
        if ids.ours.is_none() && record.copies > 1 {
            self.table.change(key, |record| record.copies -= 1);
        } else {
            self.table.remove(key);
        }
    }

    /// Lists the records of a client that has reconnected, so that it can [`forget`](Self::forget)
    /// the connections that ended meanwhile.
    pub fn recorded(&mut self, owner: Slot) -> Vec<CommIds> {
        // Any copies of a REQ that the client had not read were lost with the old socket.
        for key in self.table.keys_of(owner) {
            self.table.change(key, |record| record.copies = 1);
        }
        self.records_of(owner).map(Record::comm_ids).collect()
    }

    /// A client's records, oldest first.
    pub fn records_of(&self, owner: Slot) -> impl Iterator<Item = &Record> {
        self.table.keys_of(owner).into_iter().filter_map(|key| self.table.get(key))
    }

    /// The slots that have records.
    pub fn owners(&self) -> impl Iterator<Item = Slot> {
        self.table.owners()
    }

    /// Says whose a slot's records are, for the user's quota.
    pub fn set_user(&mut self, slot: Slot, uid: u32) {
        self.users.insert(slot, uid);
    }

    /// How many records a slot has.
    pub fn count_of(&self, owner: Slot) -> usize {
        self.table.count_of(owner)
    }

    fn has_room(&self, owner: Slot) -> bool {
        let of_user = |uid: u32| {
            let slots = self.users.iter().filter(move |&(_, &user)| user == uid);
            slots.map(|(&slot, _)| self.count_of(slot)).sum::<usize>()
        };
        let may_be_over = |&&uid: &&u32| uid != 0 && self.table.len() >= MAX_RECORDS_PER_USER;
        let user = self.users.get(&owner).filter(may_be_over);
        self.count_of(owner) < MAX_RECORDS
            && user.is_none_or(|&uid| of_user(uid) < MAX_RECORDS_PER_USER)
    }

    /// How many records there are.
    pub fn record_count(&self) -> usize {
        self.table.len()
    }

    /// Whether anyone listens for a service.
    pub fn has_listener(&self, service: ServiceId) -> bool {
        self.listeners.contains_key(&service)
    }

    /// How many listeners there are.
    pub fn listener_count(&self) -> usize {
        self.listeners.values().map(Vec::len).sum()
    }

    /// Whether all records are gone, with their index entries and DREQ timers.
    pub fn holds_no_record(&self) -> bool {
        self.table.is_empty() && self.cleanup.is_empty()
    }

    fn send(&mut self, via: Via, (class_version, transaction_id): (u8, u64), message: Message) {
        let mad = CmMad { class_version, transaction_id, message };
        self.outputs.push_back(Output::Send(Transmit { via, mad }));
    }

    fn count_drop(&mut self, cause: &'static str) {
        self.outputs.push_back(Output::Dropped(cause));
    }
}

fn lookup_refusal(request: &cm::SidrRequest, status: cm::SidrStatus) -> Message {
    Message::SidrReply(cm::SidrReply {
        request_id: request.request_id,
        status,
        ece: cm::Ece::default(),
        qpn: ibcm_mad::Qpn(0),
        service_id: request.service_id,
        qkey: 0,
        info: AdditionalInfo::EMPTY,
        private_data: [0; 136],
    })
}
