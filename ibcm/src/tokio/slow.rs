//! The slow calls of a stack, a domain and a queue pair, as futures. Once begun, each goes on
//! without its future.

use std::time::Duration;

use super::pool::{self, DropOnWorker};
use super::support::runtime;
use crate::datapath::{QpControl, Window};
use crate::{Access, Domain, Error, Exposed, Pool, Result, Stack};

/// Has one of ibcm's few workers make a slow call, such as [`Stack::open`], [`Stack::domain`] or
/// [`Domain::pool_in`]. The call must not wait for a peer.
pub async fn run_on_worker<T: Send + 'static, E: Into<Error>>(
    call: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<DropOnWorker<T>> {
    pool::run(move || call().map_err(Into::into)).await
}

/// Makes a pool as [`Domain::pool`] does. A worker frees it, once it and its buffers are dropped.
pub async fn register_pool(domain: &Domain, count: usize, size: usize) -> Result<Pool> {
    let domain = domain.clone();
    let pool = run_on_worker(move || domain.pool(count, size)).await?;
    Ok(pool.into_inner().dropped_on_worker())
}

/// Opens new memory to peers, as [`Domain::expose`] does. They can reach it until a worker has
/// dropped it.
pub async fn expose(
    domain: &Domain,
    length: usize,
    access: Access,
) -> Result<DropOnWorker<Exposed>> {
    let domain = domain.clone();
    run_on_worker(move || domain.expose(length, access)).await
}

/// Allocates a window as [`QpControl::window`] does.
pub async fn window(queue_pair: QpControl, memory: &Exposed) -> Result<DropOnWorker<Window>> {
    let memory = memory.share();
    run_on_worker(move || queue_pair.window(&memory)).await
}

/// Ends every connection of a stack and then the stack, as [`Stack::shut_down_gracefully`] does.
/// Returns whether each peer has confirmed within `timeout`.
pub async fn shut_down_gracefully(stack: &Stack, timeout: Duration) -> Result<bool> {
    let stack = stack.clone();
    let ended = pool::wait_for(&runtime()?, move || Ok(stack.shut_down_gracefully(timeout)));
    ended.await.map(DropOnWorker::into_inner)
}
