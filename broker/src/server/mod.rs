//! The broker: one thread, which waits for nothing but its epoll.

mod calls;
mod cells;
mod claims;
mod complaints;
mod holdings;
mod lines;
mod mads;
mod members;
mod ports;
mod reopening;
mod restart;
mod rows;

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use claims::Claims;
use complaints::Complaints;
use foldhash::{HashMap, HashSet};
use ibcm_cm_core::id::IdKey;
use ibcm_cm_core::{LocalPort, PortId};
use ibcm_host::addr::QueuePairOwners;
use ibcm_host::{FIRST_FREE_TOKEN, Input, LocalHost, Settings};
use ibcm_mad::{Gid, ServiceId};
use ibcm_sys::{Cache, Ready, Wakeup};
use lines::{Line, LineKey};
use members::Member;
use reopening::Reopening;
use rustix::event::epoll::EventFlags;
use rustix::net::{self, SocketAddrUnix};
use rustix::time::{ClockId, clock_gettime};

use crate::protocol::LONGEST_FROM_CLIENT;
use crate::socket::Inbox;
use crate::switchboard::Switchboard;
use crate::{About, Error, Lender, Metrics, Result, ServedPort, Slot, socket};

const DOOR: u64 = FIRST_FREE_TOKEN;
const STOP: u64 = DOOR + 1;
const FIRST_LINE: LineKey = DOOR + 2;
/// How long a broker that stops waits for the answers to its leaves.
const FLUSH_TIME: Duration = Duration::from_secs(1);

const PACKETS_PER_TURN: usize = 16;

/// A broker.
pub struct Server {
    host: LocalHost,
    about: About,
    ports: HashMap<PortId, LocalPort>,
    owners: QueuePairOwners,
    /// By port and GID index.
    gids: Cache<(PortId, u8), Gid>,
    switchboard: Switchboard,
    reopening: Reopening,
    claims: Claims,
    /// Each is stored whole, so only once however many of its bindings have changed.
    unstored_services: HashSet<(Slot, ServiceId)>,
    metrics: Arc<Metrics>,
    /// Of connections that are turned away, and of what clients are refused.
    dismissals: Complaints,
    refusals: Complaints,

    path: PathBuf,
    door: OwnedFd,
    stop: Arc<Wakeup>,
    lines: HashMap<LineKey, Line>,
    /// Lines that are not read until then.
    resting: BTreeSet<(Instant, LineKey)>,
    /// Lines that await the status, and until when none gets it.
    viewers: VecDeque<LineKey>,
    status_rest: Option<Instant>,
    members: HashMap<Slot, Member>,
    /// When to look whether absent clients live, and the pause after that.
    roll_call: Option<(Instant, Duration)>,
    /// The clients' IDs behind the keys that the host knows.
    askers: HashMap<IdKey, (Slot, IdKey)>,
    /// Dead clients' lookups, which the host cannot call off: each one's user, each user's count.
    abandoned: HashMap<IdKey, u32>,
    abandoned_by: HashMap<u32, usize>,
    last_number: u64,
    /// When to stop, if there is no client by then.
    idle_limit: Option<Instant>,
    group_count: usize,
    /// The [`uptime`] at the start of this turn.
    now: Duration,
    /// The MAD that was sent last, kept for its memory.
    mad_bytes: Vec<u8>,
}

/// The memory that each turn uses again.
struct Buffers {
    ready: Vec<Ready>,
    inputs: Vec<Input>,
    inbox: Inbox<PACKETS_PER_TURN>,
}

impl Buffers {
    fn new() -> Self {
        Self { ready: Vec::new(), inputs: Vec::new(), inbox: Inbox::new(LONGEST_FROM_CLIENT) }
    }
}

/// Stops a [`Server`] from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<Wakeup>);

impl Stopper {
    /// Has [`Server::run`] return. Clients keep all that they have, for the next broker.
    pub fn stop(&self) {
        self.0.raise();
    }
}

/// The monotonic clock, in a form that the next broker can read.
fn uptime() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// The claims' lock is ours, so a socket file that is there is stale.
fn open_door(path: &Path, group: Option<u32>) -> std::io::Result<OwnedFd> {
    if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    let door = socket::new()?;
    net::bind(&door, &SocketAddrUnix::new(path)?)?;
    std::os::unix::fs::chown(path, None, group)?;
    fs::set_permissions(path, Permissions::from_mode(0o660))?;
    net::listen(&door, 1024)?;
    Ok(door)
}

impl Server {
    /// Claims the ports, takes over what an earlier broker left, and listens on a socket for the
    /// members of `group`. Of several ports, those that cannot be had are left out.
    pub fn open(mut settings: Settings, socket: &Path, group: Option<u32>) -> Result<Self> {
        let (claims, stored) = Claims::open(socket)?;
        // Its claims may have been deleted.
        if let Ok(Some(_)) | Err(Error::OtherNamespace(_)) = crate::about(socket) {
            return Err(Error::AlreadyServed(socket.into()));
        }
        let beside_kernel = settings.beside_kernel;
        if let Some(claims::Value::Ports(known)) = stored.get(&claims::Key::Ports) {
            settings.numbers = known.iter().map(|port| (port.id, port.name.clone())).collect();
        }
        let host = LocalHost::open(settings)?;
        host.claim_new_ports();
        let (mut served, mut ports, mut failures) = (Vec::new(), HashMap::default(), Vec::new());
        for (id, name) in host.port_names() {
            match host.claim_port(id) {
                Ok(port) => {
                    served.push(ServedPort { id, name });
                    ports.insert(id, port);
                }
                Err(failure) => failures.push(failure),
            }
        }
        if ports.is_empty() {
            return Err(failures.swap_remove(0).into());
        }
        failures.iter().for_each(|failure| tracing::warn!("leaving a port out: {failure}"));
        let unusable = |cause| Error::Path { path: socket.into(), cause };
        let mut server = Self {
            about: About { pid: std::process::id(), beside_kernel, ports: served },
            host,
            ports,
            owners: QueuePairOwners::open()?,
            switchboard: Switchboard::default(),
            reopening: Reopening::default(),
            claims,
            unstored_services: HashSet::default(),
            metrics: Arc::default(),
            dismissals: Complaints::default(),
            refusals: Complaints::default(),
            path: socket.into(),
            door: open_door(socket, group).map_err(unusable)?,
            stop: Arc::new(Wakeup::new()?),
            lines: HashMap::default(),
            resting: BTreeSet::new(),
            viewers: VecDeque::new(),
            status_rest: None,
            members: HashMap::default(),
            roll_call: None,
            askers: HashMap::default(),
            abandoned: HashMap::default(),
            abandoned_by: HashMap::default(),
            last_number: FIRST_LINE,
            idle_limit: None,
            gids: Cache::new(256),
            group_count: 0,
            now: uptime(),
            mad_bytes: Vec::new(),
        };
        server.host.poller().watch(&server.door, DOOR, EventFlags::IN)?;
        server.host.poller().watch(&*server.stop, STOP, EventFlags::IN)?;
        server.restore(stored);
        Ok(server)
    }

    /// What it says of itself.
    pub fn about(&self) -> About {
        self.about.clone()
    }

    /// Its counters, which go on counting.
    pub fn metrics(&self) -> Arc<Metrics> {
        self.metrics.clone()
    }

    /// What stops it.
    pub fn stopper(&self) -> Stopper {
        Stopper(self.stop.clone())
    }

    /// For clients in this process, as no other can open a device in software.
    pub fn lender(&self) -> Result<Lender> {
        let lend = |&id: &PortId| Ok((id, (self.host.device(id)?, self.host.tables(id)?)));
        Ok(Lender::new(self.ports.keys().map(lend).collect::<Result<_>>()?))
    }

    /// Serves until it is stopped.
    pub fn run(mut self) -> Result<()> {
        let mut buffers = Buffers::new();
        while self.turn(&mut buffers)? {}
        self.close();
        Ok(())
    }

    /// Likewise, and then until its last client has gone and that one's peers have answered, or
    /// have had `patience` for it.
    pub fn run_until_unused(mut self, patience: Duration) -> Result<()> {
        let mut buffers = Buffers::new();
        while self.turn(&mut buffers)? {}
        self.stop.clear();
        loop {
            let is_unused = self.members.is_empty() && self.lines.is_empty();
            self.idle_limit =
                is_unused.then(|| self.idle_limit.unwrap_or(Instant::now() + patience));
            let is_done = self.switchboard.record_count() == 0;
            if self.idle_limit.is_some_and(|limit| is_done || limit <= Instant::now())
                || !self.turn(&mut buffers)?
            {
                self.close();
                return Ok(());
            }
        }
    }

    fn close(&mut self) {
        let _someone_else_has = fs::remove_file(&self.path);
        // Flushing leaves the groups, which live clients still need.
        if self.members.is_empty() {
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
        for event in ready.iter().take_while(|event| event.token < DOOR) {
            // What is left unread is reported again.
            self.host.read(event.token, inputs);
        }
        // The subnet administrator's answers come this way too.
        if deadline.is_some() || !self.host.is_all_roce() {
            self.host.handle_timers(Instant::now(), inputs);
        }
        inputs.drain(..).for_each(|input| self.handle_input(input));
        let mut has_callers = false;
        for event in ready.iter() {
            match event.token {
                FIRST_LINE.. => self.serve(event.token, event.flags, inbox),
                DOOR => has_callers = true,
                STOP => goes_on = false,
                _ => {}
            }
        }
        if has_callers {
            self.answer_door();
        }
        if deadline.is_some() {
            self.end_rests();
            self.call_the_roll_if_due();
            self.review_held_requests();
            self.resend_farewells();
            self.claims.retry_if_due();
        }
        self.show_status_if_due();
        self.pass_on();
        self.publish_levels();
        Ok(goes_on)
    }

    fn next_deadline(&self) -> Option<Instant> {
        let due = [
            self.next_farewell(),
            self.reopening.next_deadline(),
            self.resting.first().map(|&(until, _)| until),
            self.roll_call.map(|(due, _)| due),
            self.claims.next_deadline(),
            self.status_rest,
            self.idle_limit,
        ];
        due.into_iter().flatten().min()
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}
