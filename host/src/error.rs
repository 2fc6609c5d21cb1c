//! The errors of a host. Each message is one line, and says what to do where that is known.
//! `classify` maps them to kinds.

use std::io;
use std::net::IpAddr;

use crate::addr::ResolveError;
use ibcm_cm_core::id::Address;
use ibcm_mad::port::{PortState, UmadError};
use ibcm_mad::{Gid, Pkey};

use crate::ErrorKind;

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
    #[error(
        "{0:?} is not a device name; give one like mlx5_0, rxe0:1, soft, soft:192.0.2.1 or ibsim:h2"
    )]
    BadName(String),
    /// The port's CM class cannot be claimed.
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
    /// The link is up, but no subnet manager has configured it.
    #[error("port {0} has no subnet manager; start one, such as opensm, on a host of the subnet")]
    NoSubnetManager(String),
    /// The port is no member of a partition.
    #[error(
        "port {port} is not in partition {pkey}; add it in the subnet manager's partitions.conf"
    )]
    NotInPartition {
        /// Its name.
        port: String,
        /// The partition.
        pkey: Pkey,
    },
    /// A queue pair has a P_Key index at which its partition no longer is.
    #[error("the subnet manager has moved {0} in the port's P_Key table; make a new queue pair")]
    PkeyMoved(Pkey),
    /// No port has the GID.
    #[error("no port of ours has the GID {0}; `ibcmctl devices` lists them")]
    NotOurGid(Gid),
    /// No resolver knows the address.
    #[error(
        "no GID is known for {0}; give this port an --address in its subnet, list it in --hosts, or use [gid:GID]:PORT"
    )]
    Unresolved(IpAddr),
    /// The InfiniBand port has no address of the peer's family.
    #[error(
        "this host has no address on InfiniBand from which to reach {0}; give one with --address, or list it in the hosts file"
    )]
    NoSourceAddress(IpAddr),
    /// The ID is bound to the other kind of address.
    #[error("an IP address and an AF_IB one cannot be the two ends of a connection")]
    MixedFamilies,
    /// The subnet administrator did not give what was asked.
    #[error(transparent)]
    Subnet(#[from] ibcm_sa_client::SaError),
    /// A multicast group cannot be joined.
    #[error(transparent)]
    Group(#[from] ibcm_mcast::GroupError),
    /// The port space needs InfiniBand.
    #[error("the IPoIB port space exists only on InfiniBand, and {0} is RoCE; use the UDP one")]
    NotInfiniBand(String),
    /// The simulated device did not open.
    #[error(transparent)]
    Ibsim(#[from] ibcm_softroce::IbsimError),
    /// The link cannot carry RoCE.
    #[error("the MTU of {0} is too small for RoCE; raise it to 352 or more")]
    MtuTooSmall(String),
    /// Another ID has the port number.
    #[error("{0} is in use by another ID; choose another port")]
    AddressInUse(Address),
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
    /// The port's device has gone.
    #[error(
        "the device has been removed; drop what was made on it, and start anew once it is back"
    )]
    DeviceRemoved,
    /// No interface has the address any more.
    #[error("our address {0} has been removed; start anew from another")]
    AddressRemoved(IpAddr),
    /// The address is on a bond that has moved to another slave.
    #[error("the bond that has our address {0} has failed over; bind or connect anew")]
    Failover(IpAddr),
    /// The host belongs to the parent process.
    #[error("the stack was inherited through fork; open a new one in the child")]
    Inherited,
    /// An error that the broker reported, or a failure to reach the broker.
    #[error("{cause}")]
    Broker {
        /// What kind of thing went wrong.
        kind: ErrorKind,
        /// The message.
        cause: String,
    },
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}
