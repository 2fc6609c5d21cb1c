//! Connects and disconnects on soft devices, for `tests/bench/cost.py` to count under callgrind.
//!
//! `cost serve` prints its address and accepts. `cost WAY ADDRESS COUNT` is the client.

use std::env;
use std::thread::sleep;
use std::time::Duration;

use ibcm::{Address, Options, QueueSizes, Result, Stack};
use ibcm_tests::TIMEOUT;

/// Longer than a connection's time-wait. The client waits that out, so that its cost is counted
/// too.
const TIME_WAIT: Duration = Duration::from_secs(2);

fn serve(stack: &Stack) -> Result<()> {
    let listener = stack.listen("0.0.0.0:0")?;
    println!("{}", listener.addresses()[0]);
    loop {
        listener.accept()?.wait_closed(TIMEOUT);
    }
}

/// Connects and closes once. The way `connect` uses `connect_with`, and any other uses `route` and
/// `prepare`.
fn cycle(stack: &Stack, way: &str, peer: Address, options: &Options) -> Result<()> {
    match way {
        "connect" => stack.connect_with(peer, options)?.close(),
        _ => stack.route(peer, options)?.prepare::<()>(&QueueSizes::default())?.connect()?.close(),
    }
}

fn main() -> Result<()> {
    let (stack, options) = (Stack::on("soft")?, Options::new().timeout(TIMEOUT));
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [role] if role == "serve" => serve(&stack)?,
        [way, peer, count] => {
            let peer = stack.route(peer, &options)?.peer_address();
            for _ in 0..count.parse().expect("a count") {
                cycle(&stack, way, peer, &options)?;
            }
            while stack.counters().connections > 0 {
                sleep(TIME_WAIT);
            }
        }
        _ => println!("run it by `tests/bench/compare cost`"),
    }
    Ok(())
}
