//! A place at a private broker: our own, or that of another `run` of this user.
//!
//! Three kinds of file lock order the `run`s, and a killed one leaves none behind:
//! - the user's folder is the door, held by whoever is taking or giving up a seat;
//! - a broker's lease is shared by all who sit there, and its keeper's alone while it stops;
//! - a broker's own folder is held until it has released its ports.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use ibcm_broker::{Error, Server, Stopper};
use ibcm_host::{Devices, Settings};
use rustix::fs::FlockOperation::{
    self, LockExclusive, LockShared, NonBlockingLockExclusive, NonBlockingLockShared, Unlock,
};
use rustix::fs::flock;
use rustix::io::retry_on_intr;

use super::{broker_failure, folder, invalid, ports};
use crate::{Context, Failure, Result, variables};

const PREFIX: &str = "broker-";
/// How long peers have to answer the farewells.
const PEERS_PATIENCE: Duration = Duration::from_secs(1);
/// How long a broker that stops goes on for clients that are nobody's descendants.
const STRANGERS_PATIENCE: Duration = Duration::from_secs(2);

pub struct Seat {
    door: File,
    lease: File,
    folder: PathBuf,
}

/// A broker on a thread of this process.
pub struct Broker {
    stopper: Stopper,
    ended: mpsc::Receiver<()>,
    folder: PathBuf,
    _serving: File,
}

fn lock(file: &File, operation: FlockOperation) -> io::Result<()> {
    Ok(retry_on_intr(|| flock(file, operation))?)
}

fn locked(path: &Path, operation: FlockOperation) -> io::Result<File> {
    let file = File::open(path)?;
    lock(&file, operation).map(|()| file)
}

/// There is none on a host with no device. `obstacle` is what kept us from the host's broker.
pub fn take(
    context: &Context,
    mut settings: Settings,
    obstacle: Option<Error>,
) -> Result<Option<(Seat, Option<Broker>)>> {
    let home = folder::open()?;
    let door = locked(&home, LockExclusive)?;
    let (folder, lease, broker) = match find_broker(&home, &settings)? {
        Some((folder, lease)) => (folder, lease, None),
        None => {
            let capture = context.global().capture.as_deref();
            settings.capture = variables::capture(capture).map_err(invalid)?;
            let folder = home.join(format!("{PREFIX}{:08x}", rand::random::<u32>()));
            let wants_any = settings.devices == Devices::All;
            match serve(&folder, settings).inspect_err(|_| remove(&folder)) {
                Ok((lease, broker)) => (folder, lease, Some(broker)),
                Err(Error::Host(ibcm_host::Error::NoDevice)) if wants_any => {
                    context.warn("no RDMA device on this host, so the program will find none");
                    return Ok(None);
                }
                Err(fault) => return Err(explain(obstacle.unwrap_or(fault))),
            }
        }
    };
    lock(&door, Unlock)?;
    Ok(Some((Seat { door, lease, folder }, broker)))
}

fn explain(fault: Error) -> Failure {
    match fault {
        // The usual advice is to try the soft device.
        Error::Host(ibcm_host::Error::UnknownDevice(name)) => Failure::Setup(
            ibcm::ErrorKind::NoDevice,
            format!("no RDMA device or port is named {name:?}; `ibcmctl devices` lists them"),
        ),
        Error::Path { .. } => invalid(format!("{fault}; name another place in TMPDIR")),
        other => broker_failure(other),
    }
}

/// With its lease. Clears away what killed brokers have left.
fn find_broker(home: &Path, settings: &Settings) -> io::Result<Option<(PathBuf, File)>> {
    for entry in fs::read_dir(home)? {
        let entry = entry?;
        let folder = entry.path();
        if !entry.file_name().to_string_lossy().starts_with(PREFIX) {
            continue;
        }
        // This waits for a broker that is stopping.
        let lease = locked(&folder.join("lease"), LockShared);
        if locked(&folder, NonBlockingLockShared).is_ok() {
            remove(&folder);
        } else if let (Ok(lease), Ok(Some(broker))) = (lease, ibcm_broker::about(&socket(&folder)))
            && ports::are_served(settings, &broker)
        {
            return Ok(Some((folder, lease)));
        }
    }
    Ok(None)
}

fn serve(folder: &Path, settings: Settings) -> ibcm_broker::Result<(File, Broker)> {
    fs::create_dir(folder)?;
    let _serving = locked(folder, LockExclusive)?;
    File::create(folder.join("lease"))?;
    let lease = locked(&folder.join("lease"), LockShared)?;
    let server = Server::open(settings, &socket(folder), None)?;
    let (stopper, (running, ended)) = (server.stopper(), mpsc::channel());
    std::thread::Builder::new().name("ibcmd".into()).spawn(move || {
        let _until_the_ports_are_free = running;
        server.run_until_unused(PEERS_PATIENCE).unwrap_or_else(|cause| tracing::error!("{cause}"));
    })?;
    Ok((lease, Broker { stopper, ended, folder: folder.into(), _serving }))
}

fn socket(folder: &Path) -> PathBuf {
    folder.join("socket")
}

fn remove(folder: &Path) {
    let _the_next_run_tries_again = fs::remove_dir_all(folder);
}

impl Seat {
    pub fn socket(&self) -> PathBuf {
        socket(&self.folder)
    }

    /// At another's broker. The last to leave waits until it has stopped.
    pub fn leave(self) -> io::Result<()> {
        lock(&self.door, LockExclusive)?;
        let is_last = lock(&self.lease, NonBlockingLockExclusive).is_ok()
            || lock(&self.lease, NonBlockingLockShared).is_err();
        drop(self.lease);
        if is_last { locked(&self.folder, LockShared).map(drop) } else { Ok(()) }
    }

    /// At our own broker: if nobody else sits there, lets nobody in any more.
    pub fn close_if_last(&self) -> bool {
        lock(&self.lease, NonBlockingLockExclusive).is_ok()
    }

    /// Likewise, once the others have left.
    pub fn close(&self) -> io::Result<()> {
        lock(&self.lease, LockExclusive)
    }
}

impl Broker {
    /// Returns when the peers have been told, and the ports are free.
    pub fn stop(self) {
        self.stopper.stop();
        let _may_time_out = self.ended.recv_timeout(STRANGERS_PATIENCE);
        self.stopper.stop();
        let _always_hangs_up = self.ended.recv();
        remove(&self.folder);
    }
}
