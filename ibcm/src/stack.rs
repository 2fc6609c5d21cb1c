//! The stack: one process's connection manager. A `Stack` is a shared handle that keeps the runtime
//! and its background thread alive. Other modules add its calls to open, connect and listen.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use ibcm_broker::Host;
use ibcm_cm_core::RandomChoices;
use ibcm_host::Losses;
use ibcm_sys::{Generation, PerProcess, ThreadGroup};

use crate::deadline::Deadline;
use crate::resolved::hardware_port;
use crate::runtime::Runtime;
use crate::{Error, PortReport, Result};

/// A connection manager on some of this host's ports. Clones share it.
///
/// It runs until it and everything made from it are dropped. It has one thread of its own, and
/// shares up to four workers, for slow verbs calls, with the other stacks of the process.
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// let stack = ibcm::Stack::on("soft")?; // `Stack::open()` for hardware
/// println!("peers reach us at {:?}", stack.addresses());
///
/// stack.shut_down();
/// assert_eq!(stack.listen("0.0.0.0:0").unwrap_err().kind(), ibcm::ErrorKind::Stopped);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Stack(Arc<Owner>);

/// Stops the runtime when the last handle goes.
struct Owner {
    runtime: Arc<Runtime>,
    background: Option<JoinHandle<()>>,
    born: Generation,
}

/// What a stack has done with MADs since it opened.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Counters {
    /// The MADs that were sent, resent, received and dropped.
    pub mads: ibcm_cm_core::Counters,
    /// The MADs that the device did not take, or whose next hop never answered.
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

impl Drop for Owner {
    fn drop(&mut self) {
        if self.born.is_inherited() {
            return std::mem::forget((self.runtime.clone(), self.background.take()));
        }
        self.runtime.shut_down(&Error::stopped());
        // A panic there has been reported already.
        let _ = self.background.take().map(JoinHandle::join);
        // A worker may be finishing a job, and the ports must be free when we return.
        while Arc::strong_count(&self.runtime) > 1 {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

/// What serves a child of `fork` in place of its parent's runtime, whose locks may be held by
/// threads that the child does not have. It has stopped, and has no ID and no port.
#[cold]
fn inherited() -> &'static Runtime {
    static STOPPED: PerProcess<Arc<Runtime>> = PerProcess::new();
    STOPPED.get_or_init(|| {
        let runtime = Runtime::new(Host::Inherited, Box::new(RandomChoices::from_seed([0; 32])));
        runtime.lock().is_stopped = true;
        runtime
    })
}

impl Stack {
    /// Opens a runtime and starts its background thread. If any thread that `open` starts dies,
    /// such as a soft device's, the stack stops.
    pub(crate) fn start(open: impl FnOnce() -> Result<Arc<Runtime>>) -> Result<Self> {
        let group = ThreadGroup::default();
        let runtime = group.enter(open)?;
        let failing = Arc::downgrade(&runtime);
        group.on_panic(move |name| {
            if let Some(runtime) = failing.upgrade() {
                runtime.fail(format!("the stack's thread {name} has died"));
            }
        });
        let driven = runtime.clone();
        let background = Some(ibcm_sys::spawn("ibcm", move || driven.run_background())?);
        Ok(Self(Arc::new(Owner { runtime, background, born: Generation::current() })))
    }

    /// Describes each port as it is now. To find out whether a port's CM class can be had, it
    /// takes that class for a moment.
    #[doc(alias = "ibv_query_port")]
    pub fn ports(&self) -> Vec<PortReport> {
        self.runtime().host.survey()
    }

    /// The names of its hardware devices, as libibverbs has them.
    #[doc(alias("rdma_get_devices", "ibv_get_device_list"))]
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

    /// Whether this process inherited the stack from its parent, through `fork`. All calls on it
    /// and on what was made from it then fail, and dropping them tells no peer.
    pub fn is_inherited(&self) -> bool {
        self.0.born.is_inherited()
    }

    /// How often a device of this name has been removed while the stack ran.
    #[doc(hidden)]
    pub fn removals(&self, device: &str) -> u64 {
        self.runtime().lock().removals.get(device).copied().unwrap_or(0)
    }

    /// The stack's counts of MADs, connections and pooled queue pairs.
    pub fn counters(&self) -> Counters {
        let core = self.runtime().lock();
        let (mads, connections) = (core.ids.counters(), core.ids.connection_count());
        let pooled = core.pools.count();
        drop(core);
        let Losses { unsent, malformed_frames, wrong_keys } = self.runtime().host.losses();
        Counters { mads, connections, pooled, unsent, malformed_frames, wrong_keys }
    }

    /// Ends every connection and request, and tells the peers, without waiting for their answers.
    /// Calls that are waiting, and all later ones, fail with
    /// [`Stopped`](crate::ErrorKind::Stopped).
    pub fn shut_down(&self) {
        self.runtime().shut_down(&Error::stopped());
    }

    /// Shuts down, and goes on resending until the peers have answered, for at most `timeout`.
    /// Returns whether none is still awaited.
    pub fn shut_down_gracefully(&self, timeout: Duration) -> bool {
        self.runtime().shut_down_gracefully(Deadline::after(timeout))
    }

    /// Fills every [pool](crate::Options::pool) now, on this thread. Left alone, the stack does so
    /// whenever connecting pauses.
    ///
    /// It fails with the device's error, such as
    /// [`OutOfResources`](crate::ErrorKind::OutOfResources), if a queue pair cannot be made.
    pub fn fill_pools(&self) -> Result<()> {
        while self.runtime().refill(None)? {}
        Ok(())
    }

    /// For tests: whether it is a broker's client.
    #[doc(hidden)]
    pub fn is_brokered(&self) -> bool {
        self.runtime().host.slot().is_some()
    }

    #[inline]
    pub(crate) fn runtime(&self) -> &Runtime {
        if self.is_inherited() { inherited() } else { &self.0.runtime }
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stack").finish_non_exhaustive()
    }
}
