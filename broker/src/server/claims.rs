//! The folder `SOCKET.claims`, which holds the journal and a lock for each client.
//!
//! Its parent may be open to other users, as `/tmp` is. So the folder must be ours, every file is
//! reached through its descriptor, and no link is followed.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, FlockOperation, Mode, OFlags};
use rustix::fs::{flock, openat, renameat, statat, unlinkat};
use rustix::io::Errno;
use rustix::process::geteuid;

/// `NONBLOCK` keeps a FIFO in the folder from blocking an `open`.
const FLAGS: OFlags = OFlags::CLOEXEC.union(OFlags::NOFOLLOW).union(OFlags::NONBLOCK);

/// The open folder. It is locked while it is open, which keeps a second broker out.
pub(super) struct ClaimsFolder(File);

pub(super) fn locked(file: File) -> io::Result<File> {
    flock(&file, FlockOperation::NonBlockingLockExclusive)?;
    Ok(file)
}

impl ClaimsFolder {
    pub fn open(path: &Path) -> io::Result<Self> {
        path.parent().map(fs::create_dir_all).transpose()?;
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let folder = match openat(CWD, path, FLAGS | OFlags::DIRECTORY, Mode::empty()) {
            Err(Errno::LOOP | Errno::NOTDIR) => {
                return Err(io::Error::other("it is a link; remove it"));
            }
            opened => File::from(opened?),
        };
        let owner = folder.metadata()?.uid();
        if owner != geteuid().as_raw() {
            return Err(io::Error::other(format!("it belongs to user {owner}; remove it")));
        }
        folder.set_permissions(Permissions::from_mode(0o700))?;
        locked(folder).map(Self)
    }

    pub fn read(&self, name: &str) -> io::Result<File> {
        self.require_file(name)?;
        Ok(openat(&self.0, name, FLAGS, Mode::empty())?.into())
    }

    /// Makes a file that only our user can open, in place of any of that name.
    pub fn create(&self, name: &str) -> io::Result<File> {
        self.require_file(name)?;
        self.remove(name);
        let flags = FLAGS | OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        Ok(openat(&self.0, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(renameat(&self.0, from, &self.0, to)?)
    }

    pub fn remove(&self, name: &str) {
        let _ = unlinkat(&self.0, name, AtFlags::empty());
    }

    /// Fails if something else than a regular file has that name.
    fn require_file(&self, name: &str) -> io::Result<()> {
        match statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(found) if !FileType::from_raw_mode(found.st_mode).is_file() => Err(
                io::Error::other(format!("{name} in it is a link or a special file; remove it")),
            ),
            _ => Ok(()),
        }
    }
}
