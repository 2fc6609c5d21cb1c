//! Finding the GID entry for an address, so that nobody has to give an index.

use std::collections::HashMap;
use std::io;

use ibcm_mad::Gid;
use ibcm_mad::port::{GidEntry, GidKind, PortTables};
use ibcm_sys::Mutex;

/// What a GID entry must be.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WantedGid {
    /// Our address.
    pub gid: Gid,
    /// The interface that it must be on, if that matters.
    pub interface: Option<String>,
    /// The protocols that will do, the best first.
    pub kinds: &'static [GidKind],
}

impl WantedGid {
    /// 0 for the best kind of entry, more for a worse one, nothing for one that will not do.
    fn rank(&self, entry: &GidEntry) -> Option<usize> {
        let on_interface = self.interface.is_none() || self.interface == entry.interface;
        let position = self.kinds.iter().position(|&kind| kind == entry.kind);
        position.filter(|_| entry.gid == self.gid && on_interface)
    }
}

/// Searches GID tables. Entries move as addresses come and go, so it keeps only where it last
/// found each one, and looks there first.
#[derive(Default)]
pub struct GidFinder {
    last_seen: Mutex<HashMap<WantedGid, (usize, u8)>>,
}

impl GidFinder {
    /// The best entry, and the position in `ports` of the port that has it.
    pub fn find(
        &self,
        ports: &[&dyn PortTables],
        wanted: &WantedGid,
    ) -> io::Result<Option<(usize, GidEntry)>> {
        let last_seen = self.last_seen.lock().remove(wanted);
        let mut found = None;
        if let Some((position, index)) = last_seen
            && let Some(port) = ports.get(position)
        {
            found = port
                .gid(index)?
                .filter(|entry| wanted.rank(entry) == Some(0))
                .map(|entry| (position, entry));
        }
        if found.is_none() {
            found = search(ports, wanted)?;
        }
        if let Some((position, entry)) = &found {
            self.last_seen.lock().insert(wanted.clone(), (*position, entry.index));
        }
        Ok(found)
    }
}

fn search(ports: &[&dyn PortTables], wanted: &WantedGid) -> io::Result<Option<(usize, GidEntry)>> {
    let mut best: Option<(usize, (usize, GidEntry))> = None;
    for (position, port) in ports.iter().enumerate() {
        for entry in port.gids() {
            let entry = entry?;
            match wanted.rank(&entry) {
                Some(0) => return Ok(Some((position, entry))),
                Some(rank) if best.as_ref().is_none_or(|&(so_far, _)| rank < so_far) => {
                    best = Some((rank, (position, entry)));
                }
                _ => {}
            }
        }
    }
    Ok(best.map(|(_, found)| found))
}
