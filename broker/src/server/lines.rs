//! The connections to the socket: letting them in, and reading each in its turn.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net;

use super::{DOOR, PACKETS_PER_TURN, Server, uptime};
use crate::protocol::{self, FromBroker, FromClient, LONGEST_FROM_CLIENT, VERSION, decode, encode};
use crate::socket::{self, Backlog, Inbox, Received};
use crate::{Slot, socket::network_namespace};

/// A line whose turn took longer than this then rests as long.
const FAIR_TURN: Duration = Duration::from_millis(5);
/// Of a user other than root. It is half of the slots.
const MAX_LINES_PER_USER: usize = 512;

pub(super) type LineKey = u64;

pub(super) struct Line {
    pub socket: OwnedFd,
    pub backlog: Backlog,
    pub pid: u32,
    pub uid: u32,
    pub stage: Stage,
    is_resting: bool,
    watched: EventFlags,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    AwaitsPreamble,
    Visiting,
    /// It has asked for the status.
    Leaving,
    Entered(Slot),
}

/// Why a client is turned away.
pub(super) type Offence = String;

impl Server {
    pub(super) fn answer_door(&mut self) {
        for _ in 0..PACKETS_PER_TURN {
            match net::accept_with(&self.door, socket::FLAGS) {
                Ok(socket) => self.greet(socket),
                Err(Errno::AGAIN) => return,
                Err(cause) => {
                    self.dismissals.log(format_args!("cannot take a client: {cause}"));
                    self.resting.insert((Instant::now() + Duration::from_millis(100), DOOR));
                    return self.watch_door(EventFlags::empty());
                }
            }
        }
    }

    fn watch_door(&self, flags: EventFlags) {
        self.host.poller().rewatch(&self.door, DOOR, flags).ok();
    }

    fn greet(&mut self, socket: OwnedFd) {
        let Some((pid, uid)) = socket::credentials(&socket) else { return };
        let say =
            |message: FromBroker| socket::send(&socket, &encode(&message)).unwrap_or_default();
        socket::send(&socket, &protocol::preamble()).ok();
        if network_namespace(&socket) != network_namespace(&self.door) {
            self.dismissals
                .log(format_args!("process {pid} is refused: it is in another network namespace"));
            return say(FromBroker::OtherNamespace(self.about()));
        }
        if uid != 0
            && self.lines.values().filter(|line| line.uid == uid).count() >= MAX_LINES_PER_USER
        {
            return say(FromBroker::Dismissed(format!(
                "its user has {MAX_LINES_PER_USER} clients already"
            )));
        }
        say(FromBroker::About(self.about()));
        let (key, watched) = (self.next_number(), EventFlags::IN);
        if self.host.poller().watch(&socket, key, watched).is_ok() {
            let (backlog, stage) = (Backlog::default(), Stage::AwaitsPreamble);
            self.lines
                .insert(key, Line { socket, backlog, pid, uid, stage, is_resting: false, watched });
        }
    }

    /// A line's turn.
    pub(super) fn serve(
        &mut self,
        key: LineKey,
        flags: EventFlags,
        inbox: &mut Inbox<PACKETS_PER_TURN>,
    ) {
        let has_rivals = self.lines.len() > 1;
        let Some(line) = self.lines.get_mut(&key) else { return };
        line.backlog.flush(&line.socket);
        if line.is_resting || flags == EventFlags::OUT {
            return self.rewatch(key);
        }
        let start = has_rivals.then(uptime);
        for received in inbox.receive(line.socket.as_fd()) {
            let outcome = match received {
                Received::Packet(packet) => self.take(key, packet),
                Received::Oversized(length) => Err(format!(
                    "it sent {length} bytes at once, and the limit is {LONGEST_FROM_CLIENT}"
                )),
                Received::Closed => return self.hang_up(key),
            };
            if let Err(offence) = outcome {
                return self.expel(key, offence);
            }
            self.pass_on();
        }
        if let Some(took) = start.map(|start| uptime() - start).filter(|&took| took > FAIR_TURN) {
            self.lines.entry(key).and_modify(|line| line.is_resting = true);
            self.resting.insert((Instant::now() + took, key));
        }
        self.rewatch(key);
    }

    fn take(&mut self, key: LineKey, packet: &[u8]) -> Result<(), Offence> {
        let Some(line) = self.lines.get_mut(&key) else { return Ok(()) };
        let garbage = || "it sent something that is not of the protocol".to_owned();
        if line.stage == Stage::AwaitsPreamble {
            line.stage = Stage::Visiting;
            return match protocol::version_in(packet).ok_or_else(garbage)? {
                VERSION => Ok(()),
                theirs => {
                    Err(format!("it speaks version {theirs} of the protocol, and we {VERSION}"))
                }
            };
        }
        match (line.stage, decode(packet).ok_or_else(garbage)?) {
            (Stage::Visiting, FromClient::Status) => {
                line.stage = Stage::Leaving;
                self.viewers.push_back(key);
                Ok(())
            }
            (Stage::Visiting, FromClient::Enter(name, ports, ticket)) => {
                self.enter(key, name, ports, ticket)
            }
            (Stage::Entered(slot), message) => self.obey(slot, message),
            _ => Err("it spoke out of turn".into()),
        }
    }

    /// Says something that is never dropped. Quotas bound how much of that there can be.
    pub(super) fn say(&mut self, key: LineKey, message: &FromBroker<&[u8]>) {
        if let Some(line) = self.lines.get_mut(&key) {
            line.backlog.send(&line.socket, message);
            if !line.backlog.is_empty() {
                self.rewatch(key);
            }
        }
    }

    fn rewatch(&mut self, key: LineKey) {
        let Some(line) = self.lines.get_mut(&key) else { return };
        // Epoll always reports a hang-up, but a one-shot entry only once.
        let reading = if line.is_resting { EventFlags::ONESHOT } else { EventFlags::IN };
        let wanted = if line.backlog.is_empty() { reading } else { reading | EventFlags::OUT };
        if std::mem::replace(&mut line.watched, wanted) != wanted {
            self.host.poller().rewatch(&line.socket, key, wanted).ok();
        }
    }

    pub(super) fn end_rests(&mut self) {
        while let Some(&(_, key)) =
            self.resting.first().filter(|(until, _)| *until <= Instant::now())
        {
            self.resting.pop_first();
            if key == DOOR {
                self.watch_door(EventFlags::IN);
            }
            self.lines.entry(key).and_modify(|line| line.is_resting = false);
            self.rewatch(key);
        }
    }

    pub(super) fn hang_up(&mut self, key: LineKey) {
        if let Some(Stage::Entered(slot)) = self.close_line(key) {
            self.miss(slot);
        }
    }

    pub(super) fn close_line(&mut self, key: LineKey) -> Option<Stage> {
        let line = self.lines.remove(&key)?;
        // A fork of this process may keep the socket open, and so in the epoll.
        self.host.poller().unwatch(&line.socket);
        Some(line.stage)
    }

    fn expel(&mut self, key: LineKey, offence: Offence) {
        let Some(line) = self.lines.get(&key) else { return };
        let (pid, uid) = (line.pid, line.uid);
        self.dismissals.log(format_args!("process {pid} of user {uid} is disconnected: {offence}"));
        self.metrics.expelled();
        socket::send(&line.socket, &encode(&<FromBroker>::Dismissed(offence))).ok();
        if let Some(Stage::Entered(slot)) = self.close_line(key) {
            self.bury(slot);
        }
    }
}
