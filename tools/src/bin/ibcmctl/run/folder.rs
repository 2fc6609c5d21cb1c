//! The private folder in which one user's `ibcmctl run` commands find each other's brokers, and
//! keep the libraries that they unpack.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, PathBuf};
use std::{env, io};

use ibcm::ErrorKind;

use crate::{Failure, Result};

/// Returns the folder, and creates it if need be. It is not under `XDG_RUNTIME_DIR`, which may be
/// removed while a daemon still runs.
pub fn open() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = env::temp_dir().join(format!("ibcm-run-{user}"));
    let open = || {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let found = fs::symlink_metadata(&folder)?;
        if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
            return Err(io::Error::other("it is not a folder that only you can open"));
        }
        path::absolute(&folder)
    };
    open().map_err(|cause| {
        let cause =
            format!("cannot use {}: {cause}; name another place in TMPDIR", folder.display());
        Failure::Setup(ErrorKind::Other, cause)
    })
}
