//! The settings that `SoftDevice::open` takes: the device's address, UDP port, MTU and buffer size,
//! and the faults that a test injects.

use std::net::IpAddr;

use ibcm_mad::Mtu;

use crate::Cable;

/// The UDP port of RoCE v2.
pub const ROCE_UDP_PORT: u16 = 4791;

/// The address and settings of a soft device.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Config {
    pub(crate) address: Option<IpAddr>,
    pub(crate) interface: Option<String>,
    pub(crate) udp_port: u16,
    pub(crate) mtu: Mtu,
    pub(crate) receive_buffer: usize,
    pub(crate) loss: f64,
    pub(crate) loss_seed: u64,
    pub(crate) cable: Option<Cable>,
}

impl Config {
    /// A device on one of this host's addresses.
    pub fn new(address: IpAddr) -> Self {
        Self { address: Some(address.to_canonical()), ..Self::loopback() }
    }

    /// A device on a free address in 127.0.0.0/8, picked at random.
    pub fn loopback() -> Self {
        Self {
            address: None,
            interface: None,
            udp_port: ROCE_UDP_PORT,
            mtu: Mtu::Bytes4096,
            receive_buffer: 8 << 20,
            loss: 0.0,
            loss_seed: 0,
            cable: None,
        }
    }

    /// The configured address, or `None` if the device is to pick a free one on loopback.
    #[doc(hidden)]
    pub fn address(&self) -> Option<IpAddr> {
        self.address
    }

    /// The device's name as `--device` and `IBCM_DEVICE` take it, such as `soft:192.0.2.1`.
    #[doc(hidden)]
    pub fn name(&self) -> String {
        let interface = self.interface.as_ref().map_or(String::new(), |name| format!("%{name}"));
        self.address.map_or("soft".into(), |address| format!("soft:{address}{interface}"))
    }

    /// Names the interface, for a link-local address that several of them have.
    pub fn interface(self, name: impl Into<String>) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// Uses another UDP port than [`ROCE_UDP_PORT`]. Every peer must use the same.
    pub fn udp_port(self, udp_port: u16) -> Self {
        Self { udp_port, ..self }
    }

    /// Keeps the port's MTU at or below `mtu`, whatever the interface carries.
    pub fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu, ..self }
    }

    /// Sets the size of each socket's receive buffer, as the kernel counts it and `ss -m` shows it.
    /// The device has one socket for data, one for MADs, and one for each multicast group. The
    /// default is 8 MiB. The kernel grants at most twice `net.core.rmem_max`.
    pub fn receive_buffer(self, bytes: usize) -> Self {
        Self { receive_buffer: bytes, ..self }
    }

    /// For tests: loses each packet that this device sends with `probability`, from 0 to 1. This
    /// setting never loses a MAD.
    pub fn loss(self, probability: f64, seed: u64) -> Self {
        Self { loss: probability, loss_seed: seed, ..self }
    }

    /// For tests: sends through `cable`, whose faults can be changed while the device runs.
    pub fn cable(self, cable: Cable) -> Self {
        Self { cable: Some(cable), ..self }
    }
}
