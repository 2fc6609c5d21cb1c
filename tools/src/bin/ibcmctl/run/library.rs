//! Finding our C libraries, and putting them ahead of the system's.

use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{self, Path, PathBuf};
use std::{env, os, process};

use ibcm_tools::variables::variable;
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::folder;
use crate::Result;
use crate::failure::invalid;

const SEPARATORS: &[u8] = b" :";

pub struct Library {
    /// Its file's name, up to `.so`.
    stem: &'static str,
    /// The library as it was built with this program.
    bytes: &'static [u8],
}

pub static RDMACM: Library =
    Library { stem: "librdmacm", bytes: ibcm_embed::library!("librdmacm.so") };
pub static VERBS: Library =
    Library { stem: "libibverbs", bytes: ibcm_embed::library!("libibverbs.so") };

impl Library {
    /// Its path, in a form that `LD_PRELOAD` takes.
    pub fn find(&self) -> Result<PathBuf> {
        let library = match variable("IBCM_LIBRARY") {
            Some(named) if self.stem == RDMACM.stem => path::absolute(named)?,
            _ => self.installed()?,
        };
        // The loader would only warn, and run the program on the system's library.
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

    /// A file that is there already is better than our own copy, as every user can read it.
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
        let file = self.file_for(crc32fast::hash(self.bytes))?;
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

    fn file_for(&self, what: impl Hash) -> Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        what.hash(&mut hasher);
        Ok(folder::open()?.join(format!("{}-{:016x}.so", self.stem, hasher.finish())))
    }

    fn link_to(&self, library: &Path) -> Result<PathBuf> {
        let link = self.file_for(library)?;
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
}

/// The loader splits the list at some characters, expands `$`, and has no way to quote them.
fn can_be_listed(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| SEPARATORS.contains(byte) || *byte == b'$')
}

/// The program's `LD_PRELOAD`. A preloaded library answers to its soname, ahead of any RPATH and
/// for `dlopen` too. The user's own come first, so that they can wrap ours. Those that an outer
/// `run` has put there, which it has named in `IBCM_PRELOADED`, are left out.
pub fn preloads(ours: &[PathBuf]) -> [(&'static str, OsString); 2] {
    let ours: Vec<_> = ours.iter().map(|path| path.as_os_str().as_bytes()).collect();
    let [theirs, outer] =
        ["LD_PRELOAD", "IBCM_PRELOADED"].map(|name| variable(name).unwrap_or_default());
    let [theirs, outer] = [&theirs, &outer]
        .map(|list| Vec::from_iter(list.as_bytes().split(|byte| SEPARATORS.contains(byte))));
    let others = theirs
        .into_iter()
        .filter(|name| !name.is_empty() && !ours.contains(name) && !outer.contains(name));
    let all: Vec<_> = others.chain(ours.iter().copied()).collect();
    [("LD_PRELOAD", all), ("IBCM_PRELOADED", ours)]
        .map(|(name, list)| (name, OsString::from_vec(list.join(&b':'))))
}
