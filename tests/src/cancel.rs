//! Dropping futures part of the way.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

/// Lets a future wait `waits` times, and drops it the next time that it would. If `woken`, it
/// drops it on the wake-up after that instead, unpolled; something must then be bound to wake it.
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
