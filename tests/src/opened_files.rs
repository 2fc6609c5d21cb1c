//! Reports, by inotify, which files any process opens under some folders. Tests use it to count
//! reads of sysfs.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, Reader, WatchFlags};

/// A watch on some folders.
pub struct OpenedFiles(OwnedFd);

impl OpenedFiles {
    /// Watches each folder and all folders below it. Symbolic links below a given folder are not
    /// followed.
    pub fn under(folders: &[impl AsRef<Path>]) -> Self {
        let watch = Self(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).unwrap());
        folders.iter().for_each(|folder| watch.add(folder.as_ref()));
        watch.take();
        watch
    }

    fn add(&self, folder: &Path) {
        inotify::add_watch(&self.0, folder, WatchFlags::OPEN).unwrap();
        let entries = folder.read_dir().unwrap().map(Result::unwrap);
        entries.filter(|it| it.file_type().unwrap().is_dir()).for_each(|it| self.add(&it.path()));
    }

    /// The names that have been opened since the last call.
    pub fn take(&self) -> Vec<String> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut events, mut names) = (Reader::new(&self.0, &mut buffer), Vec::new());
        while let Ok(event) = events.next() {
            names.push(event.file_name().unwrap_or(c".").to_string_lossy().into_owned());
        }
        names
    }
}
