//! The client's side of the broker's socket. [`Host`](crate::Host) forwards its calls here.
//!
//! This file finds a broker and registers with it. `calls` turns calls into messages, `receiving`
//! turns the broker's messages into inputs for the stack, and `conn` holds the sockets and restores
//! the client's state after the broker restarts.

mod calls;
mod conn;
mod leased_ports;
mod port_filter;
mod receiving;
mod taps;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use conn::BrokerConn;
use ibcm_cm_core::PortId;
use ibcm_host::addr::Hosts;
use ibcm_host::{ClassChoice, Devices, ErrorKind, LocalHost, Settings};
use ibcm_mad::port::PortTables;
use ibcm_sys::{Mutex, Poller};
use port_filter::PortFilter;
use taps::{Tap, Taps};

use crate::protocol::{FromBroker, MAX_BROKER_PACKET};
use crate::socket::{BlockingConn, CALL_TIMEOUT, Inbox};
use crate::{Error, Result, ServedPort, SharedDevices, Slot};

const PACKETS_PER_READ: usize = 8;

/// A process's connection to a broker, through which it uses the broker's ports.
pub struct Client {
    conn: Arc<BrokerConn>,
    hosts: Hosts,
    /// This process's default type of service, which overrides the broker's.
    default_tos: Option<u8>,
    /// This process's own view of the ports, which takes no CM class. It opens their devices and
    /// notices changes. On RoCE it also resolves addresses and paths, because the kernel has those
    /// answers. It is `None` with shared devices.
    own: Option<LocalHost>,
    taps: Option<Taps>,
    inbox: Mutex<Inbox<PACKETS_PER_READ>>,
    /// This field is declared last, because dropping it may wait until `conn` has closed.
    shared_devices: Option<SharedDevices>,
}

/// A broker that has greeted us, and those of its ports that we want.
pub(crate) struct Found {
    conn: BlockingConn,
    filter: PortFilter,
    ports: Vec<ServedPort>,
    is_beside_kernel: bool,
}

fn numbers(ports: &[ServedPort]) -> Vec<(PortId, String)> {
    ports.iter().map(|port| (port.id, port.name.clone())).collect()
}

impl Client {
    /// The broker at `socket`, if one lives there and serves any of the ports that are asked for.
    pub(crate) fn find(
        settings: &Settings,
        socket: &Path,
        has_shared_devices: bool,
    ) -> Result<Option<Found>> {
        if !has_shared_devices
            && !matches!(settings.devices, Devices::All | Devices::Hardware { .. })
        {
            return Ok(None);
        }
        let devices = (!has_shared_devices).then(|| settings.devices.clone());
        let filter = PortFilter { devices, beside_kernel: settings.class.is_beside_kernel() };
        match BlockingConn::start(socket, Instant::now() + CALL_TIMEOUT)? {
            Some((_, FromBroker::About(broker) | FromBroker::OtherNamespace(broker)))
                if filter.beside_kernel && !crate::has_own_version(socket, &broker) =>
            {
                Ok(None)
            }
            Some((conn, FromBroker::About(broker))) => {
                let ports = filter.among(&broker);
                let is_beside_kernel = broker.beside_kernel;
                Ok((!ports.is_empty()).then_some(Found { conn, filter, ports, is_beside_kernel }))
            }
            Some((_, FromBroker::OtherNamespace(broker))) if filter.among(&broker).is_empty() => {
                Ok(None)
            }
            Some((_, FromBroker::OtherNamespace(_))) => Err(Error::OtherNamespace(socket.into())),
            Some(_) => Err(Error::Garbled),
            None => Ok(None),
        }
    }

    pub(crate) fn enter(
        Found { conn, filter, ports, is_beside_kernel }: Found,
        socket: &Path,
        settings: Settings,
        shared_devices: Option<SharedDevices>,
    ) -> Result<Self> {
        if !settings.addresses.is_empty() {
            tracing::warn!("through ibcmd, the port's addresses are ibcmd's to set");
        }
        let mut own = Settings::default();
        own.prefer_roce_v1 = settings.prefer_roce_v1;
        (own.is_borrowed, own.numbers) = (true, numbers(&ports));
        let own = shared_devices.is_none().then(|| LocalHost::open(own)).transpose()?;
        let poller = match &own {
            Some(own) => own.poller().clone(),
            None => Arc::new(Poller::new()?),
        };
        let conn = Arc::new(BrokerConn::enter(conn, socket, filter, ports.clone(), poller)?);
        let lacks_class = |port: &&ServedPort| {
            conn.reach(port.id).map_or(is_beside_kernel, |it| !it.owns_class())
        };
        if let (ClassChoice::Own, Some(port)) = (settings.class, ports.iter().find(lacks_class)) {
            let cause = format!(
                "ibcmd leaves the CM class of {} to the kernel; do without `--own-class` or IBCM_OWN_CLASS, or give that to ibcmd",
                port.name
            );
            return Err(ibcm_host::Error::Broker { kind: ErrorKind::DeviceBusy, cause }.into());
        }
        let Settings { hosts, default_tos, capture, wrappers, .. } = settings;
        let taps = Taps::if_needed(&conn, capture, wrappers);
        let inbox = Mutex::new(Inbox::new(MAX_BROKER_PACKET));
        let client = Self { conn, hosts, default_tos, own, taps, inbox, shared_devices };
        for (taps, port) in
            client.taps.iter().flat_map(|taps| ports.iter().map(move |it| (taps, it.id)))
        {
            taps.get_or_open(port, || client.tables(port))?;
        }
        Ok(client)
    }

    fn tables(&self, port: PortId) -> Option<Arc<dyn PortTables>> {
        match &self.own {
            Some(own) => own.tables(port).ok(),
            None => Some(self.shared_devices.as_ref()?.ports.get(&port)?.1.clone()),
        }
    }

    /// Returns a port's tap, if taps are in use. A port that was added after the client started
    /// gets its tap here, with its first MAD.
    fn tap(&self, port: PortId) -> Option<(&Taps, Arc<Tap>)> {
        let taps = self.taps.as_ref()?;
        Some((taps, taps.get_or_open(port, || self.tables(port)).ok()??))
    }

    pub(crate) fn slot(&self) -> Slot {
        self.conn.slot()
    }

    pub(crate) fn poller(&self) -> &Arc<Poller> {
        &self.conn.poller
    }

    /// The client's own view of the ports, if it can resolve addresses without the broker.
    fn roce(&self) -> Option<&LocalHost> {
        self.own.as_ref().filter(|own| own.is_all_roce())
    }

    /// Updates `own` to the broker's current list of ports.
    fn follow_ports(&self) {
        if let Some(own) = &self.own {
            own.borrow(numbers(&self.conn.state.lock().ports));
        }
    }
}
