//! Reads the `IBCM_*` variables that stand in for a program's settings, and for the flags of `ibcmd`
//! and `ibcmctl`. A value that is given takes precedence, and an error names the variable or file
//! at fault.

use std::env;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::addr::{Hosts, PortAddress};
use crate::{Capture, ClassChoice, Devices, parse_tos};

type Result<T> = std::result::Result<T, String>;

/// Reads a variable of the environment. An empty one counts as unset.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Where the settings that were not given come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Variables {
    /// From the process's environment.
    #[default]
    Environment,
    /// From nowhere: each has its default.
    Ignored,
}

impl Variables {
    fn get(self, name: &str) -> Option<OsString> {
        variable(name).filter(|_| self == Self::Environment)
    }

    /// The given value, or else the variable's as `parse` reads it.
    pub fn parsed<T, E: Display>(
        self,
        given: Option<T>,
        name: &str,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        match (given, self.get(name)) {
            (None, Some(value)) => parse(&value.to_string_lossy())
                .map(Some)
                .map_err(|cause| format!("{name}: {cause}")),
            (given, _) => Ok(given),
        }
    }

    /// The given value, or else that of a variable which turns something on or off.
    pub fn switch(self, given: Option<bool>, name: &str) -> Result<Option<bool>> {
        self.parsed(given, name, |text| match text.trim().to_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(true),
            "0" | "false" | "no" | "off" => Ok(false),
            other => Err(format!("it is {other:?}; set it to 1 or 0")),
        })
    }

    fn file(self, given: Option<&Path>, name: &str) -> Option<PathBuf> {
        given.map(PathBuf::from).or(self.get(name).map(PathBuf::from))
    }

    /// The given devices, or else `IBCM_DEVICE`, or else all.
    pub fn devices(self, given: Option<Devices>) -> Result<Devices> {
        Ok(self.parsed(given, "IBCM_DEVICE", str::parse)?.unwrap_or_default())
    }

    /// Combines `--beside-kernel` and `--own-class`. An option that is not given is read from its
    /// variable, unless the other option is on.
    pub fn class(
        self,
        beside_kernel: Option<bool>,
        own_class: Option<bool>,
    ) -> Result<ClassChoice> {
        let is_on = |given: Option<bool>, other: Option<bool>, name| {
            let source = if other == Some(true) { Self::Ignored } else { self };
            source.switch(given, name).map(Option::unwrap_or_default)
        };
        let beside = is_on(beside_kernel, own_class, "IBCM_BESIDE_KERNEL")?;
        match (beside, is_on(own_class, beside_kernel, "IBCM_OWN_CLASS")?) {
            (true, true) => {
                Err("--beside-kernel (IBCM_BESIDE_KERNEL) never takes the CM class, and \
                     --own-class (IBCM_OWN_CLASS) demands it; choose one"
                    .into())
            }
            (true, _) => Ok(ClassChoice::BesideKernel),
            (_, true) => Ok(ClassChoice::Own),
            _ => Ok(ClassChoice::IfFree),
        }
    }

    /// The given choice, or else `IBCM_ROCE_V1`.
    pub fn roce_v1(self, given: Option<bool>) -> Result<bool> {
        Ok(self.switch(given, "IBCM_ROCE_V1")?.unwrap_or_default())
    }

    /// The given addresses, or if there are none the list in `IBCM_ADDRESS`.
    pub fn addresses(self, given: &[PortAddress]) -> Result<Vec<PortAddress>> {
        let given = Some(given.to_vec()).filter(|list| !list.is_empty());
        let list = self.parsed(given, "IBCM_ADDRESS", |it| it.split(',').map(str::parse).collect());
        Ok(list?.unwrap_or_default())
    }

    /// The given type of service, or else `IBCM_TOS`.
    pub fn tos(self, given: Option<u8>) -> Result<Option<u8>> {
        self.parsed(given, "IBCM_TOS", parse_tos)
    }

    /// Reads the given hosts file, or else `IBCM_HOSTS`.
    pub fn hosts(self, given: Option<&Path>) -> Result<Hosts> {
        let read = |file: PathBuf| Hosts::read(&file).map_err(|error| error.to_string());
        Ok(self.file(given, "IBCM_HOSTS").map(read).transpose()?.unwrap_or_default())
    }

    /// Creates the given capture file, or else `IBCM_CAPTURE`.
    pub fn capture(self, given: Option<&Path>) -> Result<Option<Arc<Capture>>> {
        let open = |file: PathBuf| {
            Capture::open(&file)
                .map_err(|error| format!("cannot write the capture {file:?}: {error}"))
        };
        self.file(given, "IBCM_CAPTURE").map(open).transpose()
    }
}
