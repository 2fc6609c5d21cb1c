//! Drops a future part of the way through, for tests of cancellation.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

/// Polls a future up to `waits + 1` times, and returns `None` if it is then dropped unfinished.
///
/// Without `woken`, it is dropped as soon as the last poll returns `Pending`. With `woken`, it is
/// dropped at the next wake-up, without another poll, so the caller must be sure that one comes.
pub async fn cut<F: Future>(future: F, waits: u32, woken: bool) -> Option<F::Output> {
    let (mut future, mut polls) = (pin!(future), 0);
    poll_fn(|context| {
        if polls > waits {
            return Poll::Ready(None);
        }
        polls += 1;
        match future.as_mut().poll(context) {
            Poll::Pending if polls > waits && !woken => Poll::Ready(None),
            polled => polled.map(Some),
        }
    })
    .await
}
