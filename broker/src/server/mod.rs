//! The broker's state. `event_loop` drives it, and the other modules each add one kind of work.

mod bindings;
mod calls;
mod cells;
mod claims;
mod client_state;
mod clients;
mod conn;
mod event_loop;
mod groups;
mod journal;
mod log_limiter;
mod mads;
mod owners;
mod ports;
mod quotas;
mod reopening;
mod rows;
mod serving;
mod startup;
mod versions;

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use client_state::ClientState;
use conn::{ClientConn, ConnKey};
use foldhash::{HashMap, HashSet};
use ibcm_cm_core::id::IdKey;
use ibcm_cm_core::{LocalPort, PortId};
use ibcm_host::{FIRST_FREE_TOKEN, LocalHost, Reach};
use ibcm_mad::ServiceId;
use ibcm_sys::{Wakeup, uptime};
use journal::Journal;
use log_limiter::LogLimiter;
use owners::Owners;
use reopening::Reopening;

use crate::router::Router;
use crate::{About, Metrics, Result, SharedDevices, Slot};

const LISTEN_SOCKET: u64 = FIRST_FREE_TOKEN;
const STOP: u64 = LISTEN_SOCKET + 1;
const FIRST_CONN: ConnKey = LISTEN_SOCKET + 2;
const PACKETS_PER_TURN: usize = 16;

/// A broker.
pub struct Server {
    host: LocalHost,
    about: About,
    ports: HashMap<PortId, LocalPort>,
    reach: HashMap<PortId, Reach>,
    default_tos: Option<u8>,
    owners: Owners,
    router: Router,
    reopening: Reopening,
    journal: Journal,
    /// Each is stored whole, so only once however many of its bindings have changed.
    unstored_services: HashSet<(Slot, ServiceId)>,
    metrics: Arc<Metrics>,
    /// Of connections that are turned away, and of what clients are refused.
    dismissals: LogLimiter,
    refusals: LogLimiter,

    path: PathBuf,
    listen_socket: OwnedFd,
    stop: Arc<Wakeup>,
    conns: HashMap<ConnKey, ClientConn>,
    /// Connections that are not read until then.
    throttled: BTreeSet<(Instant, ConnKey)>,
    /// Connections that await the status, and until when none gets it.
    status_queue: VecDeque<ConnKey>,
    status_pause: Option<Instant>,
    clients: HashMap<Slot, ClientState>,
    /// When to look whether absent clients live, and the pause after that.
    liveness_check: Option<(Instant, Duration)>,
    /// The clients' IDs behind the keys that the host knows.
    requesters: HashMap<IdKey, (Slot, IdKey)>,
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

/// Stops a [`Server`] from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<Wakeup>);

impl Stopper {
    /// Has [`Server::run`] return. Clients keep all that they have, for the next broker.
    pub fn stop(&self) {
        self.0.raise();
    }
}

impl Server {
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
    pub fn shared_devices(&self) -> Result<SharedDevices> {
        let share = |&id: &PortId| Ok((id, (self.host.device(id)?, self.host.tables(id)?)));
        Ok(SharedDevices::new(self.ports.keys().map(share).collect::<Result<_>>()?))
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}
