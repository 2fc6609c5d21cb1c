//! The stack: one process's connection manager, and how it is opened and shut down.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use ibcm_host::Losses;
use ibcm_sys::Generation;

use crate::cm::EventChannel;
use crate::connection::keep_house;
use crate::deadline::Deadline;
use crate::minder::{Minder, mind};
use crate::resolved::hardware_port;
use crate::runtime::Runtime;
use crate::{Builder, Domain, Error, ErrorKind, PortReport, Result};

/// Queue pair transitions are slow on hardware, so one of them must not hold up every disconnect.
const WORKERS: usize = 2;

/// A connection manager on some of this host's ports. Clones share it.
///
/// It runs until it and everything made from it are dropped, on a fixed number of threads.
#[derive(Clone)]
pub struct Stack(Arc<Threads>);

struct Threads {
    runtime: Arc<Runtime>,
    running: Vec<JoinHandle<()>>,
    born: Generation,
}

/// What a stack has done with MADs since it opened.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Counters {
    /// Those sent, resent, received and dropped.
    pub mads: ibcm_cm_core::Counters,
    /// Those that the device did not take, or whose next hop never answered.
    pub unsent: u64,
    /// ARP and ND frames that were malformed.
    pub malformed_frames: u64,
    /// Packets with a wrong Q_Key or P_Key, on a soft device. Hardware counts them in sysfs.
    pub wrong_keys: u64,
    /// Connections held now, closing ones included.
    pub connections: usize,
    /// Queue pairs that wait in [pools](crate::Options::pool) now.
    pub pooled: usize,
}

impl Threads {
    fn spawn(&mut self, name: &str, work: fn(&Runtime)) -> Result<()> {
        /// Without one of its threads the stack cannot work, and nobody should wait for it.
        struct Vital(Arc<Runtime>);
        impl Drop for Vital {
            fn drop(&mut self) {
                if !self.0.with(|state, _| state.stopped) {
                    let ours = std::thread::current();
                    let dead = self.0.minder.crew.casualty().or(ours.name()).unwrap_or_default();
                    let cause = format!("the stack's thread {dead} has died");
                    tracing::error!("{cause}");
                    self.0.shut_down_for(&Error::new(ErrorKind::Stopped, cause));
                }
            }
        }
        let runtime = self.runtime.clone();
        self.running.push(ibcm_sys::spawn(name, move || work(&Vital(runtime).0))?);
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if self.born.is_inherited() {
            return std::mem::forget((self.runtime.clone(), std::mem::take(&mut self.running)));
        }
        self.runtime.shut_down();
        for thread in self.running.drain(..) {
            let _a_panic_was_reported_then = thread.join();
        }
    }
}

impl Stack {
    /// Every thread that `open` starts is vital to the stack, as are its own.
    pub(crate) fn start(open: impl FnOnce() -> Result<Runtime>) -> Result<Self> {
        let minder = Arc::<Minder>::default();
        minder.prepare()?;
        minder.crew.hire(|| {
            let mut runtime = open()?;
            runtime.minder = minder.clone();
            Self::run(runtime)
        })
    }

    fn run(runtime: Runtime) -> Result<Self> {
        let mut threads = Threads {
            runtime: Arc::new(runtime),
            running: Vec::new(),
            born: Generation::current(),
        };
        threads.spawn("ibcm-receive", Runtime::receive)?;
        threads.spawn("ibcm-minder", mind)?;
        (0..WORKERS).try_for_each(|_| threads.spawn("ibcm-worker", keep_house))?;
        Ok(Self(Arc::new(threads)))
    }

    /// Opens the device that `IBCM_DEVICE` names, or else every usable hardware port.
    /// It never falls back to the soft device.
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// Opens one device: `mlx5_0`, `rxe0:1`, `ibsim:h2`, `soft:192.0.2.1`, or `soft` for a free
    /// loopback address.
    pub fn on(device: &str) -> Result<Self> {
        Self::builder().devices(device.parse()?).open()
    }

    /// For other settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Describes each port as it is now. To find out whether a port's CM class can be had, it
    /// takes that class for a moment.
    pub fn ports(&self) -> Vec<PortReport> {
        self.runtime().host.survey()
    }

    /// The names of its hardware devices, as libibverbs has them.
    pub fn device_names(&self) -> Vec<String> {
        let ports = self.runtime().host.port_names().into_iter();
        let mut names: Vec<_> =
            ports.filter_map(|(_, name)| Some(hardware_port(&name)?.0)).collect();
        names.dedup();
        names
    }

    /// The IP addresses at which peers can reach this stack now.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let usable = self.ports().into_iter().filter(|port| port.obstacle.is_none());
        let mut addresses: Vec<IpAddr> = usable.flat_map(|port| port.addresses).collect();
        addresses.sort_by_key(|&ip| (ibcm_host::addr::is_link_local(ip), ip));
        addresses.dedup();
        addresses
    }

    /// The protection domain that connections at this local address get. With it, pools and shared
    /// queues can be made before the first of them.
    pub fn domain(&self, local: IpAddr) -> Result<Domain> {
        if local.is_unspecified() {
            return Err(Error::new(ErrorKind::InvalidInput, "a wildcard names no device"));
        }
        let id = self.event_channel().create_id()?;
        id.bind((local, 0))?;
        id.domain()
    }

    /// Whether this process has it from its parent, through `fork`. All calls on it and on what was
    /// made from it then fail, and dropping them tells nobody.
    pub fn is_inherited(&self) -> bool {
        self.0.born.is_inherited()
    }

    /// How often a device of this name has been removed while the stack ran.
    #[doc(hidden)]
    pub fn removals(&self, device: &str) -> u64 {
        self.runtime().with(|state, _| state.removals.get(device).copied().unwrap_or(0))
    }

    /// Makes a channel for IDs of your own.
    pub fn event_channel(&self) -> EventChannel {
        EventChannel::new(self)
    }

    /// What it has done with MADs.
    pub fn counters(&self) -> Counters {
        let (mads, connections) = self
            .runtime()
            .with(|state, _| (state.manager.counters(), state.manager.connection_count()));
        let Losses { unsent, malformed_frames, wrong_keys } = self.runtime().host.losses();
        let pooled = self.runtime().spares.count();
        Counters { mads, connections, pooled, unsent, malformed_frames, wrong_keys }
    }

    /// Ends every connection and request, and tells the peers, without waiting for their answers.
    /// Calls that are waiting, and all later ones, fail with [`ErrorKind::Stopped`].
    pub fn shut_down(&self) {
        self.runtime().shut_down();
    }

    /// Likewise, but goes on resending until the peers have answered, for at most `timeout`.
    /// Returns whether none is still awaited.
    pub fn shut_down_gracefully(&self, timeout: Duration) -> bool {
        self.runtime().shut_down_by(Deadline::after(timeout))
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        if self.is_inherited() { crate::inherited::runtime() } else { &self.0.runtime }
    }

    pub(crate) fn require_same(&self, other: &Self) -> Result<()> {
        let same = Arc::ptr_eq(&self.0, &other.0);
        same.then_some(()).ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, "the channel belongs to another stack")
        })
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stack").finish_non_exhaustive()
    }
}
