//! The report that `selftest` prints: facts about the kernel, the device and the path, and a line
//! for each check. It names no host, GUID or address, except in an error.

use std::{fmt, fs};

use ibcm::{Connection, Stack};
use serde_json::{Map, Value, json};

use crate::Result;
use crate::doctor::printable;

pub enum Outcome {
    Passed,
    Skipped(&'static str),
}

pub struct Report {
    facts: Vec<(&'static str, String)>,
    checks: Vec<Line>,
}

struct Line {
    area: &'static str,
    name: &'static str,
    result: &'static str,
    why: Option<String>,
}

fn read(file: &str) -> Option<String> {
    fs::read_to_string(file).ok().map(|text| printable(text.trim())).filter(|text| !text.is_empty())
}

impl Report {
    pub fn new(stack: &Stack, manner: &str) -> Self {
        let broker = if stack.is_brokered() { ", through ibcmd" } else { "" };
        let kernel = read("/proc/sys/kernel/osrelease").unwrap_or_default();
        let facts = vec![
            ("ibcm", format!("{}, {manner}{broker}", env!("CARGO_PKG_VERSION"))),
            ("kernel", format!("{kernel} on {}", std::env::consts::ARCH)),
        ];
        Self { facts, checks: Vec::new() }
    }

    /// Adds the device and the path of a connection.
    pub fn describe(&mut self, connection: &Connection) {
        let (device, path) = (connection.domain().device(), connection.path());
        let (folder, limits) =
            (format!("/sys/class/infiniband/{}", device.name()), device.limits());
        let driver = fs::read_link(format!("{folder}/device/driver")).ok();
        let driver = driver.and_then(|link| Some(link.file_name()?.to_string_lossy().into_owned()));
        let files =
            ["hca_type", "board_id", "fw_ver"].map(|file| read(&format!("{folder}/{file}")));
        let name = device.name().split(':').next().map(str::to_owned);
        let identity: Vec<_> = [name, driver].into_iter().chain(files).flatten().collect();
        let link = if path.source_lid.0 == 0 { "RoCE" } else { "InfiniBand" };
        let vector = connection.qp_attributes().ok().and_then(|attributes| attributes.address);
        let header = if vector.is_some_and(|it| it.global.is_some()) { "a GRH" } else { "no GRH" };
        let has = |name, has: bool| format!("{}{name}", if has { "" } else { "no " });
        self.facts.extend([
            ("device", identity.join(", ")),
            (
                "limits",
                format!(
                    "{} requests of {} buffers, {} reads, {} vectors, {}, {}",
                    limits.queue_depth,
                    limits.segments,
                    limits.responder_resources,
                    limits.completion_vectors,
                    has("windows", limits.windows),
                    has("atomics", limits.atomics),
                ),
            ),
            (
                "path",
                format!(
                    "{link}, MTU {}, P_Key {}, service level {}, traffic class {}, {header}",
                    path.mtu, path.pkey, path.service_level, path.traffic_class,
                ),
            ),
        ]);
    }

    pub fn add(&mut self, area: &'static str, name: &'static str, outcome: Result<Outcome>) {
        let (result, why) = match outcome {
            Ok(Outcome::Passed) => ("passed", None),
            Ok(Outcome::Skipped(why)) => ("skipped", Some(why.into())),
            Err(failure) => ("failed", Some(printable(failure))),
        };
        self.checks.push(Line { area, name, result, why });
    }

    fn count(&self, result: &str) -> usize {
        self.checks.iter().filter(|line| line.result == result).count()
    }

    pub fn failures(&self) -> usize {
        self.count("failed")
    }

    pub fn to_json(&self) -> Value {
        let line = |it: &Line| json!({ "area": it.area, "check": it.name, "result": it.result, "message": it.why });
        let mut object: Map<_, _> =
            self.facts.iter().map(|(name, text)| ((*name).into(), json!(text))).collect();
        object.insert("checks".into(), self.checks.iter().map(line).collect());
        object.insert("failed".into(), self.failures().into());
        object.into()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, text) in &self.facts {
            writeln!(f, "{name:<8} {text}")?;
        }
        for Line { area, name, result, why } in &self.checks {
            let why = why.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
            writeln!(f, "{result:<8} {area:<11} {name}{why}")?;
        }
        let [passed, skipped, failed] = ["passed", "skipped", "failed"].map(|it| self.count(it));
        write!(f, "{passed} passed, {skipped} skipped, {failed} failed.")
    }
}
