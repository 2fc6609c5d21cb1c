//! `bench connect`: makes many connections, and then ends them all.

mod client;
mod server;

use clap::{ArgGroup, Args, value_parser};
use ibcm::datapath::{CompletionQueue, QpControl, QueuePair};
use ibcm::{Connection, Domain, Options, QueueSizes, Queues, Target};
use ibcm_sys::Mutex;

use crate::tuning::Tuning;
use crate::{Context, Result};

/// The private data of a client's first connection, which is not counted.
const WARMING: &[u8] = b"ibcm bench warming";
const DEPTH: u32 = 16;

#[derive(Args)]
#[command(group = ArgGroup::new("role").required(true))]
pub struct Arguments {
    /// An `ibcmctl bench connect --listen`, or any server that accepts
    #[arg(value_name = "HOST:PORT", group = "role")]
    peer: Option<Target>,
    /// Serve clients until stopped
    #[arg(long, short, value_name = "ADDR:PORT", group = "role")]
    listen: Option<Target>,
    /// How many connections to make
    #[arg(long, short, conflicts_with = "listen", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    count: u32,
    /// How many to have under way at once, each on a thread
    #[arg(long, conflicts_with = "listen", value_name = "COUNT", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=4096))]
    in_flight: u32,
    /// Make this many queue pairs before the clock starts
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u32).range(..=1_000_000))]
    pool: u32,
    /// Let queue pairs share completion queues, as in cmtime
    #[arg(long, conflicts_with = "pool")]
    shared_queue: bool,
    #[command(flatten)]
    tuning: Tuning,
}

pub fn run(context: &Context, arguments: &Arguments) -> Result<()> {
    let options = arguments.tuning.over(Options::new().pool(arguments.pool));
    let shared = arguments.shared_queue.then(SharedQueues::default);
    match (&arguments.listen, &arguments.peer) {
        (Some(address), _) => server::run(context, address, &options, shared.as_ref()),
        (None, Some(peer)) => client::run(context, peer, &options, shared.as_ref(), arguments),
        (None, None) => unreachable!("the parser requires a role"),
    }
}

fn sizes() -> QueueSizes {
    QueueSizes::default().sends(DEPTH).receives(DEPTH)
}

/// The newest completion queue, with how many more queue pairs it takes.
#[derive(Default)]
struct SharedQueues(Mutex<Option<(CompletionQueue<()>, u32)>>);

impl SharedQueues {
    const PAIRS: u32 = 256;

    fn queue_pair(&self, domain: &Domain) -> Result<(QpControl, QueuePair<()>)> {
        let mut newest = self.0.lock();
        let fresh = || CompletionQueue::new(domain.device(), Self::PAIRS * sizes().completions());
        let (mut queue, room) = match newest.take() {
            Some((queue, room @ 1..)) if queue.device() == domain.device() => (queue, room),
            _ => (fresh()?, Self::PAIRS),
        };
        let pair = QueuePair::new(domain, &mut queue, &sizes())?;
        *newest = Some((queue, room - 1));
        Ok((pair.control(), pair))
    }
}

#[expect(clippy::large_enum_variant, reason = "a run has only one kind")]
enum Open {
    Own(Connection<Queues<()>>),
    Sharing(Connection<()>, #[expect(dead_code, reason = "held to be dropped")] QueuePair<()>),
}

/// Calls a method that connections of both kinds have.
macro_rules! on_either {
    ($open:expr, $($call:tt)+) => {
        match $open {
            Open::Own(connection) => connection.$($call)+,
            Open::Sharing(connection, _) => connection.$($call)+,
        }
    };
}
use on_either;
