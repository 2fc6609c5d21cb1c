//! What 200,000 async connections leave behind: `cargo bench -p ibcm-tests --bench soak`.
//!
//! A cycle connects, has a message echoed and closes. Both ends are in this process, and both drop
//! futures at random. A connect that is dropped does not count as a cycle.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::{Duration, Instant};

use ibcm::tokio::{Connection, Listener};
use ibcm::{Address, Stack};
use ibcm_tests::cancel::cut;
use ibcm_tests::{eventually, options, pattern, soft, usage};
use tokio::task::JoinSet;

const FIRST_CYCLES: i64 = 20_000;
const CYCLES: i64 = 200_000;
const CLIENTS: usize = 16;
const SHARE_CUT: f64 = 0.2;
const MAX_GROWTH: f64 = 1.05;

static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Awaits the future, or with probability `SHARE_CUT` tries to drop it part of the way through.
async fn maybe<F: Future>(future: F) -> Option<F::Output> {
    if !rand::random_bool(SHARE_CUT) {
        return Some(future.await);
    }
    let outcome = cut(future, rand::random_range(0..3), rand::random()).await;
    DROPPED.fetch_add(outcome.is_none().into(), Relaxed);
    outcome
}

/// Starts the operation again until one attempt completes without being dropped.
async fn surely<F: Future>(mut start: impl FnMut() -> F) -> F::Output {
    loop {
        if let Some(outcome) = maybe(start()).await {
            return outcome;
        }
    }
}

async fn serve(listener: Listener) {
    loop {
        let connection = surely(|| listener.accept()).await.unwrap();
        tokio::spawn(async move {
            while let Ok(Some(message)) = surely(|| connection.recv()).await {
                // The client may have gone.
                let _ = surely(|| connection.send(&message)).await;
            }
        });
    }
}

async fn cycle(stack: &Stack, server: Address) {
    let (options, message) = (options(), pattern(rand::random_range(1..=4096)));
    let connection = surely(|| Connection::connect_with(stack, server, &options)).await.unwrap();
    surely(|| connection.send(&message)).await.unwrap();
    assert_eq!(surely(|| connection.recv()).await.unwrap().unwrap(), message);
    maybe(connection.close()).await.transpose().unwrap();
}

async fn run(stack: &Stack, server: Address, cycles: i64) {
    let (left, mut clients) = (Arc::new(AtomicI64::new(cycles)), JoinSet::new());
    for _ in 0..CLIENTS {
        let (stack, left) = (stack.clone(), left.clone());
        clients.spawn(async move {
            while left.fetch_sub(1, Relaxed) > 0 {
                cycle(&stack, server).await;
            }
        });
    }
    clients.join_all().await;
}

/// Measures resident KiB, descriptors and threads once all connections are gone. The allocator's
/// free pages are released first, because they reflect the peak and not the memory in use.
fn levels(stacks: &[Stack]) -> [u64; 3] {
    eventually(|| stacks.iter().all(|stack| stack.counters().connections == 0));
    std::thread::sleep(Duration::from_millis(500));
    #[cfg(target_env = "gnu")]
    // SAFETY: it frees nothing that is in use.
    let _ = unsafe { libc::malloc_trim(0) };
    [usage::resident(), usage::descriptors(), usage::threads()]
}

fn main() {
    #[cfg(target_env = "gnu")]
    // SAFETY: no other thread runs yet. `malloc_trim` leaves the free top of any arena but the first.
    assert_eq!(unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) }, 1);
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    let (stacks, start) = ([soft(), soft()], Instant::now());
    let address = Address::from((stacks[1].addresses()[0], 7471));
    let listener = runtime.block_on(Listener::bind_with(&stacks[1], address, &options())).unwrap();
    runtime.spawn(serve(listener));
    let [early, late] = [FIRST_CYCLES, CYCLES - FIRST_CYCLES].map(|cycles| {
        runtime.block_on(run(&stacks[0], address, cycles));
        levels(&stacks)
    });
    let (dropped, time) = (DROPPED.load(Relaxed), start.elapsed());
    println!("{CYCLES} cycles in {time:.1?}, with {dropped} futures dropped");
    let mut holds = true;
    for ((name, early), late) in
        ["resident KiB", "descriptors", "threads"].iter().zip(early).zip(late)
    {
        let growth = late as f64 / early as f64;
        println!("{name}: {early} at cycle {FIRST_CYCLES}, {late} at the end ({growth:.3} times)");
        holds &= growth <= MAX_GROWTH;
    }
    assert!(holds, "something has grown by more than 5%");
}
