//! `ping`: rping's protocol, in either role.
//!
//! The client advertises a source, which the server reads by RDMA and acknowledges with a message.
//! It then advertises a sink, to which the server writes the same bytes, and acknowledges again.

mod client;
mod datagrams;
mod server;
mod times;

use std::time::Duration;

use clap::{ArgGroup, Args, value_parser};
use ibcm::{Connection, Options, PortSpace, Remote, Target};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::tuning::{Tuning, port_space, seconds};
use crate::{Context, Failure, Result};

/// rping itself stops at 65,535.
const LARGEST_PING: u32 = 1 << 20;

#[derive(Args)]
#[command(group = ArgGroup::new("role").required(true))]
pub struct Arguments {
    /// An `rping -s` (on port 7174 by default) or an `ibcmctl ping --listen`
    #[arg(value_name = "HOST:PORT", group = "role")]
    peer: Option<Target>,
    /// Serve clients until stopped
    #[arg(long, short, value_name = "ADDR:PORT", group = "role")]
    listen: Option<Target>,
    /// Stop after this many pings [default: go on until stopped]
    #[arg(long, short, conflicts_with = "listen", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// The bytes in each ping; give `rping -s` at least as many, with -S
    #[arg(long, short, conflicts_with = "listen", default_value_t = 64)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(LARGEST_PING)))]
    size: u32,
    /// The pause between pings [default: 1, or 0 with --count]
    #[arg(long, short, conflicts_with = "listen", value_name = "SECONDS", value_parser = seconds)]
    interval: Option<Duration>,
    /// Use datagrams, with a `udaddy` or an `ibcmctl ping --ud --listen`
    #[arg(long)]
    ud: bool,
    /// The port space of the datagrams [default: udp]
    #[arg(long, requires = "ud", value_name = "SPACE", value_parser = port_space())]
    port_space: Option<PortSpace>,
    #[command(flatten)]
    tuning: Tuning,
}

pub fn run(context: &Context, arguments: &Arguments) -> Result<()> {
    let options = arguments.tuning.over(Options::new().responder_resources(1).initiator_depth(1));
    let options = arguments.port_space.into_iter().fold(options, Options::port_space);
    match (&arguments.listen, &arguments.peer) {
        (Some(address), _) if arguments.ud => datagrams::echo(context, address, &options),
        (None, Some(peer)) if arguments.ud => datagrams::ping(context, peer, &options, arguments),
        (Some(address), _) => server::run(context, address, &options),
        (None, Some(peer)) => client::run(context, peer, &options, arguments),
        (None, None) => unreachable!("the command line requires one of them"),
    }
}

/// Every message of the protocol. The server's carry no meaning.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Advert {
    address: U64,
    key: U32,
    length: U32,
}

fn advertise(connection: &Connection, memory: Remote, timeout: Duration) -> Result<()> {
    let advert = Advert {
        address: memory.address().into(),
        key: memory.key().into(),
        length: (memory.length() as u32).into(),
    };
    Ok(connection.send_timeout(advert.as_bytes(), timeout)?)
}

/// The peer's next message, unless it has disconnected.
fn next_advert(connection: &Connection, timeout: Duration) -> Result<Option<Remote>> {
    let Some(message) = connection.recv_timeout(timeout)? else { return Ok(None) };
    let Advert { address, key, length } = Advert::read_from_bytes(&message).map_err(|_| {
        let (peer, length) = (connection.peer_address(), message.len());
        Failure::Peer(format!("{peer} does not speak rping's protocol: it sent {length} bytes"))
    })?;
    Ok(Some(Remote::new(address.get(), key.get(), length.get().into())))
}
