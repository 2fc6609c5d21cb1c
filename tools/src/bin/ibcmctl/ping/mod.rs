//! `ping`: rping's protocol, in either role.
//!
//! The client advertises a source, which the server reads by RDMA and acknowledges with a message.
//! It then advertises a sink, to which the server writes the same bytes, and acknowledges again.
//!
//! rdma-core does the same in `rping_test_client` and `rping_test_server`. With `--ud`, `datagrams`
//! runs in place of `client` and `server`.

mod arguments;
mod client;
mod datagrams;
mod protocol;
mod server;
mod times;

pub use arguments::Arguments;
use ibcm::Options;

use crate::{Context, Result};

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
