//! What is found at the broker's socket.

use std::path::Path;

use ibcm::Reach;
use ibcm_broker::{ClientView, Error};

pub enum Broker {
    Absent,
    Live { pid: u32, beside_kernel: bool, ports: Vec<String>, view: ClientView },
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
                view: ibcm_broker::client_view(socket).unwrap_or_default(),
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

    /// The port's reach, if it serves that.
    pub fn reach(&self, port: &str) -> Option<Reach> {
        let Self::Live { ports, beside_kernel, view, .. } = self else { return None };
        let told = view.reach.iter().find(|(name, _)| name == port).map(|(_, reach)| reach.clone());
        let of_release =
            if *beside_kernel { Reach::by_choice() } else { Reach::StandardVersionOnly };
        ports.iter().any(|name| name == port).then(|| told.unwrap_or(of_release))
    }

    /// If it serves the port: whether it does so beside the kernel.
    pub fn serves(&self, port: &str) -> Option<bool> {
        self.reach(port).map(|reach| !reach.owns_class())
    }
}
