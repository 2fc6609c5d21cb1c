//! Opens a device by name, for `Verbs::open`. libibverbs does not say why a device is missing from
//! its list, so after a failure this module looks in sysfs and `/dev` for the cause.

use std::ffi::CStr;
use std::path::Path;
use std::{fs, io, slice};

use ibcm_sys::Wakeup;

use super::abi::Context;
use super::errno::non_null;
use super::library::Library;
use crate::{Error, Result};

/// Checks that a few descriptors are free. Without them, libibverbs fails to load or finds no
/// provider, and does not say why. It looks for providers only once, so that failure would last.
pub(super) fn require_descriptors() -> Result<()> {
    const NEEDED_AT_ONCE: usize = 4;
    let reserved: Result<Vec<_>, _> = (0..NEEDED_AT_ONCE).map(|_| Wakeup::new()).collect();
    reserved.map(drop).map_err(|cause| Error::system("open the device", cause))
}

pub(super) fn open(library: &Library, name: &str) -> Result<*mut Context> {
    let mut count = 0;
    // SAFETY: the list holds `count` devices until it is freed, which an open one survives.
    let opened = unsafe {
        non_null((library.ibv_get_device_list)(&mut count)).and_then(|list| {
            let is_named = |device| {
                CStr::from_ptr((library.ibv_get_device_name)(device)).to_bytes() == name.as_bytes()
            };
            let devices = slice::from_raw_parts(list, count as usize);
            let device = devices.iter().copied().find(|&device| is_named(device));
            let opened = device.map(|device| non_null((library.ibv_open_device)(device)));
            (library.ibv_free_device_list)(list);
            opened.transpose()
        })
    };
    match opened {
        Ok(Some(context)) => Ok(context),
        Ok(None) => Err(diagnose(name).unwrap_or(Error::NoProvider { name: name.into() })),
        Err(cause) => Err(diagnose(name).unwrap_or(Error::system("open the device", cause))),
    }
}

/// Finds what keeps this process from the device's node, if anything does. libibverbs leaves such a
/// device out of its list.
fn diagnose(name: &str) -> Option<Error> {
    let failed = |cause| Some(Error::system("open the device", cause));
    match entries("/sys/class/infiniband") {
        Ok(devices) if devices.iter().any(|device| device.file_name() == name) => {}
        Ok(_) => return Some(Error::NoDevice { name: name.into() }),
        Err(cause) => return failed(cause),
    }
    let serves_it = |entry: &fs::DirEntry| {
        fs::read_to_string(entry.path().join("ibdev")).is_ok_and(|device| device.trim_end() == name)
    };
    let no_node = Some(Error::NoDeviceNode { name: name.into() });
    let node =
        match entries("/sys/class/infiniband_verbs").map(|all| all.into_iter().find(serves_it)) {
            Ok(Some(entry)) => Path::new("/dev/infiniband").join(entry.file_name()),
            Ok(None) => return no_node,
            Err(cause) => return failed(cause),
        };
    let cause = fs::File::options().read(true).write(true).open(&node).err()?;
    match cause.kind() {
        io::ErrorKind::NotFound => no_node,
        io::ErrorKind::PermissionDenied => {
            Some(Error::NoPermission { node: node.to_string_lossy().into() })
        }
        _ => failed(cause),
    }
}

/// Lists a class of sysfs. A class whose module is not loaded is absent, and counts as empty.
fn entries(class: &str) -> io::Result<Vec<fs::DirEntry>> {
    match fs::read_dir(class) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.collect(),
    }
}
