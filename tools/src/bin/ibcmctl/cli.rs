//! The command line. clap turns the doc comments here, and on each command's `Arguments`, into the
//! help text and the man pages.

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};
use ibcm::Target;

use crate::global::GlobalOptions;
use crate::tuning::ConnectionOptions;
use crate::values::listen_address;
use crate::{lookup, mcast, ping, probe};

/// Test, inspect and use RDMA connections, with no CM in the kernel.
///
/// Results go to standard output and the rest to standard error. The exit status is 0 on success,
/// 1 on failure and 2 on wrong usage.
#[derive(Parser)]
#[command(name = "ibcmctl", version)]
pub struct Cli {
    #[command(flatten)]
    pub global: GlobalOptions,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Connect two soft devices on loopback, move data, and draw the messages they exchange
    Demo,
    /// List ports and GIDs, and whether ibcm can use each port
    Devices,
    /// Check this host and the route to a peer, and say how to fix each fault
    Doctor(crate::doctor::Arguments),
    /// Test connections, the datapath, datagrams and multicast on a device, and print a report
    Selftest(crate::selftest::Arguments),
    /// List the broker's listeners, connections and groups, with their processes
    Status,
    /// Run an unmodified librdmacm program on ibcm, and exit with its status
    Run(crate::run::Arguments),
    /// Resolve a host to a device, GID and P_Key, and name the resolver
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
    /// Send lines to a multicast group, or print what the group receives
    #[command(subcommand)]
    Mcast(mcast::Role),
    /// Try the CM handshake with any service, and show its answer
    Probe(probe::Arguments),
    /// Draw the conversations in a capture, and say what went wrong in them
    Decode(crate::decode::Arguments),
    /// Draw this host's CM traffic as it happens, the kernel's own included
    Watch(crate::watch::Arguments),
    /// Play a capture against our state machines, and name the first field that differs
    Replay(crate::replay::Arguments),
    /// Wait for one `connect`, then copy standard input to it and its data to standard output
    Listen {
        /// Where to listen; `0.0.0.0` or `[::]` for every address, `[gid:::]` for every GID too
        #[arg(value_name = "[ADDR:]PORT", value_parser = listen_address)]
        address: Target,
        #[command(flatten)]
        tuning: ConnectionOptions,
    },
    /// Connect to a `listen`, then copy standard input to it and its data to standard output
    Connect {
        /// The listener; write an IPv6 address in brackets
        #[arg(value_name = "HOST:PORT")]
        peer: Target,
        #[command(flatten)]
        tuning: ConnectionOptions,
    },
}

/// Returns `--device` as it was typed, for `doctor`, which needs a soft device's address.
pub fn raw_device() -> Option<OsString> {
    Cli::command().get_matches().get_raw("device")?.next().map(ToOwned::to_owned)
}
