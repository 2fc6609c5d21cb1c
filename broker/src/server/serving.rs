//! Accepts connections on the broker's socket, and reads each in its turn.
//!
//! It checks the preamble, and passes decoded messages on to `clients` and `calls`. A connection
//! that takes too much time is throttled, and one that breaks the protocol is expelled.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net;

use super::conn::{ClientConn, ConnKey, Stage, Violation};
use super::{LISTEN_SOCKET, PACKETS_PER_TURN, Server, uptime};
use crate::protocol::{self, FromBroker, FromClient, MAX_CLIENT_PACKET, VERSION, decode, encode};
use crate::socket::{self, Backlog, Inbox, Received, network_namespace};

/// A connection whose turn took longer than this is not read for as long again.
const FAIR_TURN: Duration = Duration::from_millis(5);
/// The most connections of a user other than root. It is half the number of slots.
const MAX_CONNS_PER_USER: usize = 512;

impl Server {
    pub(super) fn accept_conns(&mut self) {
        for _ in 0..PACKETS_PER_TURN {
            match net::accept_with(&self.listen_socket, socket::FLAGS) {
                Ok(socket) => self.greet(socket),
                Err(Errno::AGAIN) => return,
                Err(cause) => {
                    self.dismissals.log(format_args!("cannot take a client: {cause}"));
                    self.throttled
                        .insert((Instant::now() + Duration::from_millis(100), LISTEN_SOCKET));
                    return self.watch_listen_socket(EventFlags::empty());
                }
            }
        }
    }

    fn watch_listen_socket(&self, flags: EventFlags) {
        let _ = self.host.poller().rewatch(&self.listen_socket, LISTEN_SOCKET, flags);
    }

    fn greet(&mut self, socket: OwnedFd) {
        let Some((pid, uid)) = socket::credentials(&socket) else { return };
        let send = |message: FromBroker| _ = socket::send(&socket, &encode(&message));
        let _ = socket::send(&socket, &protocol::preamble());
        if network_namespace(&socket) != network_namespace(&self.listen_socket) {
            self.dismissals
                .log(format_args!("process {pid} is refused: it is in another network namespace"));
            return send(FromBroker::OtherNamespace(self.about()));
        }
        if uid != 0
            && self.conns.values().filter(|conn| conn.uid == uid).count() >= MAX_CONNS_PER_USER
        {
            return send(FromBroker::Dismissed(format!(
                "its user has {MAX_CONNS_PER_USER} clients already"
            )));
        }
        send(FromBroker::About(self.about()));
        let (key, watched) = (self.next_number(), EventFlags::IN);
        if self.host.poller().watch(&socket, key, watched).is_ok() {
            let (backlog, stage) = (Backlog::default(), Stage::AwaitsPreamble);
            self.conns.insert(
                key,
                ClientConn {
                    socket,
                    backlog,
                    pid,
                    uid,
                    stage,
                    is_throttled: false,
                    watched,
                    held: VecDeque::new(),
                },
            );
        }
    }

    /// Gives a connection its turn: flushes its backlog, and handles one batch of its packets.
    pub(super) fn serve(
        &mut self,
        key: ConnKey,
        flags: EventFlags,
        inbox: &mut Inbox<PACKETS_PER_TURN>,
    ) {
        let has_others = self.conns.len() > 1;
        let Some(conn) = self.conns.get_mut(&key) else { return };
        conn.backlog.flush(&conn.socket);
        if conn.is_paused() || flags == EventFlags::OUT {
            return self.rewatch(key);
        }
        let start = has_others.then(uptime);
        for received in inbox.receive(conn.socket.as_fd()) {
            let outcome = match received {
                Received::Packet(packet) => self.take_or_hold(key, packet),
                Received::Oversized(length) => Err(format!(
                    "it sent {length} bytes at once, and the limit is {MAX_CLIENT_PACKET}"
                )),
                Received::Closed => return self.hang_up(key),
            };
            if let Err(violation) = outcome {
                return self.expel(key, violation);
            }
            self.flush();
        }
        if let Some(took) = start.map(|start| uptime() - start).filter(|&took| took > FAIR_TURN) {
            self.conns.entry(key).and_modify(|conn| conn.is_throttled = true);
            self.throttled.insert((Instant::now() + took, key));
        }
        self.rewatch(key);
    }

    fn take_or_hold(&mut self, key: ConnKey, packet: &[u8]) -> Result<(), Violation> {
        let is_behind = self.conns.get(&key).is_some_and(|conn| !conn.held.is_empty());
        if (is_behind || self.take(key, packet)?.is_pending())
            && let Some(conn) = self.conns.get_mut(&key)
        {
            conn.held.push_back((self.owners.begun, packet.into()));
        }
        Ok(())
    }

    /// Takes the packets that have waited for a listing, if one has ended, and begins the next.
    pub(super) fn follow_listings(&mut self) {
        if let Some(listing) = self.owners.take_listing() {
            let waiting = self.conns.iter().filter(|(_, conn)| !conn.held.is_empty());
            let waiting: Vec<_> = waiting.map(|(&key, _)| key).collect();
            self.owners.listing = listing;
            waiting.iter().for_each(|&key| self.take_held(key, self.owners.begun));
            self.owners.listing = Default::default();
            waiting.iter().for_each(|&key| self.take_held(key, u64::MAX));
        }
        self.owners.begin_listing(self.host.poller());
    }

    /// Takes held packets that came before the listing with this number, until one must wait.
    fn take_held(&mut self, key: ConnKey, listing: u64) {
        while let Some(conn) = self.conns.get(&key)
            && let Some((_, packet)) = conn.held.front().filter(|(begun, _)| *begun < listing)
        {
            match self.take(key, &packet.clone()) {
                Ok(Poll::Ready(())) => _ = self.conns.get_mut(&key).map(|it| it.held.pop_front()),
                Ok(Poll::Pending) => break,
                Err(violation) => return self.expel(key, violation),
            }
            self.flush();
        }
        self.rewatch(key);
    }

    /// Handles one packet. `Pending` means that nothing has changed, and it must be tried again.
    fn take(&mut self, key: ConnKey, packet: &[u8]) -> Result<Poll<()>, Violation> {
        let Some(conn) = self.conns.get_mut(&key) else { return Ok(Poll::Ready(())) };
        let garbage = || "it sent something that is not of the protocol".to_owned();
        if conn.stage == Stage::AwaitsPreamble {
            conn.stage = Stage::Greeted;
            return match protocol::version_in(packet).ok_or_else(garbage)? {
                VERSION => Ok(Poll::Ready(())),
                theirs => {
                    Err(format!("it speaks version {theirs} of the protocol, and we {VERSION}"))
                }
            };
        }
        match (conn.stage, decode(packet).ok_or_else(garbage)?) {
            (Stage::Greeted, FromClient::Status) => {
                conn.stage = Stage::AwaitsStatus;
                self.status_queue.push_back(key);
                Ok(Poll::Ready(()))
            }
            (Stage::Greeted, FromClient::Enter(name, ports, slot_token)) => {
                self.enter(key, name, ports, slot_token).map(Poll::Ready)
            }
            (Stage::Entered(slot), message) => self.handle_message(slot, message),
            _ => Err("it spoke out of turn".into()),
        }
    }

    /// Sends a message, or queues it. Nothing is dropped here; the quotas bound the backlog.
    pub(super) fn send_on(&mut self, key: ConnKey, message: &FromBroker<&[u8]>) {
        if let Some(conn) = self.conns.get_mut(&key) {
            conn.backlog.send(&conn.socket, message);
            if !conn.backlog.is_empty() {
                self.rewatch(key);
            }
        }
    }

    fn rewatch(&mut self, key: ConnKey) {
        let Some(conn) = self.conns.get_mut(&key) else { return };
        // Epoll always reports a hang-up, but a one-shot entry only once.
        let reading = if conn.is_paused() { EventFlags::ONESHOT } else { EventFlags::IN };
        let wanted = if conn.backlog.is_empty() { reading } else { reading | EventFlags::OUT };
        if std::mem::replace(&mut conn.watched, wanted) != wanted {
            let _ = self.host.poller().rewatch(&conn.socket, key, wanted);
        }
    }

    pub(super) fn end_throttling(&mut self) {
        while let Some(&(_, key)) =
            self.throttled.first().filter(|(until, _)| *until <= Instant::now())
        {
            self.throttled.pop_first();
            if key == LISTEN_SOCKET {
                self.watch_listen_socket(EventFlags::IN);
            }
            self.conns.entry(key).and_modify(|conn| conn.is_throttled = false);
            self.rewatch(key);
        }
    }

    pub(super) fn hang_up(&mut self, key: ConnKey) {
        // A MAD that still needs a listing is dropped, as its client has gone. The packets that
        // were held behind it are handled.
        let held = self.conns.get_mut(&key).map(|conn| std::mem::take(&mut conn.held));
        for (_, packet) in held.into_iter().flatten() {
            if let Err(violation) = self.take(key, &packet) {
                return self.expel(key, violation);
            }
            self.flush();
        }
        if let Some(Stage::Entered(slot)) = self.close_conn(key) {
            self.mark_absent(slot);
        }
    }

    pub(super) fn close_conn(&mut self, key: ConnKey) -> Option<Stage> {
        let conn = self.conns.remove(&key)?;
        // A fork of this process may keep the socket open, and so in the epoll.
        self.host.poller().unwatch(&conn.socket);
        Some(conn.stage)
    }

    fn expel(&mut self, key: ConnKey, violation: Violation) {
        let Some(conn) = self.conns.get(&key) else { return };
        let (pid, uid) = (conn.pid, conn.uid);
        self.dismissals
            .log(format_args!("process {pid} of user {uid} is disconnected: {violation}"));
        self.metrics.expelled();
        let _ = socket::send(&conn.socket, &encode(&<FromBroker>::Dismissed(violation)));
        if let Some(Stage::Entered(slot)) = self.close_conn(key) {
            self.reap_client(slot);
        }
    }
}
