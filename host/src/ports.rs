//! Finds the ports that the settings select, at the start and after each change of devices.
//!
//! A port that is removed and comes back gets the same [`PortId`], because IDs go by name.

use std::ops::Deref;
use std::sync::Arc;

use ibcm_cm_core::PortId;
use ibcm_mad::port::HardwarePort;
use ibcm_softroce::SoftDevice;
use ibcm_sys::Poller;

use crate::class::ClassPolicy;
use crate::port::{Kind, Port};
use crate::subnet::Subnet;
use crate::{Devices, Error, Result, SoftwarePort, StandIn};

/// The ports at one moment.
#[derive(Clone, Default)]
pub(crate) struct Ports(Arc<[Arc<Port>]>);

impl Deref for Ports {
    type Target = [Arc<Port>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl FromIterator<Arc<Port>> for Ports {
    fn from_iter<I: IntoIterator<Item = Arc<Port>>>(ports: I) -> Self {
        Self(ports.into_iter().collect())
    }
}

impl Ports {
    pub fn by_id(&self, id: PortId) -> Result<&Arc<Port>> {
        self.iter().find(|port| port.id == id).ok_or(Error::DeviceRemoved)
    }

    pub fn subnets(&self) -> impl Iterator<Item = (&Port, &Subnet)> {
        self.iter().filter_map(|port| Some((&**port, port.claim.get()?.subnet.as_ref()?)))
    }
}

/// Which ports are wanted, and how.
pub(crate) struct Selection {
    pub devices: Devices,
    /// `None` if a broker owns the ports. Only those in `numbers` are then wanted.
    pub class: Option<Arc<ClassPolicy>>,
    pub numbers: Vec<(PortId, String)>,
    pub poller: Arc<Poller>,
}

impl Selection {
    /// Opens the initial ports. It fails if there is none.
    pub fn open(
        &mut self,
        soft: Option<Arc<SoftDevice>>,
        stand_in: Option<StandIn>,
    ) -> Result<Ports> {
        let in_software = |(id, opened): (u16, Result<SoftwarePort>)| {
            let port = stand_in.iter().fold(opened?, |port, wrap| wrap(port));
            Ok(Arc::new(self.port(PortId(id), Kind::Software(port))))
        };
        let absent = match self.devices.clone() {
            Devices::Soft(config) => {
                let device = soft.map_or_else(|| SoftDevice::open(config), Ok)?;
                return (0..).zip([Ok(SoftwarePort::soft(device))]).map(in_software).collect();
            }
            Devices::Ibsim(nodes) => {
                return (0..)
                    .zip(nodes.split(',').map(SoftwarePort::ibsim))
                    .map(in_software)
                    .collect();
            }
            Devices::All => Error::NoDevice,
            Devices::Hardware { name, port } => {
                Error::UnknownDevice(port.map_or(name.clone(), |port| format!("{name}:{port}")))
            }
        };
        Some(self.find(&Ports::default())?).filter(|all| !all.is_empty()).ok_or(absent)
    }

    pub fn is_hardware(&self) -> bool {
        matches!(self.devices, Devices::All | Devices::Hardware { .. })
    }

    /// The hardware ports as they are now. Those of `before` that have not changed are kept.
    pub fn find(&mut self, before: &Ports) -> Result<Ports> {
        let mut found = Vec::new();
        for hardware in HardwarePort::all()? {
            if !self.devices.has(hardware.device(), hardware.number()) {
                continue;
            }
            let (incarnation, kind) = (hardware.incarnation()?, Kind::Hardware(hardware));
            let name = kind.name();
            let Some(id) = self.number(&name) else { continue };
            let is_same = |old: &&Arc<Port>| {
                let known = old.incarnation.get().copied();
                // It was found before its verbs node came, and has been claimed since.
                let was_early = known.is_none() && old.claim.get().is_some();
                (old.id, &old.name) == (id, &name) && (known == incarnation || was_early)
            };
            let port = before.iter().find(is_same).cloned();
            let port = port.unwrap_or_else(|| Arc::new(self.port(id, kind)));
            if let Some(incarnation) = incarnation {
                let _ = port.incarnation.set(incarnation);
            }
            found.push(port);
        }
        Ok(Ports(found.into()))
    }

    fn number(&mut self, name: &str) -> Option<PortId> {
        if let Some(&(id, _)) = self.numbers.iter().find(|(_, known)| known == name) {
            return Some(id);
        }
        let is_free = |id: &PortId| self.numbers.iter().all(|(taken, _)| taken != id);
        let id = (0..=u16::MAX).map(PortId).find(is_free).filter(|_| self.class.is_some())?;
        self.numbers.push((id, name.into()));
        Some(id)
    }

    fn port(&self, id: PortId, kind: Kind) -> Port {
        Port::new(id, kind, self.class.clone(), self.poller.clone())
    }
}
