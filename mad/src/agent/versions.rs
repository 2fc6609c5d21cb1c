//! The class versions in which a client asks.
//!
//! Linux gives version 2 of the CM class to one owner, usually ib_cm. Beside that module, ibcm
//! listens in a version of its own, so a client may have to try both.

use crate::cm::{BESIDE_KERNEL_VERSION, CLASS_VERSION};

/// The class versions in which a client asks for a connection or a service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Versions {
    /// Only version 2, as Linux does.
    #[default]
    Standard,
    /// Version 2, and then ours if nothing listens there. So a listener of the kernel's wins.
    Both,
    /// Only ours, as an answer in version 2 could not be read.
    BesideKernel,
}

impl Versions {
    /// The class version of the first request.
    pub fn first(self) -> u8 {
        if self == Self::BesideKernel { BESIDE_KERNEL_VERSION } else { CLASS_VERSION }
    }
}
