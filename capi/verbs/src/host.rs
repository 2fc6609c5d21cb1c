//! The calls of libibverbs that concern the host and need no device: reading sysfs, and preparing
//! for `fork`. The soft device needs no such preparation, so those calls do nothing.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, slice};

/// The device reaches memory by the process's own addresses, so no page is ever pinned.
const IBV_FORK_UNNEEDED: c_int = 2;

export! { "1.0"
    fn ibv_get_sysfs_path() -> *const c_char {
        c"/sys".as_ptr()
    }

    fn ibv_read_sysfs_file(folder: *const c_char, file: *const c_char, into: *mut u8, room: usize) -> c_int {
        // SAFETY: the program passes two strings, and that much room.
        let ([folder, file], into) = unsafe { ([folder, file].map(|it| CStr::from_ptr(it)), slice::from_raw_parts_mut(into, room)) };
        let path = Path::new(OsStr::from_bytes(folder.to_bytes())).join(OsStr::from_bytes(file.to_bytes()));
        let Ok(text) = fs::read(path) else { return -1 };
        let line = [text.strip_suffix(b"\n").unwrap_or(&text), b"\0"].concat();
        let Some(into) = into.get_mut(..line.len()) else { return -1 };
        into.copy_from_slice(&line);
        line.len() as c_int - 1
    }
}

export! { "1.1"
    fn ibv_fork_init() -> c_int { 0 }
    fn ibv_dontfork_range() -> c_int { 0 }
    fn ibv_dofork_range() -> c_int { 0 }
}

export! { "1.13" fn ibv_is_fork_initialized() -> c_int { IBV_FORK_UNNEEDED } }

// Only a message's last byte is sure to be written last.
export! { "1.14" fn ibv_query_qp_data_in_order() -> c_int { 0 } }
