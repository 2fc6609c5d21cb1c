//! A made-up sysfs for the stand-in adapter's port, which the stack reads with its real sysfs code.
//!
//! On InfiniBand a thread takes the driver's part: it keeps the files in step with the simulated
//! port, and reports each change as an event.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, RwLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{env, fs, io};

use ibcm::mad::port::{GidEntry, HardwarePort, LinkLayer, PortState, PortStatus, PortTables};
use ibcm::mad::{Gid, Lid, Pkey};
use ibcm_datapath::backend::{DeviceEvent, PortAttributes, PortEvent};

use super::state::Adapter;

const MIRROR_INTERVAL: Duration = Duration::from_millis(20);
const FIRMWARE_COMMAND: Duration = Duration::from_micros(50);
/// The most that RoCE's headers add to a packet.
const ROCE_HEADERS: usize = 96;

pub(super) struct Sysfs {
    adapter: Adapter,
    real: Arc<dyn PortTables>,
    /// Locked while the thread writes, as an adapter changes a block of its table in one step.
    files: Arc<RwLock<HardwarePort>>,
    is_infiniband: bool,
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

/// A port at one moment.
#[derive(PartialEq)]
struct Snapshot {
    status: PortStatus,
    entry: Option<GidEntry>,
    pkeys: Vec<Pkey>,
    /// The PIDs of the OpenSMs that have brought the subnet up. A new one causes CLIENT_REREGISTER.
    masters: BTreeSet<String>,
}

/// The file in which a stand-in publishes its GID, so that others in the subnet can find it by LID.
pub(super) fn gid_file(lid: Lid) -> PathBuf {
    PathBuf::from(env::var_os("IB_FABRIC").unwrap()).join(format!("gid-of-{}", lid.0))
}

impl Snapshot {
    fn of(port: &dyn PortTables) -> io::Result<Self> {
        let homes = env::var_os("IB_FABRIC").into_iter().flat_map(fs::read_dir).flatten().flatten();
        let masters = homes.filter_map(|home| {
            let read = |name| fs::read_to_string(home.path().join(name)).ok();
            read("pid").filter(|_| read("log").is_some_and(|log| log.contains("SUBNET UP")))
        });
        let masters = masters.collect();
        Ok(Self { status: port.status()?, entry: port.gid(0)?, pkeys: port.pkeys()?, masters })
    }

    fn write(&self, adapter: &Adapter) {
        let replace = |file: PathBuf, text: &dyn Display| {
            let new = tempfile::NamedTempFile::new_in(env::temp_dir()).unwrap();
            fs::write(&new, format!("{text}\n")).unwrap();
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            new.persist(file).unwrap();
        };
        let (status, classes) = (&self.status, adapter.sysfs().join("class"));
        let device = classes.join("infiniband").join(adapter.0.profile.name);
        let port =
            |name: &str, text: &dyn Display| replace(device.join("ports/1").join(name), text);
        replace(device.join("node_guid"), &format!("{:016x}", status.node_guid.0));
        port("state", &format!("{}: {}", u8::from(status.state), status.state));
        port("link_layer", &status.link_layer);
        port("lid", &format!("{:#x}", status.lid.0));
        port("lid_mask_count", &status.lid_mask_bits);
        port("sm_lid", &format!("{:#x}", status.sm_lid.0));
        port("sm_sl", &status.sm_service_level);
        for (index, pkey) in self.pkeys.iter().enumerate() {
            port(&format!("pkeys/{index}"), &format!("{:#06x}", pkey.0));
        }
        let Some(entry) = &self.entry else { return };
        port("gids/0", &std::net::Ipv6Addr::from(entry.gid.0));
        port("gid_attrs/types/0", &entry.interface.as_ref().map_or("IB/RoCE v1", |_| "RoCE v2"));
        match &entry.interface {
            Some(name) => {
                port("gid_attrs/ndevs/0", name);
                let frames = status.mtu.bytes().unwrap_or(0) + ROCE_HEADERS;
                replace(classes.join(format!("net/{name}/mtu")), &frames);
            }
            None => replace(gid_file(status.lid), &entry.gid),
        }
    }

    fn events_since(&self, before: &Self, reports_sm_change: bool) -> Vec<PortEvent> {
        let [was_active, is_active] = [before, self].map(|it| it.status.state == PortState::Active);
        let (old, new) = (before.status, self.status);
        let all = [
            (was_active && !is_active, PortEvent::Error),
            (old.lid != new.lid, PortEvent::LidChange),
            (before.entry != self.entry, PortEvent::GidChange),
            (before.pkeys != self.pkeys, PortEvent::PkeyChange),
            (reports_sm_change && old.sm_lid != new.sm_lid, PortEvent::SmChange),
            (!self.masters.is_subset(&before.masters), PortEvent::ClientReregister),
            (!was_active && is_active, PortEvent::Active),
        ];
        all.into_iter().filter_map(|(has_happened, event)| has_happened.then_some(event)).collect()
    }
}

impl Sysfs {
    pub fn mirror(adapter: Adapter, real: Arc<dyn PortTables>) -> Self {
        let mut shown = Snapshot::of(&*real).unwrap();
        shown.write(&adapter);
        let files = HardwarePort::all_under(&adapter.sysfs().join("class")).unwrap().remove(0);
        let files = Arc::new(RwLock::new(files));
        let written = files.clone();
        let is_infiniband = shown.status.link_layer == LinkLayer::InfiniBand;
        let ((stop, stopped), driver, port) = (mpsc::channel(), adapter.clone(), real.clone());
        let follow = move || {
            while stopped.recv_timeout(MIRROR_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let Some(now) = Snapshot::of(&*port).ok().filter(|now| *now != shown) else {
                    continue;
                };
                let _alone = written.write().unwrap();
                now.write(&driver);
                for event in now.events_since(&shown, driver.0.profile.reports_sm_change) {
                    driver.report(DeviceEvent::Port(1, event));
                }
                shown = now;
            }
        };
        let thread = is_infiniband.then(|| (stop, thread::spawn(follow)));
        Self { adapter, real, files, is_infiniband, thread }
    }

    pub fn is_infiniband(&self) -> bool {
        self.is_infiniband
    }

    pub fn needs_grh(&self) -> bool {
        self.is_infiniband && self.adapter.0.profile.needs_grh
    }

    pub fn own_gid(&self) -> Gid {
        self.real.gid(0).unwrap().unwrap().gid
    }

    pub fn query_port(&self) -> Option<PortAttributes> {
        self.wait_for_firmware(1);
        let needs_grh = self.needs_grh() && self.adapter.0.profile.shows_grh_flag;
        let mtu = self.real.status().ok()?.mtu;
        Some(PortAttributes { is_ethernet: !self.is_infiniband, mtu, needs_grh })
    }

    fn wait_for_firmware(&self, queries: u32) {
        thread::sleep(FIRMWARE_COMMAND * queries * self.adapter.0.profile.commands_per_query);
    }
}

impl PortTables for Sysfs {
    fn status(&self) -> io::Result<PortStatus> {
        // The status is read from five sysfs files, and the kernel queries the port for each.
        self.wait_for_firmware(5);
        self.files.read().unwrap().status()
    }

    fn gid(&self, index: u8) -> io::Result<Option<GidEntry>> {
        self.files.read().unwrap().gid(index)
    }

    fn last_gid_index(&self) -> u8 {
        self.files.read().unwrap().last_gid_index()
    }

    fn pkeys(&self) -> io::Result<Vec<Pkey>> {
        self.files
            .read()
            .unwrap()
            .pkeys()
            .inspect(|table| self.wait_for_firmware(table.len() as u32 / 5))
    }

    fn default_tos(&self) -> Option<u8> {
        self.files.read().unwrap().default_tos()
    }
}

impl Drop for Sysfs {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            thread.join().unwrap();
        }
    }
}
