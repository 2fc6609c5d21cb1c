//! The options that every command takes. Most have an `IBCM_*` variable, which counts when the flag
//! is not given.

use std::path::PathBuf;

use clap::{ArgAction, Args};
use ibcm::{Devices, PortAddress};

#[derive(Args)]
#[command(next_help_heading = "Global options", next_display_order = 100)]
pub struct GlobalOptions {
    /// The device: mlx5_0, rxe0:1, ibsim:NODE, soft:IP, or soft for a free loopback address
    /// [default: $IBCM_DEVICE, or else every usable hardware port]
    #[arg(long, short, global = true, value_name = "NAME")]
    pub device: Option<Devices>,
    /// A file of lines `NAME-OR-IP GID`, for InfiniBand [default: $IBCM_HOSTS]
    #[arg(long, global = true, value_name = "FILE")]
    pub hosts: Option<PathBuf>,
    /// An address for an InfiniBand port with no IPoIB interface; repeat it for more
    /// [default: $IBCM_ADDRESS]
    #[arg(long = "address", global = true, value_name = "IP/PREFIX", value_delimiter = ',')]
    pub addresses: Vec<PortAddress>,
    /// The broker's socket [default: $IBCM_SOCKET, or else /run/ibcm/ibcmd.sock]
    #[arg(long, global = true, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Use only ibcm's own version of the CM class, so that Linux's CM is never a peer
    /// [default: $IBCM_BESIDE_KERNEL=1]
    #[arg(long, global = true)]
    pub beside_kernel: bool,
    /// Take the port's CM class or fail; never run beside ib_cm [default: $IBCM_OWN_CLASS=1]
    #[arg(long, global = true, conflicts_with = "beside_kernel")]
    pub own_class: bool,
    /// Connect by RoCE v1 where a port has both versions and no gateway is in the way
    /// [default: $IBCM_ROCE_V1=1]
    #[arg(long, global = true)]
    pub roce_v1: bool,
    /// Write every MAD to this pcap file, for `decode` or Wireshark [default: $IBCM_CAPTURE]
    #[arg(long, global = true, value_name = "FILE")]
    pub capture: Option<PathBuf>,
    /// Print results and errors as JSON, one object a line
    #[arg(long, global = true)]
    pub json: bool,
    /// Log each MAD on standard error
    #[arg(long, short, global = true, action = ArgAction::Count)]
    pub verbose: u8,
}
