//! Opening a stack. A `Builder` merges the program's settings with the `IBCM_*` variables, opens
//! the ports directly or through ibcmd, and starts the runtime on them.

use std::path::PathBuf;
use std::sync::Arc;

use ibcm_broker::{Host, PrivateBroker, SharedDevices, socket_path};
use ibcm_cm_core::{Choices, RandomChoices};
use ibcm_host::{Settings, SoftwarePort, Variables};
use ibcm_mad::port::MadPort;

use crate::runtime::{ApproveAlternate, Runtime};
use crate::{Devices, Error, ErrorKind, Path, PortAddress, Result, Stack};

/// Opens a [`Stack`] with other settings than the defaults.
///
/// A setting made here overrules its `IBCM_*` variable.
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// let stack = ibcm::Stack::builder().devices("soft".parse()?).early_resends(false).open()?;
/// assert_eq!(stack.ports().len(), 1);
/// # Ok(())
/// # }
/// ```
#[derive(Default)]
#[must_use]
pub struct Builder {
    pub(crate) devices: Option<Devices>,
    pub(crate) variables: Variables,
    hosts: Option<PathBuf>,
    capture: Option<PathBuf>,
    socket: Option<PathBuf>,
    shared_devices: Option<SharedDevices>,
    has_own_broker: bool,
    beside_kernel: Option<bool>,
    own_class: Option<bool>,
    early_resends: Option<bool>,
    prefer_roce_v1: Option<bool>,
    approve_alternate: Option<ApproveAlternate>,
    settings: Settings,
    choices: Option<Box<dyn Choices>>,
}

impl Stack {
    /// Opens the device that `IBCM_DEVICE` names, or else every usable hardware port.
    /// It never falls back to the soft device.
    ///
    /// It fails as [`Builder::open`] does.
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// Opens one device: `mlx5_0`, `rxe0:1`, `ibsim:h2`, `soft:192.0.2.1`, or `soft` for a free
    /// loopback address.
    ///
    /// It fails with [`ErrorKind::InvalidInput`] if `device` is malformed, and otherwise as
    /// [`Builder::open`] does.
    pub fn on(device: &str) -> Result<Self> {
        Self::builder().devices(device.parse()?).open()
    }

    /// Starts a [`Builder`], to open a stack with other settings than the defaults.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// Uses these ports, whatever `IBCM_DEVICE` says.
    pub fn devices(mut self, devices: Devices) -> Self {
        self.devices = Some(devices);
        self
    }

    /// Connects by RoCE v1 where a port has both versions and no gateway is in the way.
    /// A listener takes either. It overrules `IBCM_ROCE_V1`.
    pub fn prefer_roce_v1(mut self, prefer: bool) -> Self {
        self.prefer_roce_v1 = Some(prefer);
        self
    }

    /// Looks for ibcmd at this socket, whatever `IBCM_SOCKET` says. If it serves any of the ports
    /// that are asked for, the stack has those, and takes no CM class itself.
    pub fn socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.socket = Some(path.into());
        self
    }

    /// For tests: takes the devices of a broker in this process, which may then be soft ones.
    #[doc(hidden)]
    pub fn shared_devices(mut self, shared_devices: SharedDevices) -> Self {
        self.shared_devices = Some(shared_devices);
        self
    }

    /// For tests: gives the ports to a broker on a thread of its own, and makes the stack its
    /// client.
    #[doc(hidden)]
    pub fn own_broker(mut self, own: bool) -> Self {
        self.has_own_broker = own;
        self
    }

    /// Uses only ibcm's own version of the CM class, whatever `IBCM_BESIDE_KERNEL` says. Linux's CM
    /// can then be no peer. Without this, a stack runs beside `ib_cm` by itself where it has to.
    pub fn beside_kernel(mut self, beside: bool) -> Self {
        self.beside_kernel = Some(beside);
        self
    }

    /// Demands the CM class, whatever `IBCM_OWN_CLASS` says, as a listener for Linux's clients
    /// must. A port on which `ib_cm` has it then fails with [`ErrorKind::DeviceBusy`].
    pub fn own_class(mut self, own: bool) -> Self {
        self.own_class = Some(own);
        self
    }

    /// Whether CM messages are resent as soon as they look lost, whatever `IBCM_EARLY_RESENDS`
    /// says. They are by default. [`Options`](crate::Options::early_resends) can overrule it.
    pub fn early_resends(mut self, early: bool) -> Self {
        self.early_resends = Some(early);
        self
    }

    /// Decides on an alternate path of a peer's that is not known to lead to that peer; by default
    /// each is refused. `approve` gets the primary path and the alternate, both from us. It runs on
    /// the stack's threads, so it must be quick and must not call the stack.
    pub fn approve_alternates(
        mut self,
        approve: impl Fn(&Path, &Path) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.approve_alternate = Some(Box::new(approve));
        self
    }

    /// Puts something around each port's MADs, such as a [`FaultyPort`](ibcm_mad::port::FaultyPort)
    /// or a [`TappedPort`](ibcm_mad::port::TappedPort). It must not call the stack.
    pub fn wrap_ports(
        mut self,
        wrap: impl Fn(Arc<dyn MadPort>) -> Arc<dyn MadPort> + Send + Sync + 'static,
    ) -> Self {
        self.settings.wrappers.push(Box::new(wrap));
        self
    }

    /// Writes every MAD that is sent or received to this pcap file, whatever `IBCM_CAPTURE` says.
    /// The first stack of a process to name a file replaces it, once that stack is open, and the
    /// others add to it. The file gets mode 0600. One that is neither empty nor a capture is
    /// refused.
    pub fn capture(mut self, file: impl Into<PathBuf>) -> Self {
        self.capture = Some(file.into());
        self
    }

    /// For tests: makes each device in software behave as an adapter does.
    #[doc(hidden)]
    pub fn stand_in(
        mut self,
        wrap: impl Fn(SoftwarePort) -> SoftwarePort + Send + Sync + 'static,
    ) -> Self {
        self.settings.stand_in = Some(Box::new(wrap));
        self
    }

    /// Runs on a soft device that is open already, in place of the one that is named.
    #[doc(hidden)]
    pub fn soft_device(mut self, device: Arc<ibcm_softroce::SoftDevice>) -> Self {
        self.settings.soft_device = Some(device);
        self
    }

    /// For tests: decides comm IDs, PSNs and transaction IDs, which are otherwise unpredictable.
    #[doc(hidden)]
    pub fn choices(mut self, choices: impl Choices + 'static) -> Self {
        self.choices = Some(Box::new(choices));
        self
    }

    /// Reads the GIDs of hosts on InfiniBand from this file, in ibacm's format, whatever
    /// `IBCM_HOSTS` says. An address that it gives to one of our own GIDs is that port's.
    pub fn hosts(mut self, file: impl Into<PathBuf>) -> Self {
        self.hosts = Some(file.into());
        self
    }

    /// Gives the first InfiniBand port one more IP address, whatever `IBCM_ADDRESS` says.
    pub fn address(mut self, address: PortAddress) -> Self {
        self.settings.addresses.push(address);
        self
    }

    /// Caches paths by service ID too, for a fabric that sets quality of service by it.
    pub fn paths_by_service(mut self, by_service: bool) -> Self {
        self.settings.subnet.key_by_service = by_service;
        self
    }

    /// Opens the stack. A hardware port's CM class is claimed when the port is first used.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NoDevice`] if there is no such device, [`ErrorKind::DeviceBusy`] if a soft
    /// device's UDP port is taken, and [`ErrorKind::InvalidInput`] if an `IBCM_*` variable, the
    /// hosts file or the capture file is unusable.
    pub fn open(self) -> Result<Stack> {
        Stack::start(|| self.runtime())
    }

    fn runtime(self) -> Result<Arc<Runtime>> {
        let Self {
            devices,
            variables,
            hosts,
            capture,
            mut socket,
            mut shared_devices,
            has_own_broker,
            beside_kernel,
            own_class,
            early_resends,
            prefer_roce_v1,
            approve_alternate,
            mut settings,
            choices,
        } = self;
        // Children of one parent would otherwise all draw the same numbers.
        rand::rng().reseed().map_err(|cause| Error::new(ErrorKind::Other, cause))?;
        let invalid = |cause: String| Error::new(ErrorKind::InvalidInput, cause);
        settings.class = variables.class(beside_kernel, own_class).map_err(invalid)?;
        let early_resends =
            variables.switch(early_resends, "IBCM_EARLY_RESENDS").map_err(invalid)?;
        settings.prefer_roce_v1 = variables.roce_v1(prefer_roce_v1).map_err(invalid)?;
        settings.devices = variables.devices(devices).map_err(invalid)?;
        settings.hosts = variables.hosts(hosts.as_deref()).map_err(invalid)?;
        settings.addresses = variables.addresses(&settings.addresses).map_err(invalid)?;
        settings.default_tos = variables.tos(None).map_err(invalid)?;
        settings.capture = variables.capture(capture.as_deref()).map_err(invalid)?;
        let choices = choices.unwrap_or_else(|| Box::new(RandomChoices::from_seed(rand::random())));
        let capture = settings.capture.clone();
        if has_own_broker {
            let broker = PrivateBroker::start(std::mem::take(&mut settings))
                .map_err(ibcm_host::Error::from)?;
            (socket, shared_devices) = (Some(broker.socket), Some(broker.shared_devices));
        }
        let opened = Host::open(settings, &socket.unwrap_or_else(socket_path), shared_devices);
        let host = opened.map_err(ibcm_host::Error::from)?;
        let slot = host.slot();
        let runtime =
            Runtime::new(host, slot.into_iter().fold(choices, |it, slot| slot.confine(it)));
        if let Some(approve) = approve_alternate {
            runtime.approve_alternate.get_or_init(|| approve);
        }
        capture.map(|capture| capture.start()).transpose()?;
        runtime.lock().ids.set_early_resends(early_resends.unwrap_or(true));
        if slot.is_some() {
            runtime.lock().ids.report_closed();
        }
        Ok(runtime)
    }
}
