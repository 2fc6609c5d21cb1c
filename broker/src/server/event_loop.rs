//! The server's main loop, which blocks only in epoll.
//!
//! Each turn reads the host's descriptors, gives each ready client a bounded number of packets,
//! runs the timers that are due, and flushes the journal and the outgoing MADs.

use std::fs;
use std::time::{Duration, Instant};

use ibcm_host::Input;
use ibcm_sys::Ready;

use super::{FIRST_CONN, LISTEN_SOCKET, PACKETS_PER_TURN, STOP, Server, uptime};
use crate::Result;
use crate::protocol::MAX_CLIENT_PACKET;
use crate::socket::Inbox;

/// How long a stopping broker waits for the subnet administrator to confirm that it left its
/// groups.
const FLUSH_TIME: Duration = Duration::from_secs(1);

/// The memory that each turn uses again.
struct Buffers {
    ready: Vec<Ready>,
    inputs: Vec<Input>,
    inbox: Inbox<PACKETS_PER_TURN>,
}

impl Buffers {
    fn new() -> Self {
        Self { ready: Vec::new(), inputs: Vec::new(), inbox: Inbox::new(MAX_CLIENT_PACKET) }
    }
}

impl Server {
    /// Serves until it is stopped.
    pub fn run(mut self) -> Result<()> {
        let mut buffers = Buffers::new();
        while self.turn(&mut buffers)? {}
        self.close();
        Ok(())
    }

    /// Serves until it is stopped, and then until its last client has gone. It waits at most
    /// `timeout` for that client's peers to answer.
    pub fn run_until_unused(mut self, timeout: Duration) -> Result<()> {
        let mut buffers = Buffers::new();
        while self.turn(&mut buffers)? {}
        self.stop.clear();
        loop {
            let is_unused = self.clients.is_empty() && self.conns.is_empty();
            self.idle_limit =
                is_unused.then(|| self.idle_limit.unwrap_or(Instant::now() + timeout));
            let is_done = self.router.record_count() == 0;
            if self.idle_limit.is_some_and(|limit| is_done || limit <= Instant::now())
                || !self.turn(&mut buffers)?
            {
                self.close();
                return Ok(());
            }
        }
    }

    fn close(&mut self) {
        let _ = fs::remove_file(&self.path);
        // Flushing leaves the groups, which live clients still need.
        if self.clients.is_empty() {
            self.host.flush(Instant::now() + FLUSH_TIME);
        }
    }

    /// Waits once, and does what there is to do. Returns false if it was stopped.
    fn turn(&mut self, Buffers { ready, inputs, inbox }: &mut Buffers) -> Result<bool> {
        let deadline = self.host.next_deadline().into_iter().chain(self.next_deadline()).min();
        ready.clear();
        self.host.poller().wait(deadline, ready)?;
        self.now = uptime();
        ready.sort_unstable_by_key(|event| event.token);
        let mut goes_on = true;
        for event in ready.iter().take_while(|event| event.token < LISTEN_SOCKET) {
            // What is left unread is reported again.
            self.host.read(event.token, inputs);
        }
        // On InfiniBand, `handle_timers` also delivers the subnet administrator's answers.
        if deadline.is_some() || !self.host.is_all_roce() {
            self.host.handle_timers(Instant::now(), inputs);
        }
        inputs.drain(..).for_each(|input| self.handle_input(input));
        let mut can_accept = false;
        for event in ready.iter() {
            match event.token {
                FIRST_CONN.. => self.serve(event.token, event.flags, inbox),
                LISTEN_SOCKET => can_accept = true,
                STOP => goes_on = false,
                _ => {}
            }
        }
        if can_accept {
            self.accept_conns();
        }
        if deadline.is_some() {
            self.end_throttling();
            self.check_liveness_if_due();
            self.review_held_requests();
            self.fire_router_timers();
            self.journal.retry_if_due();
        }
        self.follow_listings();
        self.show_status_if_due();
        self.flush();
        self.publish_levels();
        Ok(goes_on)
    }

    fn next_deadline(&self) -> Option<Instant> {
        let due = [
            self.next_cleanup(),
            self.reopening.next_deadline(),
            self.throttled.first().map(|&(until, _)| until),
            self.liveness_check.map(|(due, _)| due),
            self.journal.next_deadline(),
            self.status_pause,
            self.idle_limit,
        ];
        due.into_iter().flatten().min()
    }
}
