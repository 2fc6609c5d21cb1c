//! Reads the `IBCM_*` variables that stand in for the flags of `ibcmd` and `ibcmctl`. A flag that
//! is given takes precedence, and an error names the variable or file at fault.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ibcm_host::addr::{Hosts, PortAddress};
use ibcm_host::{Capture, ClassChoice, Devices, parse_switch, parse_tos};

type Result<T> = std::result::Result<T, String>;

/// Reads a variable of the environment. An empty one counts as unset.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn file(flag: Option<&Path>, name: &str) -> Option<PathBuf> {
    flag.map(PathBuf::from).or(variable(name).map(PathBuf::from))
}

/// The flag, or else `IBCM_DEVICE`, or else all.
pub fn devices(flag: Option<&Devices>) -> Result<Devices> {
    match (flag, variable("IBCM_DEVICE")) {
        (None, Some(name)) => {
            name.to_string_lossy().parse().map_err(|error| format!("IBCM_DEVICE: {error}"))
        }
        (flag, _) => Ok(flag.cloned().unwrap_or_default()),
    }
}

/// The flags, or else `IBCM_BESIDE_KERNEL` and `IBCM_OWN_CLASS`.
pub fn class(beside_kernel: bool, own_class: bool) -> Result<ClassChoice> {
    ClassChoice::new(beside_kernel.then_some(true), own_class.then_some(true), variable)
}

/// The flag, or else `IBCM_ROCE_V1`.
pub fn roce_v1(flag: bool) -> Result<bool> {
    variable("IBCM_ROCE_V1")
        .filter(|_| !flag)
        .map_or(Ok(flag), |value| parse_switch("IBCM_ROCE_V1", &value))
}

/// The flags, or else the list in `IBCM_ADDRESS`.
pub fn addresses(flags: &[PortAddress]) -> Result<Vec<PortAddress>> {
    match variable("IBCM_ADDRESS") {
        Some(list) if flags.is_empty() => (list.to_string_lossy().split(','))
            .map(|text| text.parse().map_err(|error| format!("IBCM_ADDRESS: {error}")))
            .collect(),
        _ => Ok(flags.into()),
    }
}

/// The type of service in `IBCM_TOS`.
pub fn tos() -> Result<Option<u8>> {
    let parsed = variable("IBCM_TOS").map(|text| parse_tos(&text.to_string_lossy()));
    parsed.transpose().map_err(|error| format!("IBCM_TOS: {error}"))
}

/// Reads the hosts file that the flag names, or else `IBCM_HOSTS`.
pub fn hosts(flag: Option<&Path>) -> Result<Hosts> {
    let read = |file: PathBuf| Hosts::read(&file).map_err(|error| error.to_string());
    Ok(file(flag, "IBCM_HOSTS").map(read).transpose()?.unwrap_or_default())
}

/// Creates the capture file that the flag names, or else `IBCM_CAPTURE`.
pub fn capture(flag: Option<&Path>) -> Result<Option<Arc<Capture>>> {
    let open = |file: PathBuf| {
        Capture::open(&file).map_err(|error| format!("cannot write the capture {file:?}: {error}"))
    };
    file(flag, "IBCM_CAPTURE").map(open).transpose()
}
