//! The host as the doctor sees it. The checks of the host and its ports read files and make system
//! calls through `Machine`, so that tests can give them a fake host in a temporary folder.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use ibcm::datapath::{self, Device};
use ibcm::mad::port::{HardwarePort, PortTables};
use ibcm_host::addr::Routes;
use ibcm_mad::tracer::{Scope, TraceError, Tracer};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit};

use super::broker_state::Broker;

pub struct Machine {
    /// Where `/sys`, `/proc`, `/dev` and `/etc` are.
    pub root: PathBuf,
    pub uid: u32,
    pub memlock: Rlimit,
    pub socket: PathBuf,
    pub broker: Broker,
    /// What `IBCM_TOS` says.
    pub tos: Result<Option<u8>, String>,
    /// Opens a device node and closes it again.
    pub open_node: fn(&Path) -> io::Result<()>,
    /// Opens a device through libibverbs, and closes it again.
    pub open_verbs: fn(&str) -> datapath::Result<()>,
    /// Attaches to the kernel's tracepoint, and lets go again.
    pub attach_tracer: fn() -> Result<(), TraceError>,
    /// Whether our network namespace has the address.
    pub has_address: fn(IpAddr) -> bool,
}

/// A process that has a node open.
pub struct Holder {
    pub pid: u32,
    name: String,
    pub descriptors: usize,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name, self.pid)
    }
}

impl Machine {
    pub fn local(socket: PathBuf) -> Self {
        Self {
            root: "/".into(),
            uid: geteuid().as_raw(),
            memlock: getrlimit(Resource::Memlock),
            broker: Broker::at(&socket),
            tos: ibcm_host::Variables::Environment.tos(None),
            socket,
            open_node: |node| fs::File::options().read(true).write(true).open(node).map(drop),
            open_verbs: |name| Device::open_verbs(name).map(drop),
            attach_tracer: || Tracer::attach(Scope::Answers).map(drop),
            has_address: |ip| {
                Routes::open().is_ok_and(|routes| routes.interface_with((ip, 0).into()).is_some())
            },
        }
    }

    pub fn path(&self, absolute: &str) -> PathBuf {
        self.root.join(absolute.trim_start_matches('/'))
    }

    pub fn has(&self, path: &str) -> bool {
        self.path(path).exists()
    }

    pub fn text(&self, path: &str) -> Option<String> {
        let bytes = fs::read(self.path(path)).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim_end().to_owned())
    }

    /// The names in a folder, sorted; none if it cannot be read.
    pub fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
        names.sort();
        names
    }

    /// The processes that have a device node open. Only root sees those of other users.
    pub fn holders(&self, node: &str) -> Vec<Holder> {
        let holder = |pid: u32| {
            let entries = fs::read_dir(self.path(&format!("/proc/{pid}/fd"))).ok()?.flatten();
            let targets = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
            let descriptors = targets.filter(|target| target == Path::new(node)).count();
            let name = self.text(&format!("/proc/{pid}/comm"))?;
            (descriptors > 0).then_some(Holder { pid, name, descriptors })
        };
        self.names("/proc").iter().filter_map(|name| name.parse().ok()).filter_map(holder).collect()
    }

    /// The type of service of a port's connections that set none, and what says so.
    pub fn default_tos(&self, port: &HardwarePort) -> (u8, &'static str) {
        let name = format!("{}:{}", port.device(), port.number());
        let of_broker = match &self.broker {
            Broker::Live { ports, view, .. } if ports.contains(&name) => view.default_tos,
            _ => None,
        };
        let sources = [
            (self.tos.clone().unwrap_or_default(), "from IBCM_TOS"),
            (of_broker, "from ibcmd --tos"),
            (port.default_tos(), "from the kernel's default_roce_tos"),
        ];
        let found = sources.into_iter().find_map(|(tos, source)| Some((tos?, source)));
        found.unwrap_or((0, "as none of IBCM_TOS, ibcmd --tos and default_roce_tos is set"))
    }

    /// The name for an ID in `/etc/passwd` or `/etc/group`, or else the ID.
    pub fn name_in(&self, file: &str, id: u32) -> String {
        let (table, id) = (self.text(file).unwrap_or_default(), id.to_string());
        let entry = table.lines().find(|line| line.split(':').nth(2) == Some(&id));
        entry.and_then(|line| line.split(':').next()).map_or(id, str::to_owned)
    }
}

pub fn listed(all: impl IntoIterator<Item = impl ToString>) -> String {
    all.into_iter().map(|each| each.to_string()).collect::<Vec<_>>().join(", ")
}
