//! Runs the byte stream's `Flow` under a driver task. A reader, a writer and a closing task can
//! each leave one waker here, and the driver wakes them after every turn.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use ibcm_datapath::QueuePair;
use ibcm_sys::Mutex;

use super::driver::{Driven, Driver};
use super::link::{AsyncProtocol, Link, Running};
use super::support::within;
use crate::Result;
use crate::connection::View;
use crate::deadline::Deadline;
use crate::stream::{Flow, LINGER, cut_short, lingered_in_vain};

#[derive(Clone, Copy)]
pub(super) enum Waiter {
    Reader,
    Writer,
    Closer,
}

impl AsyncProtocol for Flow {
    /// One for each [`Waiter`].
    type Waiters = Mutex<[Option<Waker>; 3]>;

    fn advance(link: &Running<Self>, view: View<'_, Self>, woken: &mut Vec<Waker>) -> Result<()> {
        woken.extend(std::mem::take(&mut *link.waiters.lock()).into_iter().flatten());
        view.protocol.with_control(view.queue_pair, view.can_send, Flow::send_gathered)
    }

    fn wake_all(link: &Link<Self>) {
        let wakers = std::mem::take(&mut *link.waiters.lock());
        wakers.into_iter().flatten().for_each(Waker::wake);
    }
}

impl Driver<Link<Flow>> {
    pub fn poll<R>(
        &self,
        waiter: Waiter,
        context: &Context<'_>,
        attempt: impl FnOnce(&mut Flow, &mut QueuePair<()>, bool) -> Result<Option<R>>,
    ) -> Poll<Result<R>> {
        let outcome = self.attempt(|view| {
            let before = view.protocol.work_for_task();
            let result = view.protocol.with_control(view.queue_pair, view.can_send, attempt)?;
            if view.protocol.work_for_task().into_iter().zip(before).any(|(now, was)| now && !was) {
                // The driver runs once this task has let it, and so sends a burst as one chunk.
                self.bell().ring();
            }
            if result.is_none() {
                self.waiters.lock()[waiter as usize] = Some(context.waker().clone());
            }
            Ok(result)
        });
        let step = ["read from", "write to", "write to"][waiter as usize];
        let outcome =
            outcome.map_err(|error| cut_short(error, step, self.connection.peer_address()));
        outcome.transpose().map_or(Poll::Pending, Poll::Ready)
    }

    /// Ends the writing half, and waits for a condition.
    pub fn poll_end(
        &self,
        waiter: Waiter,
        context: &Context<'_>,
        reached: fn(&mut Flow) -> bool,
    ) -> Poll<Result<()>> {
        self.queues.change(Flow::end);
        self.poll(waiter, context, |flow, _, _| Ok(reached(flow).then_some(())))
    }
}

pub(super) async fn close(link: Running<Flow>) -> Result<()> {
    let settled = poll_fn(|context| {
        link.poll_end(Waiter::Closer, context, |flow| {
            flow.reach_end();
            flow.is_settled()
        })
    });
    let settled = within(Deadline::after(LINGER), settled).await;
    link.handle().disconnect_and_wait().await?;
    link.queues.excuse(settled?.ok_or_else(lingered_in_vain)?)
}
