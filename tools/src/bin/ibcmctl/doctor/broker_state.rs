//! Asks the broker's socket who is there. `Machine` keeps the answer for all of the doctor's
//! checks.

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

    /// Which peers the broker's clients can reach on a port, or `None` if it does not serve that
    /// port.
    pub fn reach(&self, port: &str) -> Option<Reach> {
        let Self::Live { ports, beside_kernel, view, .. } = self else { return None };
        let told = view.reach.iter().find(|(name, _)| name == port).map(|(_, reach)| reach.clone());
        // A broker that reports no reach is judged by whether it runs beside the kernel.
        let of_release =
            if *beside_kernel { Reach::by_choice() } else { Reach::StandardVersionOnly };
        ports.iter().any(|name| name == port).then(|| told.unwrap_or(of_release))
    }

    /// Whether the broker runs beside the kernel on a port, or `None` if it does not serve that
    /// port.
    pub fn serves(&self, port: &str) -> Option<bool> {
        self.reach(port).map(|reach| !reach.owns_class())
    }
}
