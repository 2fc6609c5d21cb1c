//! Why a host cannot do what was asked, in one line with the remedy.

use std::io;
use std::net::SocketAddr;

use ibcm_addr::ResolveError;
use ibcm_mad::port::{PortState, UmadError};

/// The result of a call on a host.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a host cannot do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host has no RDMA hardware.
    #[error(
        "no RDMA device on this host; load its driver, or do without one: `--device soft` or IBCM_DEVICE=soft"
    )]
    NoDevice,
    /// No port has the name.
    #[error(
        "no RDMA device or port is named {0:?}; `ibcmctl devices` lists them, and `soft` needs none"
    )]
    UnknownDevice(String),
    /// The text cannot name a device.
    #[error("{0:?} is not a device name; give one like mlx5_0, rxe0:1, soft or soft:192.0.2.1")]
    BadName(String),
    /// The port's MADs cannot be ours.
    #[error("cannot use {port}: {cause}")]
    Claim {
        /// Its name.
        port: String,
        /// Why not.
        cause: UmadError,
    },
    /// The port carries no traffic.
    #[error("port {port} is {state}; bring its link up, and check the cable and the switch")]
    PortDown {
        /// Its name.
        port: String,
        /// Its state.
        state: PortState,
    },
    /// The link cannot carry RoCE.
    #[error("the MTU of {0} is too small for RoCE; raise it to 352 or more")]
    MtuTooSmall(String),
    /// Another ID has the port number.
    #[error("{0} is in use by another ID; choose another port")]
    AddressInUse(SocketAddr),
    /// Every port number that we pick from is taken.
    #[error("no port number is free; close some connections")]
    NoFreePort,
    /// An address leads to no port.
    #[error(transparent)]
    Resolve(#[from] ResolveError),
    /// The soft device did not open.
    #[error(transparent)]
    Soft(#[from] ibcm_softroce::OpenError),
    /// A device did not open.
    #[error(transparent)]
    Datapath(#[from] ibcm_datapath::Error),
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}
