//! The clients: entering, going missing and dying.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ibcm_cm_core::PortId;
use ibcm_cm_core::id::{Address, IdKey};
use ibcm_mad::{Pkey, ServiceId};
use rand::seq::IteratorRandom;
use rustix::net::{AddressFamily, SocketType, socketpair};

use super::Server;
use super::claims::{Bound, Identity, Key, Value};
use super::holdings::Joined;
use super::lines::{LineKey, Offence, Stage};
use crate::leases::Leases;
use crate::protocol::{FromBroker, LATER_PORTS, LEASES, Ticket, encode};
use crate::{Slot, socket};

/// A dying process closes its socket a moment before or after its lock.
const ROLL_CALL_PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(200)];

/// Each row of the status repeats it. Linux's are of 15 bytes.
const LONGEST_NAME: usize = 32;

pub(super) struct Member {
    pub identity: Identity,
    /// Its line and its socket for replies, unless it is absent.
    pub reach: Option<(LineKey, OwnedFd)>,
    /// Whether it has asked for `LATER_PORTS`. To another, a second `About` is garbage.
    pub follows_ports: bool,
    /// If it has asked for `LEASES`.
    pub leases: Option<Leases>,
    pub services: HashMap<ServiceId, Vec<Bound>>,
    pub binding_count: usize,
    pub groups: HashMap<(IdKey, Address), Joined>,
    pub open_questions: usize,
    /// When its questions for each partition's broadcast group run out of time.
    pub broadcast_deadlines: HashMap<(PortId, Option<Pkey>), Instant>,
}

impl Member {
    pub fn new(identity: Identity) -> Self {
        Self {
            identity,
            reach: None,
            follows_ports: false,
            leases: None,
            services: HashMap::default(),
            binding_count: 0,
            groups: HashMap::default(),
            open_questions: 0,
            broadcast_deadlines: HashMap::default(),
        }
    }

    pub fn line(&self) -> Option<LineKey> {
        self.reach.as_ref().map(|&(key, _)| key)
    }
}

impl Server {
    pub(super) fn enter(
        &mut self,
        key: LineKey,
        name: String,
        mut ports: Vec<PortId>,
        ticket: Option<Ticket>,
    ) -> Result<(), Offence> {
        let follows_ports = ports.contains(&LATER_PORTS);
        // Without the table, each of its binds is a call.
        let (leases, table) =
            ports.contains(&LEASES).then(Leases::create).and_then(Result::ok).unzip();
        ports.retain(|port| self.ports.contains_key(port));
        if ports.is_empty() {
            return Err("none of its ports is served".into());
        }
        let (pid, uid) = (self.lines[&key].pid, self.lines[&key].uid);
        let ticket = self.ticket_for(uid, ticket)?;
        let Ticket { slot, token } = ticket;
        let short = |cause: std::io::Error| format!("the broker is short of resources: {cause}");
        let (replies, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, socket::FLAGS, None)
                .map_err(|cause| short(cause.into()))?;
        let is_new = !self.members.contains_key(&slot);
        let sign = is_new.then(|| self.claims.sign_of_life(slot)).transpose().map_err(short)?;

        let name = name.chars().take(LONGEST_NAME).collect();
        let identity = Identity { pid, uid, name, token, ports };
        self.claims.set(Key::Client(slot), Some(&Value::Client(identity.clone())));
        let member = self.members.entry(slot).or_insert_with(|| Member::new(identity.clone()));
        (member.identity, member.follows_ports, member.leases) = (identity, follows_ports, leases);
        member.services.values_mut().flatten().for_each(|bound| bound.is_confirmed = false);
        member.groups.values_mut().for_each(|joined| joined.is_confirmed = false);
        // It gave up waiting on that one.
        member.reach.replace((key, replies)).map(|(old, _)| self.close_line(old));
        self.lines.entry(key).and_modify(|line| line.stage = Stage::Entered(slot));
        self.pass_on();

        let passed =
            [table.as_ref().map(AsFd::as_fd), Some(theirs.as_fd()), sign.as_ref().map(AsFd::as_fd)];
        let passed: Vec<_> = passed.into_iter().flatten().collect();
        let welcome: FromBroker = match table {
            Some(_) => FromBroker::WelcomeWithLeases(ticket),
            None => FromBroker::Welcome(ticket),
        };
        let _a_closed_line_shows_next =
            socket::send_with(&self.lines[&key].socket, &encode(&welcome), &passed);
        // A port may have come since its greeting.
        self.tell_of_ports(slot);
        for names in self.switchboard.recorded(slot) {
            self.say(key, &FromBroker::Recorded(names));
        }
        tracing::debug!("process {pid} of user {uid} has entered");
        Ok(())
    }

    /// A ticket of which we know nothing is from a broker whose claims were deleted.
    fn ticket_for(&self, uid: u32, shown: Option<Ticket>) -> Result<Ticket, Offence> {
        let is_free = |slot: &Slot| {
            !self.members.contains_key(slot) && self.switchboard.records_of(*slot).next().is_none()
        };
        let mut slots = (1..=Slot::LAST.0).map(Slot).filter(is_free);
        let owned = self.members.values().filter(|member| member.identity.uid == uid).count();
        let has_room = uid == 0 || owned < usize::from(Slot::LAST.0 / 2);
        let Some(ticket) = shown else {
            let slot = slots.choose(&mut rand::rng()).filter(|_| has_room);
            let slot = slot
                .ok_or("the broker, or this user's share of it, has no room for another client")?;
            return Ok(Ticket { slot, token: rand::random() });
        };
        // A daemon may have given up root since it entered.
        let is_its_own = |member: &Member| member.identity.token == ticket.token;
        let is_good = self
            .members
            .get(&ticket.slot)
            .map_or_else(|| has_room && slots.any(|slot| slot == ticket.slot), is_its_own);
        is_good.then_some(ticket).ok_or_else(|| "its place has been given up".into())
    }

    /// For a client that has no line. It keeps all that it has, for as long as it lives.
    pub(super) fn miss(&mut self, slot: Slot) {
        self.members.entry(slot).and_modify(|member| member.reach = None);
        if self.claims.lives(slot) {
            self.roll_call = Some((Instant::now() + ROLL_CALL_PAUSES[0], ROLL_CALL_PAUSES[0]));
        } else {
            self.bury(slot);
        }
    }

    pub(super) fn call_the_roll_if_due(&mut self) {
        if let Some((_, pause)) = self.roll_call.take_if(|(due, _)| *due <= Instant::now()) {
            let pause = (2 * pause).min(ROLL_CALL_PAUSES[1]);
            self.roll_call = self.call_the_roll().then(|| (Instant::now() + pause, pause));
        }
    }

    /// Buries the absent clients that have died, and says whether any other is absent.
    pub(super) fn call_the_roll(&mut self) -> bool {
        let absent = self.members.iter().filter(|(_, member)| member.reach.is_none());
        let (living, dead): (Vec<Slot>, _) =
            absent.map(|(&slot, _)| slot).partition(|&slot| self.claims.lives(slot));
        dead.into_iter().for_each(|slot| self.bury(slot));
        !living.is_empty()
    }

    /// Frees a client's ports, leaves its groups and tells its peers.
    pub(super) fn bury(&mut self, slot: Slot) {
        self.drop_holdings(slot, true);
        if let Some(member) = self.members.remove(&slot) {
            tracing::debug!("process {} has gone", member.identity.pid);
            for (key, _) in self.askers.extract_if(|_, (owner, _)| *owner == slot) {
                self.abandoned.insert(key, member.identity.uid);
                *self.abandoned_by.entry(member.identity.uid).or_default() += 1;
            }
        }
        self.claims.set(Key::Client(slot), None);
        self.claims.erase_sign_of_life(slot);
        self.switchboard.bury(self.now, slot);
    }

    /// For a slot whose line has just spoken.
    pub(super) fn member(&mut self, slot: Slot) -> &mut Member {
        self.members.get_mut(&slot).expect("it has entered")
    }

    pub(super) fn tell(&mut self, slot: Slot, message: &FromBroker<&[u8]>) {
        if let Some(key) = self.members.get(&slot).and_then(Member::line) {
            self.say(key, message);
        }
    }
}
