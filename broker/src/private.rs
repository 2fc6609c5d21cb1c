//! A broker on a thread of this process, for tests.
//!
//! It lets a test run the client and the server against a soft device, with no `ibcmd` process.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use ibcm_host::Settings;

use crate::{Metrics, Result, Server, SharedDevices, Stopper};

/// A broker on a thread of this process, at a socket of its own. It can serve a soft device.
/// It runs until it and its clients are dropped.
pub struct PrivateBroker {
    /// Its socket.
    pub socket: PathBuf,
    /// The devices, which each client must be given when it opens its host.
    pub shared_devices: SharedDevices,
    /// Its counters.
    pub metrics: Arc<Metrics>,
}

struct Running {
    folder: PathBuf,
    thread: Option<(Stopper, JoinHandle<()>)>,
}

impl PrivateBroker {
    /// Starts a broker with its socket in a new temporary folder.
    pub fn start(settings: Settings) -> Result<Self> {
        let folder = std::env::temp_dir().join(format!("ibcm-{:016x}", rand::random::<u64>()));
        let (socket, mut running) = (folder.join("socket"), Running { folder, thread: None });
        let server = Server::open(settings, &socket, None)?;
        let (shared_devices, metrics, stopper) =
            (server.shared_devices()?, server.metrics(), server.stopper());
        let run = move || {
            server
                .run_until_unused(Default::default())
                .unwrap_or_else(|cause| tracing::error!("{cause}"))
        };
        running.thread = Some((stopper, ibcm_sys::spawn("ibcmd", run)?));
        Ok(Self { socket, shared_devices: shared_devices.keeping(running), metrics })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some((stopper, thread)) = self.thread.take() {
            stopper.stop();
            let _ = thread.join();
        }
        let _ = std::fs::remove_dir_all(&self.folder);
    }
}
