//! The slow calls of a stack, a domain and a queue pair, as futures. Once begun, each goes on
//! without its future.

use std::time::Duration;

use super::pool::{self, DropOnWorker};
use super::support::runtime;
use crate::datapath::{QpControl, Window};
use crate::{Access, Domain, Error, Exposed, Pool, Result, Stack};

/// Has one of ibcm's few workers make a slow call, such as [`Stack::open`], [`Stack::domain`] or
/// [`Domain::pool_in`]. The call must not wait for a peer.
///
/// It fails with the call's own error, or with [`Other`](crate::ErrorKind::Other) if the call
/// panics.
pub async fn run_on_worker<T: Send + 'static, E: Into<Error>>(
    call: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<DropOnWorker<T>> {
    pool::run(move || call().map_err(Into::into)).await
}

/// Makes a pool as [`Domain::pool`] does. A worker frees it, once it and its buffers are dropped.
///
/// It fails with [`OutOfResources`](crate::ErrorKind::OutOfResources) if the memory cannot be
/// locked.
#[doc(alias("ibv_reg_mr", "rdma_reg_msgs"))]
pub async fn register_pool(domain: &Domain, count: usize, size: usize) -> Result<Pool> {
    let domain = domain.clone();
    let pool = run_on_worker(move || domain.pool(count, size)).await?;
    Ok(pool.into_inner().dropped_on_worker())
}

/// Opens new memory to peers, as [`Domain::expose`] does. They can reach it until a worker has
/// dropped it.
///
/// It fails with [`OutOfResources`](crate::ErrorKind::OutOfResources) if the memory cannot be
/// locked.
#[doc(alias("rdma_reg_read", "rdma_reg_write"))]
pub async fn expose(
    domain: &Domain,
    length: usize,
    access: Access,
) -> Result<DropOnWorker<Exposed>> {
    let domain = domain.clone();
    run_on_worker(move || domain.expose(length, access)).await
}

/// Allocates a memory window, and fails, as [`QpControl::window`] does.
#[doc(alias = "ibv_alloc_mw")]
pub async fn window(queue_pair: QpControl, memory: &Exposed) -> Result<DropOnWorker<Window>> {
    let memory = memory.share();
    run_on_worker(move || queue_pair.window(&memory)).await
}

/// Ends every connection of a stack and then the stack, as [`Stack::shut_down_gracefully`] does.
/// Returns whether each peer has confirmed within `timeout`.
///
/// It fails with [`WrongState`](crate::ErrorKind::WrongState) outside a tokio runtime.
pub async fn shut_down_gracefully(stack: &Stack, timeout: Duration) -> Result<bool> {
    let stack = stack.clone();
    let ended = pool::wait_for(&runtime()?, move || Ok(stack.shut_down_gracefully(timeout)));
    ended.await.map(DropOnWorker::into_inner)
}
