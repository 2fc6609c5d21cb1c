//! Tests of the doctor's checks. A `FakeHost` is a temporary folder with the files of `/sys`,
//! `/proc` and `/dev` that the checks read.

mod faults;
mod paths;
mod ways;

use std::fs;
use std::os::unix::fs::symlink;

use ibcm::Devices;
use rustix::process::Rlimit;
use serde_json::Value;
use tempfile::TempDir;

use super::broker_state::Broker;
use super::machine::Machine;
use super::report::Report;

const PORT: &str = "/sys/class/infiniband/rxe0/ports/1";

struct FakeHost {
    machine: Machine,
    _folder: TempDir,
}

impl FakeHost {
    fn empty() -> Self {
        let folder = TempDir::new().unwrap();
        let machine = Machine {
            root: folder.path().into(),
            uid: 0,
            memlock: Rlimit { current: None, maximum: None },
            socket: "/run/ibcm/ibcmd.sock".into(),
            broker: Broker::Absent,
            tos: Ok(None),
            open_node: |node| fs::metadata(node).map(drop),
            open_verbs: |_| Ok(()),
            attach_tracer: || Ok(()),
            has_address: |_| true,
        };
        Self { machine, _folder: folder }
    }

    /// One healthy RoCE port, and no CM in the kernel.
    fn bare() -> Self {
        let host = Self::empty();
        host.add_device(0);
        host
    }

    fn add_device(&self, n: u8) {
        let (device, interface) = (format!("rxe{n}"), format!("eth{n}"));
        for (file, text) in [
            ("node_type", "1: CA"),
            ("node_guid", "0000:00ff:fe00:0021"),
            ("parent", &interface),
            ("ports/1/state", "4: ACTIVE"),
            ("ports/1/link_layer", "Ethernet"),
            ("ports/1/lid", "0x0"),
            ("ports/1/lid_mask_count", "0"),
            ("ports/1/sm_lid", "0x0"),
            ("ports/1/sm_sl", "0"),
            ("ports/1/pkeys/0", "0xffff"),
            ("ports/1/gids/0", "fe80::21"),
            ("ports/1/gids/1", "::ffff:192.0.2.21"),
            ("ports/1/gid_attrs/types/0", "RoCE v2"),
            ("ports/1/gid_attrs/types/1", "RoCE v2"),
            ("ports/1/gid_attrs/ndevs/0", &interface),
            ("ports/1/gid_attrs/ndevs/1", &interface),
            ("ports/1/counters/symbol_error", "0"),
        ] {
            self.write(&format!("/sys/class/infiniband/{device}/{file}"), text);
        }
        self.write(&format!("/sys/class/net/{interface}/mtu"), "1500");
        self.write("/sys/class/infiniband_mad/abi_version", "5");
        self.write(&format!("/sys/class/infiniband_mad/umad{n}/ibdev"), &device);
        self.write(&format!("/sys/class/infiniband_mad/umad{n}/port"), "1");
        self.write(&format!("/sys/class/infiniband_mad/umad{n}/dev"), "231:0");
        self.write(&format!("/sys/class/infiniband_verbs/uverbs{n}/ibdev"), &device);
        self.write(&format!("/dev/infiniband/umad{n}"), "");
        self.write(&format!("/dev/infiniband/uverbs{n}"), "");
    }

    fn load_cm(&self) {
        self.write(&format!("{PORT}/cm_tx_msgs/req"), "0");
        for file in [
            "ib_cm/initstate",
            "ib_cm/holders/ib_ipoib",
            "ib_cm/holders/rdma_cm",
            "rdma_cm/holders/rdma_ucm",
        ] {
            self.write(&format!("/sys/module/{file}"), "");
        }
    }

    fn add_process(&self, pid: u32, name: &str, nodes: &[&str]) {
        self.write(&format!("/proc/{pid}/comm"), name);
        let folder = self.machine.path(&format!("/proc/{pid}/fd"));
        fs::create_dir(&folder).unwrap();
        for (number, node) in nodes.iter().enumerate() {
            symlink(format!("/dev/infiniband/{node}"), folder.join(number.to_string())).unwrap();
        }
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.machine.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    fn remove(&self, path: &str) {
        let path = self.machine.path(path);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    }

    fn report_on(&self, devices: &Devices) -> Report {
        let ports = super::port::select(&self.machine, devices).unwrap();
        let mut report = super::examine(&self.machine, devices, &ports);
        report.add_sudo_for(self.machine.uid);
        report
    }

    fn report(&self) -> Report {
        self.report_on(&Devices::All)
    }

    /// Each fault, as `check: command`.
    fn faults(&self) -> Vec<String> {
        let report = self.report();
        let faults = report.findings().filter(|finding| finding.is_fault());
        faults.map(|it| format!("{}: {}", it.check, it.fix.as_ref().unwrap())).collect()
    }

    fn finding(&self, check: &str) -> Value {
        self.report().findings().find(|finding| finding.check == check).unwrap().to_json()
    }

    fn ways(&self) -> Value {
        self.report().to_json()["ports"][0]["ways"].take()
    }

    /// The first port's answer for each way: alone, shared, one device each, beside the kernel.
    fn answers(&self) -> Vec<&'static str> {
        self.report().ports[0].ways.iter().map(|way| way.answer).collect()
    }
}
