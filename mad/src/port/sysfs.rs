//! The hardware ports that Linux lists in sysfs, and their tables.
//!
//! Nothing is cached: each call reads its files again. `umad` finds a port's device node here.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::{GidEntry, GidKind, LinkLayer, PortStatus, PortTables};
use crate::{Gid, Guid, Lid, Mtu, Pkey};

/// One port of a device that the kernel drives.
#[derive(Clone, Debug)]
pub struct HardwarePort {
    classes: PathBuf,
    device: String,
    number: u8,
}

impl HardwarePort {
    /// Every port of this host, sorted by name.
    pub fn all() -> io::Result<Vec<Self>> {
        Self::all_under(Path::new("/sys/class"))
    }

    /// Every port under a folder that is laid out like `/sys/class`.
    pub fn all_under(classes: &Path) -> io::Result<Vec<Self>> {
        let mut ports = Vec::new();
        for device in names_in(&classes.join("infiniband"))? {
            let numbers = names_in(&classes.join("infiniband").join(&device).join("ports"))?;
            ports.extend(numbers.iter().filter_map(|number| number.parse().ok()).map(|number| {
                Self { classes: classes.to_owned(), device: device.clone(), number }
            }));
        }
        ports.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
        Ok(ports)
    }

    /// The device's name, such as `mlx5_0`.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The port's number on the device, from 1.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// Whether the device speaks iWARP, which has no MADs.
    pub fn is_iwarp(&self) -> io::Result<bool> {
        const RNIC: u8 = 4;
        Ok(number::<u8>(&self.device_file("node_type"))? == RNIC)
    }

    /// A number that tells this device from an earlier one of the same name. It is `None` once the
    /// device is being removed: its verbs node goes first, and the rest only when every context is
    /// closed.
    pub fn incarnation(&self) -> io::Result<Option<u64>> {
        let nodes = self.classes.join("infiniband_verbs");
        for node in names_in(&nodes)?.into_iter().map(|name| nodes.join(name)) {
            if unless_absent(text(&node.join("ibdev")))?.as_ref() == Some(&self.device) {
                return Ok(unless_absent(fs::metadata(node))?.map(|node| node.ino()));
            }
        }
        Ok(None)
    }

    /// Whether ib_cm serves this port. It can be loaded and yet have skipped the device.
    pub fn has_kernel_cm(&self) -> bool {
        self.port_file("cm_tx_msgs").exists()
    }

    /// The version of ib_umad's interface, if that module is loaded.
    pub(super) fn umad_abi_version(&self) -> io::Result<Option<u32>> {
        match number(&self.classes.join("infiniband_mad/abi_version")) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }

    /// The name of this port's node in `/dev/infiniband`, such as `umad0`.
    pub(super) fn umad_name(&self) -> io::Result<Option<String>> {
        let nodes = self.classes.join("infiniband_mad");
        for name in names_in(&nodes)?.into_iter().filter(|name| name.starts_with("umad")) {
            let node = nodes.join(&name);
            if text(&node.join("ibdev"))? == self.device
                && number::<u8>(&node.join("port"))? == self.number
            {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    fn device_file(&self, name: &str) -> PathBuf {
        self.classes.join(format!("infiniband/{}/{name}", self.device))
    }

    fn port_file(&self, name: &str) -> PathBuf {
        self.device_file(&format!("ports/{}/{name}", self.number))
    }

    fn link_layer(&self) -> io::Result<LinkLayer> {
        Ok(match text(&self.port_file("link_layer"))?.as_str() {
            "InfiniBand" => LinkLayer::InfiniBand,
            _ => LinkLayer::Ethernet,
        })
    }

    /// On RoCE the MTU follows the network interface's. Sysfs does not give InfiniBand's.
    fn mtu(&self) -> Option<Mtu> {
        let interface = text(&self.port_file("gid_attrs/ndevs/0")).ok()?;
        Mtu::over_ethernet(number(&self.classes.join(format!("net/{interface}/mtu"))).ok()?)
    }
}

impl PortTables for HardwarePort {
    fn status(&self) -> io::Result<PortStatus> {
        let guid_file = self.device_file("node_guid");
        let guid = u64::from_str_radix(&text(&guid_file)?.replace(':', ""), 16);
        Ok(PortStatus {
            state: number::<u8>(&self.port_file("state"))?.into(),
            link_layer: self.link_layer()?,
            node_guid: Guid(guid.map_err(|_| unreadable(&guid_file))?),
            mtu: self.mtu().unwrap_or(Mtu::Unknown(0)),
            lid: Lid(number(&self.port_file("lid"))?),
            lid_mask_bits: number(&self.port_file("lid_mask_count"))?,
            sm_lid: Lid(number(&self.port_file("sm_lid"))?),
            sm_service_level: number(&self.port_file("sm_sl"))?,
        })
    }

    fn gid(&self, index: u8) -> io::Result<Option<GidEntry>> {
        let file = self.port_file(&format!("gids/{index}"));
        let Some(gid) = table_entry(&file)? else { return Ok(None) };
        let gid: Gid = gid.parse().map_err(|_| unreadable(&file))?;
        // InfiniBand lists an unused entry as the subnet prefix with no GUID.
        if gid.0[8..] == [0; 8] && (gid.is_zero() || self.link_layer()? == LinkLayer::InfiniBand) {
            return Ok(None);
        }
        // A kernel older than 4.5 has no `gid_attrs`, and no RoCE v2.
        let kind = table_entry(&self.port_file(&format!("gid_attrs/types/{index}")))?;
        let interface = table_entry(&self.port_file(&format!("gid_attrs/ndevs/{index}")))?;
        let kind = match (kind.as_deref(), self.link_layer()?) {
            (None, _) if self.port_file("gid_attrs").exists() => return Ok(None),
            (_, LinkLayer::InfiniBand) => GidKind::InfiniBand,
            (Some("RoCE v2"), _) => GidKind::RoceV2,
            _ => GidKind::RoceV1,
        };
        Ok(Some(GidEntry { index, gid, kind, interface }))
    }

    fn last_gid_index(&self) -> u8 {
        // Tables can be longer, but umad and verbs take an index of 8 bits.
        u8::MAX
    }

    fn pkeys(&self) -> io::Result<Vec<Pkey>> {
        let count = names_in(&self.port_file("pkeys"))?.len();
        (0..count)
            .map(|index| number(&self.port_file(&format!("pkeys/{index}"))).map(Pkey))
            .collect()
    }

    fn default_tos(&self) -> Option<u8> {
        let Self { classes, device, number: port } = self;
        let file = format!("kernel/config/rdma_cm/{device}/ports/{port}/default_roce_tos");
        number(&classes.parent()?.join(file)).ok()
    }
}

/// The names in a folder, or none if there is no such folder.
fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => {
            entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
        }
    }
}

/// Turns the error for a file that is absent, or being removed, into `None`. Other errors remain.
fn unless_absent<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read.as_ref().map_err(Errno::from_io_error) {
        Err(Some(Errno::NOENT | Errno::NOTDIR | Errno::NODEV)) => Ok(None),
        _ => read.map(Some),
    }
}

fn text(file: &Path) -> io::Result<String> {
    Ok(fs::read_to_string(file)?.trim_end().to_owned())
}

/// Reads a table entry. Sysfs fails for one that is unused or past the end, which gives `None`.
fn table_entry(file: &Path) -> io::Result<Option<String>> {
    match text(file) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Reads `5`, `0x1f` or `4: ACTIVE`.
fn number<N: TryFrom<u64>>(file: &Path) -> io::Result<N> {
    let text = text(file)?;
    let digits = text.split(':').next().unwrap_or_default();
    let parsed = match digits.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => digits.parse(),
    };
    parsed.ok().and_then(|value| value.try_into().ok()).ok_or_else(|| unreadable(file))
}

fn unreadable(file: &Path) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("unexpected contents in {}", file.display()))
}
