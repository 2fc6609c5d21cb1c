//! The doctor's check of whether a broker runs and this user can use it. It turns what
//! `broker_state` found into a finding.

use std::os::unix::fs::MetadataExt;

use super::broker_state::{Broker, Problem};
use super::finding::{Finding, Fix, shell_quote};
use super::machine::{Machine, listed};

pub fn examine(machine: &Machine) -> Finding {
    let socket = machine.socket.display();
    let text = match &machine.broker {
        Broker::Absent if machine.socket.exists() => {
            format!("none runs; the file at {socket} is stale, and hinders nothing")
        }
        Broker::Absent => format!("none runs at {socket}"),
        Broker::Live { pid, beside_kernel, ports, .. } => {
            let how = if *beside_kernel { ", beside the kernel" } else { "" };
            format!("ibcmd (pid {pid}) at {socket} serves {}{how}", listed(ports))
        }
        Broker::Unusable(problem, why) => {
            return Finding::fault("broker", why, fix(machine, problem));
        }
    };
    Finding::fact("broker", text)
}

fn fix(machine: &Machine, problem: &Problem) -> Fix {
    match problem {
        Problem::Denied => {
            // If the socket's folder keeps us out, the group to join is that folder's.
            let file = machine.socket.ancestors().find_map(|path| path.metadata().ok());
            let user = shell_quote(machine.name_in("/etc/passwd", machine.uid));
            match file.map(|file| file.gid()).filter(|&gid| gid != 0) {
                Some(gid) => {
                    let group = shell_quote(machine.name_in("/etc/group", gid));
                    Fix::as_root(format!("usermod -aG {group} {user}"))
                }
                None => {
                    let socket = shell_quote(machine.socket.display());
                    Fix::as_root(format!("chgrp \"$(id -g {user})\" {socket}"))
                }
            }
        }
        Problem::OtherNamespace => enter_host_namespace(),
        Problem::Other => Fix::as_root("systemctl restart ibcmd"),
    }
}

pub fn enter_host_namespace() -> Fix {
    Fix::as_root("nsenter --target 1 --net")
}
