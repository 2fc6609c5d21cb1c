//! The host that lives in a broker.

mod calls;
mod line;
mod receiving;
mod taps;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcm_addr::Hosts;
use ibcm_cm_core::PortId;
use ibcm_datapath::Device;
use ibcm_host::{Devices, Host, LocalHost, News, Settings};
use ibcm_mad::port::{HardwarePort, PortTables};
use line::Line;
use parking_lot::Mutex;
use taps::Taps;

use crate::protocol::FromBroker;
use crate::socket::Visit;
use crate::{About, Error, Result, ServedPort, Slot};

/// How long a call waits for a broker that is stopped or restarting.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);

type Lent = (Device, Arc<dyn PortTables>);

/// The devices of a [`Server`](crate::Server), for clients in its process.
#[derive(Clone)]
pub struct Lender {
    ports: HashMap<PortId, Lent>,
    _kept: Option<Arc<dyn Send + Sync>>,
}

impl Lender {
    pub(crate) fn new(ports: HashMap<PortId, Lent>) -> Self {
        Self { ports, _kept: None }
    }

    /// Has its clients keep something alive, such as the server's thread.
    pub(crate) fn keeping(self, kept: impl Send + Sync + 'static) -> Self {
        Self { _kept: Some(Arc::new(kept)), ..self }
    }
}

/// The ports of a broker, as one of its clients has them.
pub struct BrokerHost {
    line: Arc<Line>,
    ports: Vec<ServedPort>,
    hosts: Hosts,
    /// On RoCE the kernel has all the answers, so the broker need not be asked for them.
    roce: Option<LocalHost>,
    devices: Mutex<Vec<Device>>,
    taps: Option<Taps>,
    news: Mutex<Vec<News>>,
    /// For a packet from the broker.
    room: Mutex<Vec<u8>>,
    /// Last, as it may wait for the line to close.
    lender: Option<Lender>,
}

/// A host in either form.
pub struct Opened {
    /// The host.
    pub host: Arc<dyn Host>,
    /// If it is a broker's, where our comm IDs must lie.
    pub slot: Option<Slot>,
}

/// The device and the number in the name of a hardware port.
fn parts(port: &ServedPort) -> Option<(&str, u8)> {
    port.name.rsplit_once(':').and_then(|(device, number)| Some((device, number.parse().ok()?)))
}

/// The broker's ports that the settings ask for.
fn wanted(settings: &Settings, broker: &About, is_lent: bool) -> Vec<ServedPort> {
    let is_wanted = |served: &&ServedPort| match (&settings.devices, parts(served)) {
        _ if is_lent => true,
        (Devices::All, _) => true,
        (Devices::Hardware { name, port }, Some((device, number))) => {
            name == device && port.is_none_or(|port| port == number)
        }
        _ => false,
    };
    let speaks_ours = broker.beside_kernel || !settings.beside_kernel;
    broker.ports.iter().filter(is_wanted).filter(|_| speaks_ours).cloned().collect()
}

impl BrokerHost {
    /// Uses the broker at `socket` if one lives there and serves any of the ports that are asked
    /// for, and then only its ports. Otherwise the host lives in this process.
    pub fn open_or_local(
        settings: Settings,
        socket: &Path,
        lender: Option<Lender>,
    ) -> Result<Opened> {
        let is_hardware = matches!(settings.devices, Devices::All | Devices::Hardware { .. });
        let visit = (is_hardware || lender.is_some())
            .then(|| Visit::start(socket, Instant::now() + PATIENCE));
        let local = |host| Opened { host: Arc::new(host), slot: None };
        match visit.unwrap_or(Ok(None)) {
            Ok(Some((visit, FromBroker::About(broker)))) => {
                let ports = wanted(&settings, &broker, lender.is_some());
                if !ports.is_empty() {
                    let host = Self::enter(visit, socket, ports, settings, lender)?;
                    return Ok(Opened { slot: Some(host.line.slot()), host: Arc::new(host) });
                }
            }
            Ok(Some((_, FromBroker::OtherNamespace(broker)))) => {
                if !wanted(&settings, &broker, lender.is_some()).is_empty() {
                    return Err(Error::OtherNamespace(socket.into()));
                }
            }
            Ok(Some(_)) => return Err(Error::Garbled),
            Ok(None) => {}
            // The file may be stale, or its broker may serve other ports.
            Err(denial @ Error::Denied(_)) => {
                let host = LocalHost::open(settings)?;
                let is_of_use = host.survey().iter().any(|port| port.obstacle.is_none());
                return is_of_use.then(|| local(host)).ok_or(denial);
            }
            Err(other) => return Err(other),
        }
        Ok(local(LocalHost::open(settings)?))
    }

    fn enter(
        visit: Visit,
        socket: &Path,
        ports: Vec<ServedPort>,
        settings: Settings,
        lender: Option<Lender>,
    ) -> Result<Self> {
        if !settings.addresses.is_empty() {
            tracing::warn!("through ibcmd, the port's addresses are ibcmd's to set");
        }
        let mut own = Settings::default();
        own.prefer_roce_v1 = settings.prefer_roce_v1;
        own.borrowed = ports.iter().map(|port| (port.id, port.name.clone())).collect();
        let roce = lender.is_none().then(|| LocalHost::open(own)).transpose()?;
        let roce = roce.filter(|host| host.is_all_roce() && host.port_names().len() == ports.len());
        let line = Arc::new(Line::enter(visit, socket, ports.clone())?);
        let tables = |port: &ServedPort| -> Result<Arc<dyn PortTables>> {
            if let Some((_, tables)) = lender.as_ref().and_then(|lender| lender.ports.get(&port.id))
            {
                return Ok(tables.clone());
            }
            let found = HardwarePort::all()?
                .into_iter()
                .find(|it| Some((it.device(), it.number())) == parts(port));
            Ok(Arc::new(found.ok_or_else(|| ibcm_host::Error::UnknownDevice(port.name.clone()))?))
        };
        let taps = Taps::if_needed(&line, &ports, &settings, tables)?;
        let (devices, news, room) = Default::default();
        Ok(Self { line, ports, hosts: settings.hosts, roce, devices, taps, news, room, lender })
    }

    /// The ports of one device share its context.
    fn open_device(&self, port: PortId) -> ibcm_host::Result<Device> {
        if let Some((device, _)) = self.lender.as_ref().and_then(|lender| lender.ports.get(&port)) {
            return Ok(device.clone());
        }
        if let Some(roce) = &self.roce {
            return roce.device(port);
        }
        let name = self.ports.iter().find(|served| served.id == port).and_then(parts);
        let (name, _) = name.ok_or(Error::Garbled)?;
        let mut devices = self.devices.lock();
        if let Some(device) = devices.iter().find(|device| device.name() == name) {
            return Ok(device.clone());
        }
        let device = Device::open_verbs(name)?;
        devices.push(device.clone());
        Ok(device)
    }
}
