//! The four ways in which ibcm can run on a port, and what each still needs.
//!
//! They are: alone, shared through ibcmd, with one device for ibcm and another for `ib_cm`, and
//! beside the kernel. `port` gathers the `PortFacts` that decide them.

use std::fmt::{self, Display};

use ibcm::Reach;
use ibcm::mad::port::HardwarePort;
use serde_json::{Value, json};

use super::broker_state::Broker;
use super::finding::{Fix, printable, shell_quote};
use super::machine::{Holder, Machine};
use super::modules;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Alone,
    Shared,
    OneDeviceEach,
    BesideKernel,
}

const KINDS: [Kind; 4] = [Kind::Alone, Kind::Shared, Kind::OneDeviceEach, Kind::BesideKernel];

impl Kind {
    pub fn key(self) -> &'static str {
        match self {
            Self::Alone => "alone",
            Self::Shared => "shared",
            Self::OneDeviceEach => "one_device_each",
            Self::BesideKernel => "beside_kernel",
        }
    }

    fn words(self) -> &'static str {
        match self {
            Self::Alone => "alone",
            Self::Shared => "shared through ibcmd",
            Self::OneDeviceEach => "one device each",
            Self::BesideKernel => "beside the kernel",
        }
    }
}

pub struct Way {
    pub kind: Kind,
    /// `yes`, `later` or `no`.
    pub answer: &'static str,
    why: String,
    /// What turns `later` into `yes`.
    pub step: Option<Fix>,
}

impl Kind {
    fn yes(self, why: impl Display) -> Way {
        Way { kind: self, answer: "yes", why: printable(why), step: None }
    }

    fn later(self, why: impl Display, step: Fix) -> Way {
        Way { answer: "later", step: Some(step), ..self.yes(why) }
    }

    fn no(self, why: impl Display) -> Way {
        Way { answer: "no", ..self.yes(why) }
    }
}

impl Way {
    pub fn to_json(&self) -> Value {
        let command = self.step.as_ref().map(ToString::to_string);
        json!({ "possible": self.answer, "message": self.why, "command": command })
    }
}

impl Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "    {:<21} {:<6}{}", self.kind.words(), self.answer, self.why)?;
        self.step.iter().try_for_each(|step| writeln!(f, "{:32}$ {step}", ""))
    }
}

pub fn none(why: &str) -> Vec<Way> {
    KINDS.map(|kind| kind.no(why)).into()
}

/// The ways of a soft or simulated device, which belongs to one process.
pub fn only_alone() -> Vec<Way> {
    let mut ways = none("that is for hardware ports");
    ways[0] = Kind::Alone.yes("each process opens a device of its own");
    ways
}

/// The facts about a port that decide in which ways ibcm can run on it.
pub struct PortFacts<'a> {
    pub port: &'a HardwarePort,
    pub name: &'a str,
    /// Whether it has a fault that no broker gets around.
    pub is_broken: bool,
    pub has_umad: bool,
    /// The process that seems to have a CM class.
    pub owner: Option<Holder>,
}

const NO_UMAD: &str = "that needs umad";
const BUILT_IN: &str = "ib_cm owns the port, and cannot be unloaded";

impl PortFacts<'_> {
    /// Who has the CM class.
    pub fn describe(&self, machine: &Machine) -> String {
        let process = match (machine.broker.serves(self.name), &self.owner) {
            (Some(false), _) => return "ibcmd has it".into(),
            (Some(true), _) => Some("ibcmd runs beside the kernel".into()),
            (None, Some(owner)) if self.port.has_kernel_cm() => {
                Some(format!("{owner} seems to run beside the kernel"))
            }
            (None, Some(owner)) => return format!("{owner} seems to have it"),
            (None, None) => None,
        };
        let owner = match (self.port.has_kernel_cm(), machine.uid) {
            (true, _) => "the kernel's ib_cm has it",
            (false, 0) => "free",
            (false, _) => "free, unless another user's process has it",
        };
        process.map_or(owner.into(), |process: String| format!("{owner}; {process}"))
    }

    /// Which peers a program would reach if this user started it, or `None` if it could not use the
    /// port.
    pub fn reach(&self, machine: &Machine) -> Option<Reach> {
        let alone = || match self.port.has_kernel_cm().then(machine.attach_tracer) {
            None => Reach::OwnsClass,
            Some(Ok(())) => Reach::BesideKernel,
            Some(Err(cause)) => ibcm_host::without_tracer(&cause),
        };
        machine
            .broker
            .reach(self.name)
            .or_else(|| self.has_umad.then(alone))
            .filter(|_| !self.is_broken)
    }

    pub fn ways(&self, machine: &Machine) -> Vec<Way> {
        if self.is_broken {
            return none("mend the port first");
        }
        if let Broker::Unusable(..) = machine.broker {
            return none("mend the broker first");
        }
        let served = machine.broker.serves(self.name);
        vec![
            self.alone(machine, served),
            self.shared(machine, served),
            self.one_device_each(machine, served),
            self.beside_kernel(served),
        ]
    }

    fn start_broker(&self, machine: &Machine) -> String {
        let socket = (machine.socket != std::path::Path::new("/run/ibcm/ibcmd.sock"))
            .then(|| format!(" --socket {}", shell_quote(machine.socket.display())));
        format!("ibcmd --device {}{}", shell_quote(self.name), socket.unwrap_or_default())
    }

    fn alone(&self, machine: &Machine, served: Option<bool>) -> Way {
        let way = Kind::Alone;
        if served.is_some() {
            way.no("programs use the broker while it serves the port")
        } else if !self.has_umad {
            way.no(NO_UMAD)
        } else if self.port.has_kernel_cm() {
            let why = "once ib_cm is unloaded, which stops all that uses it";
            modules::unload_cm(machine).map_or(way.no(BUILT_IN), |step| way.later(why, step))
        } else if let Some(owner) = &self.owner {
            way.later(format!("once {owner} ends"), Fix::as_root(format!("kill {}", owner.pid)))
        } else {
            way.yes("one process at a time")
        }
    }

    fn shared(&self, machine: &Machine, served: Option<bool>) -> Way {
        let (way, start) = (Kind::Shared, Fix::as_root(self.start_broker(machine)));
        match (served, &machine.broker, &self.owner) {
            (Some(false), ..) => way.yes("any number of processes"),
            (Some(true), ..) => way.yes("any number of processes, beside the kernel"),
            (_, Broker::Live { .. }, _) => {
                way.later("once a broker for this port replaces the one that runs", start)
            }
            (.., Some(owner)) => {
                way.later(format!("once {owner} ends, and the broker runs"), start)
            }
            _ => way.later("once the broker runs", start),
        }
    }

    fn one_device_each(&self, machine: &Machine, served: Option<bool>) -> Way {
        let way = Kind::OneDeviceEach;
        let load = Fix::as_root("modprobe rdma_ucm");
        if machine.names("/sys/class/infiniband").len() < 2 {
            way.no("the host has only one device")
        } else if self.port.has_kernel_cm() {
            let why = "once ib_cm is unloaded, and loaded again while ibcmd has this device";
            modules::unload_cm(machine).map_or(way.no(BUILT_IN), |step| way.later(why, step))
        } else if !modules::is_loaded(machine, "ib_cm") && served == Some(false) {
            way.later("once ib_cm is loaded, for the devices that ibcmd does not have", load)
        } else if !modules::is_loaded(machine, "ib_cm") {
            let start = Fix::as_root(self.start_broker(machine));
            way.later("once ibcmd has this device, and ib_cm is loaded after it", start)
        } else if self.has_umad || served.is_some() {
            way.yes("ib_cm has left this device to us")
        } else {
            way.no(NO_UMAD)
        }
    }

    fn beside_kernel(&self, served: Option<bool>) -> Way {
        let way = Kind::BesideKernel;
        let how = "by itself, where ib_cm has the port; Linux's CM cannot connect to us";
        match (served, &self.owner) {
            (Some(true), _) => way.yes(how),
            (Some(false), _) => way.no("the broker owns the class"),
            _ if !self.has_umad => way.no(NO_UMAD),
            (_, Some(owner)) => {
                let end = Fix::as_root(format!("kill {}", owner.pid));
                way.later(format!("once {owner} ends"), end)
            }
            _ => way.yes(how),
        }
    }
}
