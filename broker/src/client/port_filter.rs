//! Chooses the broker's ports that match a client's `--device` setting, both when the client starts
//! and when the broker's list changes.

use ibcm_host::Devices;

use crate::{About, ServedPort};

/// Which of a broker's ports a client asks for.
#[derive(Clone)]
pub(super) struct PortFilter {
    /// The wanted devices. With shared devices it is `None`, which matches every port.
    pub devices: Option<Devices>,
    /// Whether the client uses only ibcm's own class version.
    pub beside_kernel: bool,
}

impl PortFilter {
    pub fn among(&self, broker: &About) -> Vec<ServedPort> {
        let is_wanted = |served: &&ServedPort| match (&self.devices, served.name.parse()) {
            (None, _) => true,
            (Some(devices), Ok(Devices::Hardware { name, port: Some(port) })) => {
                devices.has(&name, port)
            }
            _ => false,
        };
        broker.ports.iter().filter(is_wanted).cloned().collect()
    }
}
