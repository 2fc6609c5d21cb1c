//! Private brokers, for `run` on ports that the host's broker does not serve. The first `run` of a
//! user starts a broker in its supervisor, and later ones share it. Each holds a lease, and the
//! broker stops after the last lease is released.
//!
//! Three kinds of file lock coordinate them, so a killed `run` leaves no lock behind:
//! - The user's folder is locked by whoever is taking or releasing a lease.
//! - A broker's lease file has a shared lock for each lease. Its supervisor locks it exclusively to
//!   stop the broker.
//! - A broker's own folder is locked until the broker has released its ports.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use ibcm_broker::{Error, Server, Stopper};
use ibcm_host::Variables::Environment;
use ibcm_host::{Devices, Settings};
use rustix::fs::FlockOperation::{
    self, LockExclusive, LockShared, NonBlockingLockExclusive, NonBlockingLockShared, Unlock,
};
use rustix::fs::flock;
use rustix::io::retry_on_intr;

use super::{folder, ports};
use crate::failure::{broker_failure, invalid};
use crate::{Context, Failure, Result};

const PREFIX: &str = "broker-";
/// How long peers have to answer the last DREQs and REJs.
const PEER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a stopping broker waits for clients that no `run` started.
const OTHER_CLIENTS_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Lease {
    user_folder: File,
    lease_file: File,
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

/// Takes a lease, and starts a broker if none serves the ports. Returns `None` on a host with no
/// device. `host_broker_error` says why the host's broker could not be used.
pub fn take(
    context: &Context,
    mut settings: Settings,
    host_broker_error: Option<Error>,
) -> Result<Option<(Lease, Option<Broker>)>> {
    let home = folder::open()?;
    let user_folder = locked(&home, LockExclusive)?;
    let (folder, lease_file, broker) = match find_broker(&home, &settings)? {
        Some((folder, lease_file)) => (folder, lease_file, None),
        None => {
            let capture = context.global().capture.as_deref();
            settings.capture = Environment.capture(capture).map_err(invalid)?;
            let folder = home.join(format!("{PREFIX}{:08x}", rand::random::<u32>()));
            let wants_any = settings.devices == Devices::All;
            let served = serve(&folder, settings);
            if served.is_err() {
                remove(&folder);
            }
            match served {
                Ok((lease_file, broker)) => (folder, lease_file, Some(broker)),
                Err(Error::Host(ibcm_host::Error::NoDevice)) if wants_any => {
                    context.warn("no RDMA device on this host, so the program will find none");
                    return Ok(None);
                }
                Err(error) => return Err(explain(host_broker_error.unwrap_or(error))),
            }
        }
    };
    lock(&user_folder, Unlock)?;
    Ok(Some((Lease { user_folder, lease_file, folder }, broker)))
}

fn explain(error: Error) -> Failure {
    match error {
        // The library's own message would suggest the soft device, so this one replaces it.
        Error::Host(ibcm_host::Error::UnknownDevice(name)) => Failure::Setup(
            ibcm::ErrorKind::NoDevice,
            format!("no RDMA device or port is named {name:?}; `ibcmctl devices` lists them"),
        ),
        Error::Path { .. } => invalid(format!("{error}; name another place in TMPDIR")),
        other => broker_failure(other),
    }
}

/// Finds a broker for these ports, and locks its lease file. Clears away what killed brokers have
/// left.
fn find_broker(home: &Path, settings: &Settings) -> io::Result<Option<(PathBuf, File)>> {
    for entry in fs::read_dir(home)? {
        let entry = entry?;
        let folder = entry.path();
        if !entry.file_name().to_string_lossy().starts_with(PREFIX) {
            continue;
        }
        // This waits for a broker that is stopping.
        let lease_file = locked(&folder.join("lease"), LockShared);
        if locked(&folder, NonBlockingLockShared).is_ok() {
            remove(&folder);
        } else if let (Ok(lease_file), Ok(Some(broker))) =
            (lease_file, ibcm_broker::about(&socket(&folder)))
            && ports::are_served(settings, &socket(&folder), &broker)
        {
            return Ok(Some((folder, lease_file)));
        }
    }
    Ok(None)
}

fn serve(folder: &Path, settings: Settings) -> ibcm_broker::Result<(File, Broker)> {
    fs::create_dir(folder)?;
    let _serving = locked(folder, LockExclusive)?;
    File::create(folder.join("lease"))?;
    let lease_file = locked(&folder.join("lease"), LockShared)?;
    let server = Server::open(settings, &socket(folder), None)?;
    let (stopper, (running, ended)) = (server.stopper(), mpsc::channel());
    std::thread::Builder::new().name("ibcmd".into()).spawn(move || {
        // Dropping it tells `stop` that the ports are free.
        let _running = running;
        server.run_until_unused(PEER_TIMEOUT).unwrap_or_else(|cause| tracing::error!("{cause}"));
    })?;
    Ok((lease_file, Broker { stopper, ended, folder: folder.into(), _serving }))
}

fn socket(folder: &Path) -> PathBuf {
    folder.join("socket")
}

fn remove(folder: &Path) {
    // On a failure the next `run` tries again.
    let _ = fs::remove_dir_all(folder);
}

impl Lease {
    pub fn socket(&self) -> PathBuf {
        socket(&self.folder)
    }

    /// Releases a lease on another `run`'s broker. The last to do so waits until that has stopped.
    pub fn release(self) -> io::Result<()> {
        lock(&self.user_folder, LockExclusive)?;
        let is_last = lock(&self.lease_file, NonBlockingLockExclusive).is_ok()
            || lock(&self.lease_file, NonBlockingLockShared).is_err();
        drop(self.lease_file);
        if is_last { locked(&self.folder, LockShared).map(drop) } else { Ok(()) }
    }

    /// Closes our own broker to new leases, unless another `run` has one.
    pub fn close_if_last(&self) -> bool {
        lock(&self.lease_file, NonBlockingLockExclusive).is_ok()
    }

    /// Waits until no other `run` has a lease on our own broker, and closes it to new ones.
    pub fn close(&self) -> io::Result<()> {
        lock(&self.lease_file, LockExclusive)
    }
}

impl Broker {
    /// Returns when the peers have been told, and the ports are free.
    pub fn stop(self) {
        self.stopper.stop();
        let _ = self.ended.recv_timeout(OTHER_CLIENTS_TIMEOUT);
        self.stopper.stop();
        let _ = self.ended.recv();
        remove(&self.folder);
    }
}
