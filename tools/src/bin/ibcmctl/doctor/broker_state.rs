//! What is found at the broker's socket.

use std::path::Path;

use ibcm_broker::Error;

pub enum Broker {
    Absent,
    Live { pid: u32, beside_kernel: bool, ports: Vec<String>, tos: Option<u8> },
    Unusable(Problem, String),
}

pub enum Problem {
    Denied,
    OtherNamespace,
    Other,
}

impl Broker {
    pub fn at(socket: &Path) -> Self {
        match ibcm_broker::about(socket) {
            Ok(None) => Self::Absent,
            Ok(Some(about)) => Self::Live {
                pid: about.pid,
                beside_kernel: about.beside_kernel,
                ports: about.ports.into_iter().map(|port| port.name).collect(),
                tos: ibcm_broker::default_tos(socket).ok().flatten(),
            },
            Err(error) => {
                let problem = match error {
                    Error::Denied(_) => Problem::Denied,
                    Error::OtherNamespace(..) => Problem::OtherNamespace,
                    _ => Problem::Other,
                };
                Self::Unusable(problem, error.to_string())
            }
        }
    }

    /// If it serves the port: whether it does so beside the kernel.
    pub fn serves(&self, port: &str) -> Option<bool> {
        match self {
            Self::Live { ports, beside_kernel, .. } if ports.iter().any(|name| name == port) => {
                Some(*beside_kernel)
            }
            _ => None,
        }
    }
}
