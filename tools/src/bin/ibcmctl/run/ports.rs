//! Works out from the flags and variables which ports the program of `run` will use, and whether a
//! given broker serves them.

use std::path::Path;

use ibcm::{ErrorKind, PortAddress};
use ibcm_broker::{About, ServedPort};
use ibcm_host::Variables::Environment;
use ibcm_host::{Devices, LocalHost, Settings};

use crate::failure::invalid;
use crate::global::GlobalOptions;
use crate::{Failure, Result};

/// The settings that the program will have. The capture is left out, since only the process that
/// writes that file may create it.
pub fn settings(global: &GlobalOptions) -> Result<Settings> {
    let mut settings = Settings::default();
    settings.devices = Environment.devices(global.device.clone()).map_err(invalid)?;
    if let Devices::Ibsim(_) = settings.devices {
        let cause =
            "an ibsim device has no ibv_context, which C programs need for their verbs; use soft";
        return Err(Failure::Setup(ErrorKind::NoDevice, cause.into()));
    }
    settings.prefer_roce_v1 =
        Environment.roce_v1(global.roce_v1.then_some(true)).map_err(invalid)?;
    let [beside, own] = [global.beside_kernel, global.own_class].map(|it| it.then_some(true));
    settings.class = Environment.class(beside, own).map_err(invalid)?;
    settings.addresses = Environment.addresses(&global.addresses).map_err(invalid)?;
    settings.hosts = Environment.hosts(global.hosts.as_deref()).map_err(invalid)?;
    Ok(settings)
}

/// Opens a soft device, and closes it again.
pub fn check(settings: Settings) -> Result<()> {
    Ok(LocalHost::open(settings).map(drop).map_err(ibcm::Error::from)?)
}

/// Formats devices as a value of `IBCM_DEVICE`.
pub fn name(devices: &Devices) -> Option<String> {
    match devices {
        Devices::Hardware { name, port: Some(port) } => Some(format!("{name}:{port}")),
        Devices::Hardware { name, port: None } => Some(name.clone()),
        Devices::Soft(config) => Some(config.name()),
        _ => None,
    }
}

/// Formats an address as an entry of `IBCM_ADDRESS`.
pub fn address(address: &PortAddress) -> String {
    let partition = address.pkey.map(|pkey| format!("%{pkey}")).unwrap_or_default();
    format!("{}/{}{partition}", address.ip, address.prefix_length)
}

/// Whether the library would become this broker's client.
pub fn are_served(settings: &Settings, socket: &Path, broker: &About) -> bool {
    let is_wanted = |port: &ServedPort| {
        let device = port.name.rsplit_once(':').map(|(device, _)| device);
        name(&settings.devices).is_none_or(|name| name == port.name || device == Some(&name))
    };
    broker.ports.iter().any(is_wanted)
        && (!settings.class.is_beside_kernel() || ibcm_broker::has_own_version(socket, broker))
}
