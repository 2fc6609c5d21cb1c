//! Choosing among a broker's ports.

use ibcm_host::Devices;

use crate::{About, ServedPort};

/// Which of a broker's ports a client asks for.
#[derive(Clone)]
pub(super) struct PortFilter {
    /// `None` with shared devices, whatever they are.
    pub devices: Option<Devices>,
    /// Whether it uses only our own class version.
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
