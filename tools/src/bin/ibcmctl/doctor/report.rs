//! The doctor's findings for the host, each port and the peer, printed as text or as JSON.

use std::fmt::{self, Display};

use serde_json::{Value, json};

use super::finding::{Finding, Level, printable};
use super::ways::Way;

pub struct Report {
    pub host: Vec<Finding>,
    pub ports: Vec<PortReport>,
    pub peer: Option<(String, Vec<Finding>)>,
}

pub struct PortReport {
    pub name: String,
    pub findings: Vec<Finding>,
    pub ways: Vec<Way>,
}

impl PortReport {
    pub fn is_healthy(&self) -> bool {
        !self.findings.iter().any(Finding::is_fault)
    }
}

impl Report {
    /// A report with no checks of the host, for a soft or simulated device.
    pub fn of(port: PortReport) -> Self {
        Self { host: Vec::new(), ports: vec![port], peer: None }
    }

    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        let of_ports = self.ports.iter().flat_map(|port| &port.findings);
        self.host.iter().chain(of_ports).chain(self.peer.iter().flat_map(|(_, all)| all))
    }

    fn count(&self, level: Level) -> usize {
        self.findings().filter(|finding| finding.level == level).count()
    }

    pub fn faults(&self) -> usize {
        self.count(Level::Fault)
    }

    /// Puts `sudo` before the commands that this user needs it for.
    pub fn add_sudo_for(&mut self, uid: u32) {
        let of_peer = self.peer.iter_mut().flat_map(|(_, all)| all);
        let mut fixes: Vec<_> = self.host.iter_mut().chain(of_peer).map(|it| &mut it.fix).collect();
        for port in &mut self.ports {
            fixes.extend(port.findings.iter_mut().map(|finding| &mut finding.fix));
            fixes.extend(port.ways.iter_mut().map(|way| &mut way.step));
        }
        fixes.into_iter().flatten().for_each(|fix| fix.add_sudo_for(uid));
    }

    pub fn to_json(&self) -> Value {
        let list = |all: &[Finding]| all.iter().map(Finding::to_json).collect::<Value>();
        let port = |port: &PortReport| {
            let ways: Value = port.ways.iter().map(|way| (way.kind.key(), way.to_json())).collect();
            json!({ "name": port.name, "findings": list(&port.findings), "ways": ways })
        };
        json!({
            "faults": self.faults(),
            "warnings": self.count(Level::Warning),
            "host": list(&self.host),
            "ports": self.ports.iter().map(port).collect::<Value>(),
            "peer": self.peer.as_ref().map(|(name, all)| json!({ "name": name, "findings": list(all) })),
        })
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut section = |title: String, findings: &[Finding], ways: &[Way]| {
            writeln!(f, "{}", printable(title))?;
            findings.iter().try_for_each(|finding| finding.fmt(f))?;
            if !ways.is_empty() {
                writeln!(f, "  Ways to run:")?;
            }
            ways.iter().try_for_each(|way| way.fmt(f))?;
            writeln!(f)
        };
        if !self.host.is_empty() {
            section("This host".into(), &self.host, &[])?;
        }
        for port in &self.ports {
            section(format!("Port {}", port.name), &port.findings, &port.ways)?;
        }
        if let Some((name, findings)) = &self.peer {
            section(format!("Peer {name}"), findings, &[])?;
        }
        let counted = |count, noun| match count {
            0 => format!("no {noun}s"),
            1 => format!("1 {noun}"),
            _ => format!("{count} {noun}s"),
        };
        let warnings = counted(self.count(Level::Warning), "warning");
        write!(f, "Found {} and {warnings}.", counted(self.faults(), "fault"))
    }
}
