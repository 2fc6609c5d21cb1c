//! Whom a port can reach, and who can reach it.
//!
//! That follows from the class versions that `class` could register: the standard one, which
//! Linux's CM speaks, and ibcm's own. `Reach` crosses the broker's socket, so keep its order.

use ibcm_cm_core::Versions;

/// Which versions of the CM class a port has, and so who can be its peer.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Reach {
    /// The port has the standard version and ibcm's own.
    OwnsClass,
    /// The port has the standard version, and another process has ibcm's own.
    StandardVersionOnly,
    /// The port has ibcm's own version, and reads standard answers at the kernel's tracepoint.
    BesideKernel,
    /// The port has only ibcm's own version. The text says why it cannot reach Linux's CM.
    OwnVersionOnly(String),
}

impl Reach {
    /// The reach of a process that was told to use only ibcm's own version.
    #[doc(hidden)]
    pub fn by_choice() -> Self {
        Self::OwnVersionOnly("--beside-kernel or IBCM_BESIDE_KERNEL is set".into())
    }

    /// Whether it has the standard version, so that Linux's CM can connect to it.
    pub fn owns_class(&self) -> bool {
        matches!(self, Self::OwnsClass | Self::StandardVersionOnly)
    }

    /// Whether it can connect to a listener of Linux's CM.
    pub fn reaches_linux(&self) -> bool {
        !matches!(self, Self::OwnVersionOnly(_))
    }

    /// Whom it can connect to, in words.
    pub fn reaches(&self) -> String {
        match self {
            Self::OwnsClass | Self::BesideKernel => "Linux's CM, and ibcm".into(),
            Self::StandardVersionOnly => "Linux's CM, and ibcm where that owns the class".into(),
            Self::OwnVersionOnly(why) => format!("ibcm, but not Linux's CM, as {why}"),
        }
    }

    /// Who can connect to it, in words.
    pub fn reached_by(&self) -> &'static str {
        match self {
            Self::OwnsClass => "Linux's CM, and ibcm",
            Self::StandardVersionOnly => "Linux's CM, and ibcm where that can reach Linux's CM",
            Self::BesideKernel | Self::OwnVersionOnly(_) => "ibcm, but not Linux's CM",
        }
    }

    /// The class versions in which it asks.
    #[doc(hidden)]
    #[inline]
    pub fn versions(&self) -> Versions {
        match self {
            Self::OwnsClass | Self::BesideKernel => Versions::Both,
            Self::StandardVersionOnly => Versions::Standard,
            Self::OwnVersionOnly(_) => Versions::BesideKernel,
        }
    }
}
