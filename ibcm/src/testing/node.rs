//! A host of a test network, which can be killed and restarted. A node keeps its cable, and so its
//! address, while its stack is replaced.

use std::fmt;
use std::net::IpAddr;

use ibcm_datapath::AsyncEvent;
use ibcm_softroce::Cable;
use ibcm_sys::Mutex;

use crate::runtime::flush;
use crate::{Builder, Devices, Error, ErrorKind, Result, SoftConfig, Stack};

/// The nodes avoid RoCE's UDP port, which Linux's rxe holds on every address once it is in use.
const UDP_PORT: u16 = 14791;

type Configure = Box<dyn Fn(Builder) -> Builder + Send + Sync>;

/// A host of a [`Network`](super::Network).
///
/// Dropping it is no fault: its stack runs for as long as anything made from it lives.
pub struct Node {
    pub(super) cable: Cable,
    address: IpAddr,
    configure: Configure,
    stack: Mutex<Stack>,
}

impl Node {
    pub(super) fn start(cable: Cable, configure: Configure) -> Result<Self> {
        let stack = Mutex::new(boot(&cable, &configure)?);
        let address = cable.address().ok_or_else(not_soft)?;
        Ok(Self { cable, address, configure, stack })
    }

    /// Its stack. After a [`restart`](Self::restart) that is a new one.
    pub fn stack(&self) -> Stack {
        self.stack.lock().clone()
    }

    /// Its address, which never changes.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// Cuts its power: it tells no peer, and answers nothing. Calls on its stack, and on all that
    /// was made from that, fail with [`ErrorKind::Stopped`], so the code that ran on it can end.
    pub fn kill(&self) {
        self.power_off(&self.stack.lock());
    }

    /// Freezes its device, as when a virtual machine is paused: it answers and sends nothing, and
    /// what comes for it waits, as far as its receive buffer goes. Its stack's own timers and your
    /// code run on.
    pub fn pause(&self) {
        self.cable.set_paused(true);
    }

    /// Undoes a [`pause`](Self::pause). It then acts on all that has come meanwhile.
    pub fn resume(&self) {
        self.cable.set_paused(false);
    }

    /// Kills it if it runs, and starts a new stack with the same address and GUID that remembers
    /// nothing, as a reboot does. What was made from the old stack need not be dropped first.
    ///
    /// It fails as [`Builder::open`] does.
    pub fn restart(&self) -> Result<Stack> {
        let mut stack = self.stack.lock();
        self.power_off(&stack);
        *stack = boot(&self.cable, &self.configure)?;
        Ok(stack.clone())
    }

    /// Does what [`force_qp_error`](super::force_qp_error) does to each of its connections, streams
    /// and async ones included, whoever holds them.
    pub fn force_qp_errors(&self) {
        let stack = self.stack();
        let failed: Vec<_> = stack.runtime().step(|core, now| {
            let keys: Vec<_> = core.by_qp.values().copied().collect();
            keys.iter().for_each(|&key| core.follow_async_event(now, key, AsyncEvent::Fatal));
            keys.into_iter().filter_map(|key| core.entry(key).ok()?.qp.clone()).collect()
        });
        failed.iter().for_each(flush);
    }

    fn power_off(&self, stack: &Stack) {
        self.cable.unplug();
        stack.shut_down();
    }
}

fn boot(cable: &Cable, configure: &Configure) -> Result<Stack> {
    let mut builder = configure(Stack::builder());
    let config = match builder.devices.take() {
        None => SoftConfig::loopback(),
        Some(Devices::Soft(config)) => config,
        Some(_) => return Err(not_soft()),
    };
    builder.variables = ibcm_host::Variables::Ignored;
    builder.devices(Devices::Soft(config.udp_port(UDP_PORT).cable(cable.clone()))).open()
}

fn not_soft() -> Error {
    Error::new(ErrorKind::InvalidInput, "a node of a test network needs a soft device of its own")
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(&self.address).finish()
    }
}
