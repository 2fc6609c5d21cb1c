//! The command line of `ping`.

use std::time::Duration;

use clap::{ArgGroup, Args, value_parser};
use ibcm::{PortSpace, Target};

use super::protocol::MAX_PING;
use crate::tuning::ConnectionOptions;
use crate::values::{host_with_default, listen_address, port_space, size, time};

/// The default of rping and of udaddy.
const PORT: u16 = 7174;

#[derive(Args)]
#[command(group = ArgGroup::new("role").required(true))]
pub struct Arguments {
    /// An `rping -s` or an `ibcmctl ping --listen` [default port: 7174]
    #[arg(value_name = "HOST[:PORT]", group = "role", value_parser = host_with_default(PORT))]
    pub peer: Option<Target>,
    /// Serve clients until stopped
    #[arg(long, short, value_name = "[ADDR:]PORT", value_parser = listen_address, group = "role")]
    pub listen: Option<Target>,
    /// Stop after this many pings [default: go on until stopped]
    #[arg(long, short, conflicts_with = "listen", value_parser = value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// The bytes in each ping; give `rping -s` at least as many, with -S
    #[arg(long, short, conflicts_with = "listen", default_value_t = 64)]
    #[arg(value_name = "BYTES", value_parser = size(1..=MAX_PING))]
    pub size: u32,
    /// The pause between pings [default: 1, or 0 with --count]
    #[arg(long, short, conflicts_with = "listen", value_name = "TIME", value_parser = time)]
    pub interval: Option<Duration>,
    /// Use datagrams, with a `udaddy` or an `ibcmctl ping --ud --listen`
    #[arg(long)]
    pub ud: bool,
    /// The port space of the datagrams [default: udp]
    #[arg(long, requires = "ud", value_name = "SPACE", value_parser = port_space())]
    pub port_space: Option<PortSpace>,
    #[command(flatten)]
    pub tuning: ConnectionOptions,
}
