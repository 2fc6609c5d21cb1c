//! Parses `--group`. Names are looked up through libc, so every database that the system uses
//! counts.

use std::ffi::CString;

/// Reads a group's name or number. Call it before any thread starts.
#[allow(unsafe_code)]
pub fn find(text: &str) -> Result<u32, String> {
    // To chown(2), the highest number means "leave the group as it is".
    if let Some(gid) = text.parse().ok().filter(|&gid| gid != u32::MAX) {
        return Ok(gid);
    }
    let name = CString::new(text).map_err(|error| error.to_string())?;
    // SAFETY: the name ends with a NUL. The entry is null or valid until the next look-up, and
    // nothing else in this program makes one.
    let gid = unsafe { libc::getgrnam(name.as_ptr()).as_ref().map(|entry| entry.gr_gid) };
    gid.ok_or_else(|| "there is no such group; `groupadd --system NAME` makes one".into())
}
