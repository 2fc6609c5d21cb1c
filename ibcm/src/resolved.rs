//! The result of resolving an address, as `Stack::resolve` and `Id::resolved` show it to a program.

use ibcm_cm_core::id::Resolution;
use ibcm_datapath::Device;

use crate::{Address, Devices, Gid, Pkey};

/// The two ports that an address leads to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resolved {
    /// Our device's name.
    pub device: String,
    /// Our port's number on it.
    pub port: u8,
    /// Our address, without its port number.
    pub local: Address,
    /// The peer's address.
    pub peer: Address,
    /// Our GID.
    pub source: Gid,
    /// The peer's GID.
    pub destination: Gid,
    /// The partition.
    pub pkey: Pkey,
    /// What gave the peer's GID: `route` on RoCE, or `given`, `local`, `hosts`, `ipoib`, `arp`
    /// or `nd`.
    pub resolver: &'static str,
}

impl Resolved {
    pub(crate) fn new(device: &Device, found: Resolution, peer: Address) -> Self {
        let Resolution { port, local, source, destination, pkey, resolver, .. } = found;
        let (device, port, source) = (device.name().to_owned(), port.number, source.gid);
        Self { device, port, local, peer, source, destination, pkey, resolver }
    }
}

/// The device and the number in a hardware port's name.
pub(crate) fn hardware_port(name: &str) -> Option<(String, u8)> {
    match name.parse() {
        Ok(Devices::Hardware { name, port }) => Some((name, port?)),
        _ => None,
    }
}
