//! Finding our librdmacm, and putting it ahead of the system's.

use std::ffi::OsString;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{self, Path, PathBuf};
use std::{env, os};

use ibcm_tools::variables::variable;

use super::folder;
use crate::Result;
use crate::failure::invalid;

/// From the folder of this program: where cargo leaves it, and where the package does.
const LOCATIONS: [&str; 2] = ["librdmacm.so", "../lib/ibcm/librdmacm.so.1"];
const SEPARATORS: &[u8] = b" :";

/// Its path, in a form that `LD_PRELOAD` takes.
pub fn find() -> Result<PathBuf> {
    let library = match variable("IBCM_LIBRARY") {
        Some(named) => path::absolute(named)?,
        None => installed()?,
    };
    // The loader would only warn, and run the program on the system's library.
    let mut magic = [0; 4];
    match File::open(&library).and_then(|mut file| file.read(&mut magic)) {
        Ok(_) if magic == *b"\x7fELF" => {}
        Ok(_) => return Err(invalid(format!("{} is not a shared library", library.display()))),
        Err(cause) => return Err(invalid(format!("cannot read {}: {cause}", library.display()))),
    }
    if can_be_listed(&library) { Ok(library) } else { link_to(&library) }
}

fn installed() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let locations = LOCATIONS.map(|location| program.with_file_name(location));
    let found = locations.iter().find_map(|location| location.canonicalize().ok());
    found.ok_or_else(|| {
        invalid(format!(
            "ibcm's librdmacm is neither at {} nor at {}; `cargo install` leaves it out, so build \
             it with `cargo build --release --workspace`, and copy target/release/librdmacm.so \
             there or name it in IBCM_LIBRARY",
            locations[0].display(),
            locations[1].display()
        ))
    })
}

/// The loader splits the list at some characters, expands `$`, and has no way to quote them.
fn can_be_listed(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| SEPARATORS.contains(byte) || *byte == b'$')
}

fn link_to(library: &Path) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let link = folder::open()?.join(format!("librdmacm-{:016x}.so", hasher.finish()));
    if !can_be_listed(&link) {
        return Err(invalid(format!(
            "LD_PRELOAD cannot name {}; move it, or TMPDIR, to a path with no space, `:` or `$`",
            library.display()
        )));
    }
    match os::unix::fs::symlink(library, &link) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(cause.into()),
        _ => Ok(link),
    }
}

/// The program's `LD_PRELOAD`. A preloaded library answers to its soname, ahead of any RPATH and
/// for `dlopen` too. The user's own come first, so that they can wrap ours.
pub fn preloads(library: &Path) -> OsString {
    let (theirs, ours) = (variable("LD_PRELOAD").unwrap_or_default(), library.as_os_str());
    let theirs = theirs.as_bytes().split(|byte| SEPARATORS.contains(byte));
    let others = theirs.filter(|name| !name.is_empty() && *name != ours.as_bytes());
    OsString::from_vec(others.chain([ours.as_bytes()]).collect::<Vec<_>>().join(&b':'))
}
