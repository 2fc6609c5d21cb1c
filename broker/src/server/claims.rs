//! The folder in which a broker keeps what must outlast it: a journal, and a lock for each client.
//!
//! Nothing is synced. The page cache survives a killed broker, and after a crash of the whole host
//! there is no client left.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ibcm_cm_core::PortId;
use ibcm_cm_core::id::{Address, Binding, IdKey};
use ibcm_host::JoinRequest;
use ibcm_mad::ServiceId;
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use crate::protocol::encode;
use crate::switchboard::{Record, RecordKey};
use crate::{Error, Result, ServedPort, Slot};

const HEADING: &[u8] = b"ibcmd journal 1\n";
/// The journal is rewritten when it is this much longer than twice what is live.
const SLACK: usize = 1 << 20;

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
    Record(Record),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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
    /// False from a restart until its client names it.
    #[serde(skip)]
    pub is_confirmed: bool,
}

pub(super) struct Claims {
    folder: PathBuf,
    _sole_use: File,
    journal: File,
    live: HashMap<Key, Vec<u8>>,
    live_length: usize,
    length: usize,
    unwritten: Vec<u8>,
    /// A write has failed, and may have left half an entry.
    is_torn: bool,
    failed_at: Option<Instant>,
}

fn locked(file: File) -> io::Result<File> {
    flock(&file, FlockOperation::NonBlockingLockExclusive)?;
    Ok(file)
}

impl Claims {
    /// With what the last broker at that socket left.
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
        folder.parent().map(fs::create_dir_all).transpose()?;
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let _sole_use = locked(File::open(folder)?)?;
        let journal = File::options().append(true).create(true).open(folder.join("journal"))?;
        let (stored, mut values) = (fs::read(folder.join("journal"))?, HashMap::new());
        let mut rest = stored.strip_prefix(HEADING).unwrap_or_default();
        // A killed broker may have left half an entry, whose MAD has not left.
        while let Ok(((key, value), more)) = postcard::take_from_bytes::<(Key, Option<Value>)>(rest)
        {
            match value {
                Some(value) => values.insert(key, value),
                None => values.remove(&key),
            };
            rest = more;
        }
        let mut claims = Self {
            folder: folder.into(),
            _sole_use,
            journal,
            live: HashMap::new(),
            live_length: 0,
            length: 0,
            unwritten: Vec::new(),
            is_torn: true,
            failed_at: None,
        };
        values.iter().for_each(|(key, value)| claims.set(key.clone(), Some(value)));
        claims.write()?;
        Ok((claims, values))
    }

    pub fn set(&mut self, key: Key, value: Option<&Value>) {
        let entry = encode(&(&key, value));
        self.unwritten.extend(&entry);
        self.live_length += value.map_or(0, |_| entry.len());
        let old =
            if value.is_some() { self.live.insert(key, entry) } else { self.live.remove(&key) };
        self.live_length -= old.map_or(0, |old| old.len());
    }

    /// Writes what has been set. If that fails the broker goes on, and tries again each second.
    pub fn commit(&mut self) {
        if self.failed_at.is_some_and(|then| then.elapsed() < Duration::from_secs(1)) {
            return self.unwritten.clear();
        }
        if !self.unwritten.is_empty() || self.is_torn {
            let failure = self.write().err();
            failure
                .iter()
                .for_each(|cause| tracing::error!("a restart would lose claims: {cause}"));
            self.failed_at = failure.map(|_| Instant::now());
        }
    }

    fn write(&mut self) -> io::Result<()> {
        self.length += self.unwritten.len();
        let outcome = match self.is_torn || self.length > 2 * self.live_length + SLACK {
            true => self.rewrite(),
            false => self.journal.write_all(&self.unwritten),
        };
        self.unwritten.clear();
        self.is_torn = outcome.is_err();
        outcome
    }

    fn rewrite(&mut self) -> io::Result<()> {
        let whole = self.live.values().fold(HEADING.to_vec(), |mut whole, entry| {
            whole.extend(entry);
            whole
        });
        let mut fresh = File::create(self.folder.join("journal.new"))?;
        fresh.write_all(&whole)?;
        fs::rename(self.folder.join("journal.new"), self.folder.join("journal"))?;
        (self.journal, self.length) = (fresh, whole.len());
        Ok(())
    }

    /// A file to hand to a new client, which stays locked for as long as that keeps it open.
    /// Unlike a process ID, this works across PID namespaces and is never reused.
    pub fn sign_of_life(&self, slot: Slot) -> io::Result<File> {
        self.erase_sign_of_life(slot);
        File::create_new(self.sign(slot))?;
        locked(File::open(self.sign(slot))?)
    }

    pub fn lives(&self, slot: Slot) -> bool {
        let attempt = File::open(self.sign(slot)).and_then(locked);
        attempt.is_err_and(|cause| cause.kind() != io::ErrorKind::NotFound)
    }

    pub fn erase_sign_of_life(&self, slot: Slot) {
        let _may_not_exist = fs::remove_file(self.sign(slot));
    }

    fn sign(&self, slot: Slot) -> PathBuf {
        self.folder.join(slot.0.to_string())
    }
}
