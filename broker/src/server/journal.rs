//! The journal, a key-value store of all that a restarted broker must know: ports, clients,
//! bindings, groups and connection records. It also manages each client's liveness lock.
//!
//! Entries are encoded with postcard, so the order of the variants and fields of `Key` and `Value`
//! is a file format. `cells` stores them.
//!
//! Nothing is synced. The page cache survives a killed broker, and after a crash of the whole host
//! there is no client left.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ibcm_cm_core::PortId;
use ibcm_cm_core::id::{Address, Binding, IdKey};
use ibcm_host::JoinRequest;
use ibcm_mad::ServiceId;
use serde::{Deserialize, Serialize};

use super::cells::{self, Cell, Cells};
use super::claims::{ClaimsFolder, locked};
use crate::protocol::encode_into;
use crate::router::{Record, RecordKey};
use crate::{Error, Result, ServedPort, Slot};

/// The header of format 1, which is read but never written. That format is a log of changes, each a
/// key and an optional value.
const FORMAT_1: &[u8] = b"ibcmd journal 1\n";
/// Between two attempts to grow the file.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Key {
    Ports,
    Client(Slot),
    Service(Slot, ServiceId),
    Group(Slot, IdKey, Address),
    Record(RecordKey),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Value {
    Ports(Vec<ServedPort>),
    Client(Identity),
    Service(Vec<Bound>),
    Group(JoinRequest, Duration),
    /// A record from release 0.1.0. It is in ibcm's own class version if that broker ran beside the
    /// kernel.
    Record(Record),
    /// A record and its class version.
    Connection(Record, u8),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Identity {
    pub pid: u32,
    pub uid: u32,
    pub name: String,
    pub token: u64,
    pub ports: Vec<PortId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Bound {
    pub binding: Binding,
    pub listens: bool,
    pub since: Duration,
    /// False from a restart until the client sends `StillBound`.
    #[serde(skip)]
    pub is_confirmed: bool,
}

pub(super) struct Journal {
    folder: ClaimsFolder,
    cells: Cells,
    stored: foldhash::HashMap<Key, Cell>,
    /// Entries for which the file had no room, and when to try them again.
    unstored: foldhash::HashMap<Key, Vec<u8>>,
    retry_at: Option<Instant>,
    /// The encoded entry that is being stored. The buffer is reused.
    entry: Vec<u8>,
}

/// The entries of a journal of either format.
fn parse(file: &[u8]) -> HashMap<Key, Value> {
    if let Some(cells) = cells::read(file) {
        // A killed broker may have left two cells for one key, and the later one counts.
        return cells.into_iter().filter_map(|cell| postcard::from_bytes(cell).ok()).collect();
    }
    let (mut rest, mut values) = (file.strip_prefix(FORMAT_1).unwrap_or_default(), HashMap::new());
    // A killed broker may have left half an entry, whose MAD has not left.
    while let Ok(((key, value), more)) = postcard::take_from_bytes::<(Key, Option<Value>)>(rest) {
        match value {
            Some(value) => values.insert(key, value),
            None => values.remove(&key),
        };
        rest = more;
    }
    values
}

impl Journal {
    /// Opens the journal beside `socket`, and returns the entries that the last broker left.
    pub fn open(socket: &Path) -> Result<(Self, HashMap<Key, Value>)> {
        let mut folder = socket.as_os_str().to_owned();
        folder.push(".claims");
        let folder = PathBuf::from(folder);
        Self::open_in(&folder).map_err(|cause| match cause.kind() {
            io::ErrorKind::WouldBlock => Error::AlreadyServed(socket.into()),
            _ => Error::Path { path: folder, cause },
        })
    }

    fn open_in(folder: &Path) -> io::Result<(Self, HashMap<Key, Value>)> {
        let (folder, mut bytes) = (ClaimsFolder::open(folder)?, Vec::new());
        match folder.read("journal") {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            file => _ = file?.read_to_end(&mut bytes)?,
        }
        let (values, file) = (parse(&bytes), folder.create("journal.new")?);
        let (mut cells, mut stored, mut entry) =
            (Cells::create(file)?, foldhash::HashMap::default(), Vec::new());
        for (key, value) in &values {
            encode_into(&(key, value), &mut entry);
            stored.insert(key.clone(), cells.add(&entry)?);
        }
        folder.rename("journal.new", "journal")?;
        let unstored = Default::default();
        Ok((Self { folder, cells, stored, unstored, retry_at: None, entry }, values))
    }

    /// Stores a value, or erases it. If the disk is full, the broker carries on and retries later.
    pub fn set(&mut self, key: Key, value: Option<&Value>) {
        self.unstored.remove(&key);
        match value {
            Some(value) => {
                encode_into(&(&key, value), &mut self.entry);
                self.store_entry(key);
            }
            None => self.stored.remove(&key).into_iter().for_each(|cell| self.cells.remove(cell)),
        }
    }

    /// Stores `self.entry`. The old cell is freed only after the new one is complete.
    fn store_entry(&mut self, key: Key) {
        if self.retry_at.is_none() {
            match self.cells.add(&self.entry) {
                Ok(cell) => {
                    if let Some(old) = self.stored.insert(key, cell) {
                        self.cells.remove(old);
                    }
                    return;
                }
                Err(cause) => tracing::error!("a restart would lose records: {cause}"),
            }
            self.retry_at = Some(Instant::now() + RETRY_PAUSE);
        }
        self.unstored.insert(key, self.entry.clone());
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.retry_at
    }

    pub fn retry_if_due(&mut self) {
        if self.retry_at.take_if(|due| *due <= Instant::now()).is_some() {
            for (key, entry) in std::mem::take(&mut self.unstored) {
                self.entry = entry;
                self.store_entry(key);
            }
        }
    }

    /// A file to hand to a new client, which stays locked for as long as that keeps it open.
    /// Unlike a process ID, this works across PID namespaces and is never reused.
    pub fn liveness_lock(&self, slot: Slot) -> io::Result<File> {
        let name = slot.0.to_string();
        self.folder.create(&name)?;
        locked(self.folder.read(&name)?)
    }

    /// Whether a client still holds its lock. If the check itself fails, the client counts as
    /// alive.
    pub fn lives(&self, slot: Slot) -> bool {
        let attempt = self.folder.read(&slot.0.to_string()).and_then(locked);
        attempt.is_err_and(|cause| cause.kind() != io::ErrorKind::NotFound)
    }

    pub fn remove_liveness_lock(&self, slot: Slot) {
        self.folder.remove(&slot.0.to_string());
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use ibcm_cm_core::State;

    use super::*;

    /// Written by ibcmd 0.1.0 in `tests/compat/run`, up to the moment when that kills it.
    const RELEASED: &[u8] = include_bytes!("../../tests/fixtures/journal-1");

    fn reopen(folder: &Path) -> Vec<String> {
        let (_, values) = Journal::open_in(folder).unwrap();
        let mut entries: Vec<_> = values.iter().map(|entry| format!("{entry:?}")).collect();
        entries.sort();
        entries
    }

    #[test]
    fn a_journal_of_format_1_becomes_a_table_with_the_same_entries() {
        let values = parse(RELEASED);
        let count =
            |is_wanted: fn(&Value) -> bool| values.values().filter(|it| is_wanted(it)).count();
        assert_eq!(count(|it| matches!(it, Value::Ports(ports) if ports[0].name == "rxe0:1")), 1);
        assert_eq!(count(|it| matches!(it, Value::Client(client) if client.uid == 65534)), 6);
        assert_eq!(count(|it| matches!(it, Value::Service(all) if all[0].listens)), 2);
        assert_eq!(
            count(|it| matches!(it, Value::Record(it) if it.state == State::Established)),
            4
        );
        assert_eq!(count(|it| matches!(it, Value::Record(_))), 4, "three connections have ended");

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("journal");
        // With half an entry at its end.
        fs::write(&path, [RELEASED, &RELEASED[FORMAT_1.len()..][..4]].concat()).unwrap();
        let migrated = reopen(folder.path());
        assert_eq!(cells::read(&fs::read(&path).unwrap()).unwrap().len(), values.len());
        assert_eq!(reopen(folder.path()), migrated);
    }

    #[test]
    fn the_later_of_two_cells_for_a_key_counts_and_an_erased_entry_stays_gone() {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, _) = Journal::open_in(folder.path()).unwrap();
        let client = |pid| Value::Client(Identity { pid, ..Identity::default() });
        let [kept, erased] = [1, 2].map(|slot| Key::Client(Slot(slot)));
        journal.set(erased.clone(), Some(&client(1)));
        journal.set(kept.clone(), Some(&client(2)));
        journal.set(erased, None);
        // A kill before the old cell is freed. The new one comes first in the file.
        journal.stored.clear();
        journal.set(kept.clone(), Some(&client(3)));
        drop(journal);
        assert_eq!(reopen(folder.path()), [format!("{:?}", (kept, client(3)))]);
    }
}
