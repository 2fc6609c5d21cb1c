//! The command line.

use std::path::PathBuf;

use clap::{ArgAction, Args, Parser, Subcommand};
use ibcm::{Devices, PortAddress, Target};

use crate::tuning::Tuning;
use crate::{lookup, mcast, ping, probe};

/// Test, inspect and use RDMA connections, with no CM in the kernel.
///
/// Results go to standard output and the rest to standard error. The exit status is 0 on success,
/// 1 on failure and 2 on wrong usage.
#[derive(Parser)]
#[command(name = "ibcmctl", version)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Global options", next_display_order = 100)]
pub struct Global {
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
    /// Run beside the kernel's CM, where only other ibcm hosts can be peers
    /// [default: $IBCM_BESIDE_KERNEL=1]
    #[arg(long, global = true)]
    pub beside_kernel: bool,
    /// Connect by RoCE v1 where a port has both versions and no gateway is in the way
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

#[derive(Subcommand)]
pub enum Command {
    /// Connect two soft devices on loopback, move data, and draw the messages they exchange
    Demo,
    /// List ports and GIDs, and whether the CM can be ours on each
    Devices,
    /// Check this host, and the way to a peer, and say how to mend each fault
    Doctor(crate::doctor::Arguments),
    /// List the broker's listeners, connections and groups, and whose they are
    Status,
    /// Run an unmodified librdmacm program on ibcm, and end with its status
    Run(crate::run::Arguments),
    /// Show the device, GID and P_Key that a host leads to, and what said so
    Resolve(lookup::Arguments),
    /// Show the path to a host, as the subnet administrator gives it
    Path {
        #[command(flatten)]
        lookup: lookup::Arguments,
        /// Show every path, and not just the first
        #[arg(long)]
        all: bool,
    },
    /// Exchange and verify data with rping, udaddy or another ibcmctl
    Ping(ping::Arguments),
    /// Measure the rate of connections, latency or bandwidth
    #[command(subcommand)]
    Bench(crate::bench::Measure),
    /// Send lines to a multicast group, or print what it is sent
    #[command(subcommand)]
    Mcast(mcast::Role),
    /// Do only the handshake, with any service, and say how it was answered
    Probe(probe::Arguments),
    /// Draw the conversations in a capture, and say what went wrong in them
    Decode(crate::decode::Arguments),
    /// Play a capture against our state machines, and name the first field that differs
    Replay(crate::replay::Arguments),
    /// Wait for one `connect`, then copy standard input to it and its data to standard output
    Listen {
        /// Where to listen; `0.0.0.0` or `[::]` for every address, `[gid:::]` for every GID too
        #[arg(value_name = "ADDR:PORT")]
        address: Target,
        #[command(flatten)]
        tuning: Tuning,
    },
    /// Connect to a `listen`, then copy standard input to it and its data to standard output
    Connect {
        /// The listener; write an IPv6 address in brackets
        #[arg(value_name = "HOST:PORT")]
        peer: Target,
        #[command(flatten)]
        tuning: Tuning,
    },
}
