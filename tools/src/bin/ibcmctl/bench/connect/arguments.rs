//! The command line of `bench connect`.

use clap::{ArgGroup, Args, value_parser};
use ibcm::Target;

use crate::tuning::ConnectionOptions;
use crate::values::listen_address;

#[derive(Args)]
#[command(group = ArgGroup::new("role").required(true))]
pub struct Arguments {
    /// An `ibcmctl bench connect --listen`, or any server that accepts
    #[arg(value_name = "HOST:PORT", group = "role")]
    pub peer: Option<Target>,
    /// Serve clients until stopped
    #[arg(long, short, value_name = "[ADDR:]PORT", value_parser = listen_address, group = "role")]
    pub listen: Option<Target>,
    /// How many connections to make
    #[arg(long, short, conflicts_with = "listen", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub count: u32,
    /// How many connections to make at once, each on its own thread
    #[arg(long, conflicts_with = "listen", value_name = "COUNT", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=4096))]
    pub in_flight: u32,
    /// Make this many queue pairs before the clock starts
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u32).range(..=1_000_000))]
    pub pool: u32,
    /// Let queue pairs share completion queues, as in cmtime
    #[arg(long, conflicts_with = "pool")]
    pub shared_queue: bool,
    #[command(flatten)]
    pub tuning: ConnectionOptions,
}
