//! `bench connect`: measures how quickly connections are made and ended.
//!
//! `client` makes and times them, `server` accepts them, and both get their queue pairs as `queues`
//! describes.

mod arguments;
mod client;
mod queues;
mod server;

pub use arguments::Arguments;
use ibcm::Options;
use queues::SharedQueues;

use crate::{Context, Result};

pub fn run(context: &Context, arguments: &Arguments) -> Result<()> {
    // Connections that share a completion queue share their domain too, as a C program's do.
    let options = Options::new().pool(arguments.pool).shared_domain(arguments.shared_queue);
    let options = arguments.tuning.over(options);
    let shared = arguments.shared_queue.then(SharedQueues::default);
    match (&arguments.listen, &arguments.peer) {
        (Some(address), _) => server::run(context, address, &options, shared.as_ref()),
        (None, Some(peer)) => client::run(context, peer, &options, shared.as_ref(), arguments),
        (None, None) => unreachable!("the parser requires a role"),
    }
}
