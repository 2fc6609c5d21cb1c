//! Finds ibcm's C libraries for `run`, and builds the loader's variables that put them ahead of the
//! system's.
//!
//! librdmacm is always preloaded, and libibverbs only for a soft device. If a library is not
//! installed, the copy that is embedded in this program is written to the user's folder.

use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{self, Path, PathBuf};
use std::{env, os, process};

use ibcm_host::variable;
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::folder;
use crate::Result;
use crate::failure::invalid;

const SEPARATORS: &[u8] = b" :";

struct Library {
    /// Its file's name, up to `.so`.
    stem: &'static str,
    /// The library as it was built with this program.
    bytes: &'static [u8],
}

static RDMACM: Library = Library { stem: "librdmacm", bytes: ibcm_embed::library!("librdmacm") };
static VERBS: Library = Library { stem: "libibverbs", bytes: ibcm_embed::library!("libibverbs") };

impl Library {
    /// Returns the library's path, in a form that `LD_PRELOAD` accepts.
    fn find(&self) -> Result<PathBuf> {
        let library = match variable("IBCM_LIBRARY") {
            Some(named) if self.stem == RDMACM.stem => path::absolute(named)?,
            _ => self.installed()?,
        };
        // Given a bad file, the loader would only warn, and run the program on the system's
        // library.
        let mut magic = [0; 4];
        match File::open(&library).and_then(|mut file| file.read(&mut magic)) {
            Ok(_) if magic == *b"\x7fELF" => {}
            Ok(_) => return Err(invalid(format!("{} is not a shared library", library.display()))),
            Err(cause) => {
                return Err(invalid(format!("cannot read {}: {cause}", library.display())));
            }
        }
        if statvfs(&library).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC)) {
            let cause = "is on a file system that is mounted noexec; move it, or TMPDIR";
            return Err(invalid(format!("{} {cause}", library.display())));
        }
        if can_be_listed(&library) { Ok(library) } else { self.link_to(&library) }
    }

    /// Looks for the packaged library, then for one beside this program, and only then unpacks the
    /// embedded one. The first two can be read by other users too.
    fn installed(&self) -> Result<PathBuf> {
        let (program, stem) = (env::current_exe()?, self.stem);
        let beside = program.with_file_name(format!("{stem}.so"));
        match program.with_file_name(format!("../lib/ibcm/{stem}.so.1")).canonicalize() {
            Ok(packaged) => Ok(packaged),
            _ if self.is_in(&beside) => Ok(beside),
            _ if self.bytes.is_empty() => {
                Err(invalid(format!("this ibcmctl was built without {stem}.so")))
            }
            _ => self.unpack(),
        }
    }

    fn is_in(&self, file: &Path) -> bool {
        fs::read(file).is_ok_and(|bytes| bytes == self.bytes)
    }

    /// Writes it to the user's folder, under a name that no other build has.
    fn unpack(&self) -> Result<PathBuf> {
        let file = file_for(self.stem, crc32fast::hash(self.bytes))?;
        if !self.is_in(&file) {
            // Another `run` must never load half of it.
            let partial = file.with_extension(process::id().to_string());
            fs::write(&partial, self.bytes).and_then(|()| fs::rename(&partial, &file)).map_err(
                |cause| {
                    let _ = fs::remove_file(&partial);
                    invalid(format!(
                        "cannot write {}: {cause}; name another place in TMPDIR",
                        file.display()
                    ))
                },
            )?;
        }
        Ok(file)
    }

    fn link_to(&self, library: &Path) -> Result<PathBuf> {
        let place = file_for(self.stem, library)?;
        if !can_be_listed(&place) {
            return Err(invalid(format!(
                "LD_PRELOAD cannot name {}; move it, or TMPDIR, to a path with no space, `:` or `$`",
                library.display()
            )));
        }
        link(library, place)
    }
}

/// A path in the user's folder, named by a hash of `what`.
fn file_for(stem: &str, what: impl Hash) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    what.hash(&mut hasher);
    Ok(folder::open()?.join(format!("{stem}-{:016x}.so", hasher.finish())))
}

fn link(target: &Path, place: PathBuf) -> Result<PathBuf> {
    match os::unix::fs::symlink(target, &place) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(cause.into()),
        _ => Ok(place),
    }
}

/// Whether `LD_PRELOAD` can hold this path. The loader splits the list at spaces and colons,
/// expands `$`, and has no way to quote them.
fn can_be_listed(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| SEPARATORS.contains(byte) || *byte == b'$')
}

/// Makes a folder with the links `librdmacm.so` and `libibverbs.so`, for `LD_LIBRARY_PATH`. Some
/// programs, such as NCCL, pass those names to `dlopen` and would get the system's libraries.
fn link_folder(paths: &[PathBuf; 2]) -> Result<PathBuf> {
    let folder = file_for("links", paths)?.with_extension("");
    fs::create_dir_all(&folder)?;
    for (library, path) in [&RDMACM, &VERBS].into_iter().zip(paths) {
        link(path, folder.join(format!("{}.so", library.stem)))?;
    }
    Ok(folder)
}

/// The loader's variables for the program. A preloaded library answers to its soname, ahead of any
/// RPATH and for `dlopen` too. The user's own come first, so that they can wrap ours.
///
/// `IBCM_ADDED` tells an inner `run` what to take out again.
pub fn variables(has_soft_device: bool) -> Result<Vec<(&'static str, OsString)>> {
    let (mut preloads, mut folders) = (vec![RDMACM.find()?], Vec::new());
    if has_soft_device {
        let both = [preloads.remove(0), VERBS.find()?];
        folders.push(link_folder(&both)?);
        preloads.extend(both);
    }
    let entries = |name, separators: &[u8]| {
        let list = variable(name).unwrap_or_default();
        let entries =
            list.as_bytes().split(|byte| separators.contains(byte)).filter(|_| !list.is_empty());
        Vec::from_iter(entries.map(|entry| PathBuf::from(OsString::from_vec(entry.into()))))
    };
    let (added, added_before) = ([&preloads[..], &folders].concat(), entries("IBCM_ADDED", b":"));
    let theirs = |name, separators| {
        entries(name, separators)
            .into_iter()
            .filter(|it| !added.contains(it) && !added_before.contains(it))
    };
    let preloads = theirs("LD_PRELOAD", SEPARATORS)
        .filter(|it| !it.as_os_str().is_empty())
        .chain(preloads)
        .collect();
    let folders = folders.into_iter().chain(theirs("LD_LIBRARY_PATH", b":")).collect();
    let lists: [(_, Vec<_>); 3] =
        [("LD_PRELOAD", preloads), ("LD_LIBRARY_PATH", folders), ("IBCM_ADDED", added)];
    let needed =
        lists.into_iter().filter(|(name, list)| !list.is_empty() || variable(name).is_some());
    let joined = |list: Vec<PathBuf>| {
        Vec::from_iter(list.into_iter().map(OsString::from)).join(":".as_ref())
    };
    Ok(needed.map(|(name, list)| (name, joined(list))).collect())
}
