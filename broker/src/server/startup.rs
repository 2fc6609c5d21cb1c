//! Opens a [`Server`]: locks the journal, claims the ports and listens on the socket.
//!
//! It then restores the journal's clients as absent, with their bindings, groups and connections,
//! and cleans up after those that died while no broker ran.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use ibcm_cm_core::PortId;
use ibcm_host::{ClassChoice, LocalHost, Settings};
use ibcm_mad::cm::{BESIDE_KERNEL_VERSION, CLASS_VERSION};
use ibcm_sys::Wakeup;
use rustix::event::epoll::EventFlags;
use rustix::net::{self, SocketAddrUnix};

use super::client_state::ClientState;
use super::journal::{Journal, Key, Value};
use super::log_limiter::LogLimiter;
use super::owners::Owners;
use super::reopening::Reopening;
use super::{FIRST_CONN, LISTEN_SOCKET, STOP, Server, uptime};
use crate::router::Router;
use crate::{About, Error, Result, ServedPort, socket};

/// Listens at `path`. The caller holds the journal's lock, so any socket file there is stale.
fn listen_at(path: &Path, group: Option<u32>) -> std::io::Result<OwnedFd> {
    if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    let listen_socket = socket::new()?;
    net::bind(&listen_socket, &SocketAddrUnix::new(path)?)?;
    std::os::unix::fs::chown(path, None, group)?;
    fs::set_permissions(path, Permissions::from_mode(0o660))?;
    net::listen(&listen_socket, 1024)?;
    Ok(listen_socket)
}

impl Server {
    /// Takes the ports, takes over what an earlier broker left, and listens on a socket for the
    /// users in `group`. Of several ports, those that cannot be had are left out.
    pub fn open(mut settings: Settings, socket: &Path, group: Option<u32>) -> Result<Self> {
        let (journal, stored) = Journal::open(socket)?;
        // The lock does not reveal a running broker whose claims folder was deleted.
        if let Ok(Some(_)) | Err(Error::OtherNamespace(_)) = crate::about(socket) {
            return Err(Error::AlreadyServed(socket.into()));
        }
        let (class, capture) = (settings.class, settings.capture.clone());
        if let Some(Value::Ports(known)) = stored.get(&Key::Ports) {
            settings.numbers = known.iter().map(|port| (port.id, port.name.clone())).collect();
        }
        let default_tos = settings.default_tos;
        let host = LocalHost::open(settings)?;
        host.claim_new_ports();
        let (mut served, mut ports, mut failures) =
            (Vec::new(), foldhash::HashMap::default(), Vec::new());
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
            about: About { pid: std::process::id(), beside_kernel: false, ports: served },
            host,
            ports,
            reach: Default::default(),
            default_tos,
            owners: Owners::open()?,
            router: Router::default(),
            reopening: Reopening::default(),
            journal,
            unstored_services: Default::default(),
            metrics: Arc::default(),
            dismissals: LogLimiter::default(),
            refusals: LogLimiter::default(),
            path: socket.into(),
            listen_socket: listen_at(socket, group).map_err(unusable)?,
            stop: Arc::new(Wakeup::new()?),
            conns: Default::default(),
            throttled: BTreeSet::new(),
            status_queue: VecDeque::new(),
            status_pause: None,
            clients: Default::default(),
            liveness_check: None,
            requesters: Default::default(),
            abandoned: Default::default(),
            abandoned_by: Default::default(),
            last_number: FIRST_CONN,
            idle_limit: None,
            group_count: 0,
            now: uptime(),
            mad_bytes: Vec::new(),
        };
        server.host.poller().watch(&server.listen_socket, LISTEN_SOCKET, EventFlags::IN)?;
        server.host.poller().watch(&*server.stop, STOP, EventFlags::IN)?;
        capture.map(|capture| capture.start()).transpose()?;
        server.about().ports.iter().for_each(|port| server.note_reach(port.id));
        server.restore(stored, class);
        Ok(server)
    }

    /// Restores the journal's entries. Those on a port that is not served, or whose ID has changed,
    /// are dropped.
    fn restore(&mut self, mut stored: HashMap<Key, Value>, class: ClassChoice) {
        let Value::Ports(mut kept) = stored.remove(&Key::Ports).unwrap_or(Value::Ports(Vec::new()))
        else {
            return;
        };
        kept.retain(|port| self.about.ports.contains(port));
        let is_kept = |id: &PortId| kept.iter().any(|port| port.id == *id);
        self.journal.set(Key::Ports, Some(&Value::Ports(self.about.ports.clone())));

        let mut stored: Vec<_> = stored.into_iter().collect();
        // Clients come first, because the other entries refer to them.
        stored.sort_by_key(|(key, _)| !matches!(key, Key::Client(_)));
        for entry in stored {
            match entry {
                (Key::Client(slot), Value::Client(mut identity)) => {
                    identity.ports.retain(is_kept);
                    self.router.set_user(slot, identity.uid);
                    self.clients.insert(slot, ClientState { identity, ..ClientState::default() });
                }
                (Key::Service(slot, service), Value::Service(all))
                    if self.clients.contains_key(&slot) =>
                {
                    self.unstored_services.insert((slot, service));
                    for bound in all
                        .into_iter()
                        .filter(|bound| bound.binding.port.as_ref().is_none_or(is_kept))
                    {
                        if self.host.restore(&bound.binding, bound.listens).is_ok() {
                            self.hold(slot, bound);
                        }
                    }
                }
                // A dead client's groups are joined too, because only a joined group can be left.
                (Key::Group(slot, id, _), Value::Group(request, since))
                    if self.clients.contains_key(&slot) =>
                {
                    self.rejoin(slot, id, request, since);
                }
                (Key::Record(key), Value::Record(record)) if is_kept(&record.via.port) => {
                    let was_beside =
                        class.is_beside_kernel() || self.host.has_kernel_cm(record.via.port);
                    self.router.restore(
                        key,
                        record,
                        if was_beside { BESIDE_KERNEL_VERSION } else { CLASS_VERSION },
                    );
                }
                (Key::Record(key), Value::Connection(record, class_version))
                    if is_kept(&record.via.port) =>
                {
                    self.router.restore(key, record, class_version);
                }
                (key, _) => self.journal.set(key, None),
            }
        }
        for slot in self.router.owners().collect::<Vec<_>>() {
            if !self.clients.contains_key(&slot) {
                self.router.clean_up(self.now, slot);
            }
        }
        for slot in self.clients.keys().copied().collect::<Vec<_>>() {
            self.mark_absent(slot);
        }
        self.flush();
    }
}
