//! Ports: where MADs enter and leave, and the wrappers that stack on any of them.
//!
//! [`MadPort`] carries MADs, and [`PortTables`] gives a port's GIDs and P_Keys. On an adapter they
//! are [`UmadPort`] and [`HardwarePort`]; [`IbsimPort`] is both for a simulated subnet. The
//! wrappers are [`FaultyPort`], [`TappedPort`] and [`BesideKernelPort`].

mod beside_kernel;
mod faulty;
mod ibsim;
mod status;
mod sysfs;
mod tap;
mod umad;

use std::io;
use std::os::fd::AsFd;

pub use beside_kernel::BesideKernelPort;
pub use faulty::{Faults, FaultyPort};
pub use ibsim::{IbsimError, IbsimPort};
pub use status::{GidEntry, GidKind, LinkLayer, PortState, PortStatus};
pub use sysfs::HardwarePort;
pub use tap::{Direction, TappedPort};
pub use umad::{UmadError, UmadPort};

use crate::{AddressVector, Pkey, Qpn};

/// The length of a MAD on the wire.
pub const MAD_SIZE: usize = 256;

/// The port at the other end of a MAD: its receiver when sent, its sender when received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct MadAddress {
    /// The way there.
    pub vector: AddressVector,
    /// Its queue pair, nearly always QP1.
    pub qpn: Qpn,
    /// Our entry in the P_Key table.
    pub pkey_index: u16,
}

/// A MAD's bytes and its other end. Nothing about the bytes has been checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The other end.
    pub peer: MadAddress,
    /// The MAD.
    pub bytes: Vec<u8>,
}

/// Sends and receives MADs. Its descriptor is readable while [`receive`](Self::receive) has work.
pub trait MadPort: AsFd + Send + Sync {
    /// Sends one MAD, once. Success does not mean that it arrived.
    fn send(&self, mad: &Envelope) -> io::Result<()>;

    /// Takes the next MAD that has arrived. It never waits.
    fn receive(&self) -> io::Result<Option<Envelope>>;
}

/// A port's tables.
pub trait PortTables: Send + Sync {
    /// Its present condition.
    fn status(&self) -> io::Result<PortStatus>;

    /// The GID at `index`, unless that entry is empty.
    fn gid(&self, index: u8) -> io::Result<Option<GidEntry>>;

    /// The index of the last GID entry, empty or not.
    fn last_gid_index(&self) -> u8;

    /// The P_Key table.
    fn pkeys(&self) -> io::Result<Vec<Pkey>>;

    /// On RoCE, the type of service that the kernel gives connections that set none.
    fn default_tos(&self) -> Option<u8> {
        None
    }
}

impl dyn PortTables + '_ {
    /// The GIDs in use, in the table's order, each read only when it is asked for.
    pub fn gids(&self) -> impl Iterator<Item = io::Result<GidEntry>> {
        (0..=self.last_gid_index()).filter_map(|index| self.gid(index).transpose())
    }
}
