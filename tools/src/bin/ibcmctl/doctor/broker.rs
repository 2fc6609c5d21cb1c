//! Whether a broker runs, and whether we can use it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ibcm_broker::Error;

use super::finding::{Finding, Mend, word};
use super::machine::{Machine, listed};

pub enum Broker {
    Absent,
    Live { pid: u32, beside_kernel: bool, ports: Vec<String> },
    Unusable(Trouble, String),
}

pub enum Trouble {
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
            },
            Err(error) => {
                let trouble = match error {
                    Error::Denied(_) => Trouble::Denied,
                    Error::OtherNamespace(..) => Trouble::OtherNamespace,
                    _ => Trouble::Other,
                };
                Self::Unusable(trouble, error.to_string())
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

pub fn examine(machine: &Machine) -> Finding {
    let socket = machine.socket.display();
    let text = match &machine.broker {
        Broker::Absent if machine.socket.exists() => {
            format!("none runs; the file at {socket} is stale, and hinders nothing")
        }
        Broker::Absent => format!("none runs at {socket}"),
        Broker::Live { pid, beside_kernel, ports } => {
            let how = if *beside_kernel { ", beside the kernel" } else { "" };
            format!("ibcmd (pid {pid}) at {socket} serves {}{how}", listed(ports))
        }
        Broker::Unusable(trouble, why) => {
            return Finding::fault("broker", why, mend(machine, trouble));
        }
    };
    Finding::fact("broker", text)
}

fn mend(machine: &Machine, trouble: &Trouble) -> Mend {
    match trouble {
        Trouble::Denied => {
            // Its folder may be what keeps us out.
            let file = machine.socket.ancestors().find_map(|path| path.metadata().ok());
            let user = word(machine.name_in("/etc/passwd", machine.uid));
            match file.map(|file| file.gid()).filter(|&gid| gid != 0) {
                Some(gid) => {
                    let group = word(machine.name_in("/etc/group", gid));
                    Mend::as_root(format!("usermod -aG {group} {user}"))
                }
                None => {
                    let socket = word(machine.socket.display());
                    Mend::as_root(format!("chgrp \"$(id -g {user})\" {socket}"))
                }
            }
        }
        Trouble::OtherNamespace => enter_host_namespace(),
        Trouble::Other => Mend::as_root("systemctl restart ibcmd"),
    }
}

pub fn enter_host_namespace() -> Mend {
    Mend::as_root("nsenter --target 1 --net")
}
