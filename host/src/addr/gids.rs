//! Finds the GID table entry for a RoCE address, so that users never have to give a GID index.
//!
//! One address can have several entries, which differ in interface and RoCE version. `roce`
//! describes the one that a route needs, and this module picks the best match.

use std::io;

use ibcm_mad::Gid;
use ibcm_mad::port::{GidEntry, GidKind, PortTables};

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
    /// An entry's rank: 0 for the preferred kind, higher for the others, `None` if it does not
    /// match.
    fn rank(&self, entry: &GidEntry) -> Option<usize> {
        // An old kernel does not say which interface an entry is of.
        let names = self.interface.as_ref().zip(entry.interface.as_ref());
        let on_interface = names.is_none_or(|(wanted, own)| wanted == own);
        let position = self.kinds.iter().position(|&kind| kind == entry.kind);
        position.filter(|_| entry.gid == self.gid && on_interface)
    }

    /// The best entry, and the position in `ports` of the port that has it.
    pub fn find(&self, ports: &[&dyn PortTables]) -> io::Result<Option<(usize, GidEntry)>> {
        let mut best: Option<(usize, (usize, GidEntry))> = None;
        for (position, port) in ports.iter().enumerate() {
            for entry in port.gids() {
                let entry = entry?;
                match self.rank(&entry) {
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
}
