//! The broker's server: one thread that owns the ports and serves all clients.
//!
//! This file holds its state, and the submodules add its methods:
//!
//! - `startup`, `event_loop`: opening, recovery after a restart, and the main loop.
//! - `serving`, `clients`, `calls`: the sockets, the life of a client, and its messages.
//! - `bindings`, `groups`, `ports`: port numbers, multicast groups and RDMA ports.
//! - `mads`, `owners`, `versions`, `reopening`: the checks on MADs, around the router.
//! - `journal`, `cells`, `claims`: the files that survive a restart.
//! - `quotas`, `log_limiter`, `rows`: limits, and the status.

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

/// A broker. [`open`](Self::open) claims the ports, and [`run`](Self::run) serves the clients.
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
    /// The services whose bindings have changed since the last `flush`. The journal stores all
    /// bindings of a service as one entry, so each is written only once.
    unstored_services: HashSet<(Slot, ServiceId)>,
    metrics: Arc<Metrics>,
    /// Limit the warnings about dropped connections and about refused requests.
    dismissals: LogLimiter,
    refusals: LogLimiter,

    path: PathBuf,
    listen_socket: OwnedFd,
    stop: Arc<Wakeup>,
    conns: HashMap<ConnKey, ClientConn>,
    /// Connections that have had more than their share of time, by when each is read again.
    throttled: BTreeSet<(Instant, ConnKey)>,
    /// Connections that wait for the status, and the time before which none gets it.
    status_queue: VecDeque<ConnKey>,
    status_pause: Option<Instant>,
    clients: HashMap<Slot, ClientState>,
    /// When to check whether the absent clients are alive, and the current pause between checks.
    liveness_check: Option<(Instant, Duration)>,
    /// Maps each key that the host was given to a client and that client's own key. Two clients may
    /// use the same key, so the server makes its own.
    requesters: HashMap<IdKey, (Slot, IdKey)>,
    /// The open queries of dead clients, which the host cannot cancel: the user of each, and the
    /// count for each user.
    abandoned: HashMap<IdKey, u32>,
    abandoned_by: HashMap<u32, usize>,
    last_number: u64,
    /// When to stop, if there is no client by then.
    idle_limit: Option<Instant>,
    group_count: usize,
    /// The [`uptime`] at the start of this turn.
    now: Duration,
    /// A buffer that is reused to encode each MAD.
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
    /// The broker's description of itself, as clients get it.
    pub fn about(&self) -> About {
        self.about.clone()
    }

    /// A handle to the live metrics.
    pub fn metrics(&self) -> Arc<Metrics> {
        self.metrics.clone()
    }

    /// A handle that stops the server.
    pub fn stopper(&self) -> Stopper {
        Stopper(self.stop.clone())
    }

    /// The devices, for clients in this process. Another process cannot open a soft device of ours.
    pub fn shared_devices(&self) -> Result<SharedDevices> {
        let share = |&id: &PortId| Ok((id, (self.host.device(id)?, self.host.tables(id)?)));
        Ok(SharedDevices::new(self.ports.keys().map(share).collect::<Result<_>>()?))
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}
