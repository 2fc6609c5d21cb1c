//! The command line.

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
    /// List ports and GIDs, and whether the CM can be ours on each
    Devices,
    /// Check this host, and the way to a peer, and say how to mend each fault
    Doctor(crate::doctor::Arguments),
    /// Test connections, the datapath, datagrams and multicast on a device, and print a report
    Selftest(crate::selftest::Arguments),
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

/// `--device` as it was typed: [`ibcm::Devices`] keeps a soft device's address to itself.
pub fn raw_device() -> Option<OsString> {
    Cli::command().get_matches().get_raw("device")?.next().map(ToOwned::to_owned)
}
