//! The fast path: many operations in flight, in the application's own buffers.

use std::any::{Any, TypeId};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ibcm_datapath::{
    Batch, Bell, Buffers, CompletionQueue, Completions, Deposit, InUse, PooledQp, Poster,
    QueuePair, Refused,
};
use ibcm_mad::QpState;

use super::{Connection, Handshake, Life};
use crate::deadline::Deadline;
use crate::minder::Minder;
use crate::spares::{Settings, Stocked};
use crate::{Access, Error, Pool, QueueSizes, Result};

/// A connection's own queue pair and completion queue, for requests with tags of type `T`.
/// Posting and polling allocate nothing, and take no lock but one per poll with a
/// [keepalive](crate::Options::keepalive).
#[derive(Debug)]
pub struct Queues<T> {
    pub(crate) queue_pair: QueuePair<T>,
    pub(crate) completions: CompletionQueue<T>,
    pub(crate) bell: Bell,
}

/// All of a connection that can be made before its peer is known.
type Fitted<T> = (Queues<T>, Arc<Life>, Deposit);

impl<T: Send + 'static> Queues<T> {
    pub(crate) fn new(handshake: &Handshake, sizes: &QueueSizes) -> Result<Self> {
        let Handshake { id, options, domain, path, .. } = handshake;
        let (runtime, peer) = (id.runtime(), path.destination);
        // The peer's rights are given on the way to RTR.
        let mut init = id.qp_attributes(QpState::Init)?;
        init.access = Some(Access::empty());
        let settings = Settings {
            domain: domain.clone(),
            sizes: *sizes,
            with_probes: options.keepalive.is_some(),
            init,
            tag: TypeId::of::<T>(),
            fit: Self::fit,
            minder: Arc::downgrade(&runtime.minder),
        };
        let Stocked { fitted, barred } =
            runtime.spares.take(runtime, &settings, options.pool as usize, peer)?;
        let (queues, life, deposit) =
            *fitted.downcast::<Fitted<T>>().expect("the tag is a setting");
        life.key.get_or_init(|| id.key());
        handshake.attach_with(queues.queue_pair.control(), life)?;
        // Otherwise a source port that the user needs again would stay taken through time-wait.
        if options.pool > 0 && options.source.is_none_or(|source| source.port() == 0) {
            runtime.spares.lend(id.key(), deposit, settings, barred, peer);
        }
        Ok(queues)
    }

    fn fit(spare: PooledQp, minder: &Weak<Minder>) -> Result<Box<dyn Any + Send>> {
        let bell = spare.bell();
        let life = Arc::new(Life::new(false, Some(bell.clone())));
        let (minder, ward) = (minder.clone(), Arc::downgrade(&life));
        let report = move |sign| {
            if let Some((minder, life)) = minder.upgrade().zip(ward.upgrade()) {
                life.key.get().inspect(|&&key| minder.hear(key, &life, sign));
            }
        };
        let InUse { queue_pair, completions, sentry, deposit } = spare.into_use(report)?;
        life.sentry.get_or_init(|| sentry);
        Ok(Box::<Fitted<T>>::new((Self { queue_pair, completions, bell }, life, deposit)))
    }

    /// Posts each of a pool's buffers as a receive.
    pub(crate) fn post_all(&mut self, pool: &Pool, tag: impl Fn() -> T) -> Result<()> {
        let mut receives = self.queue_pair.recv_batch();
        while let Ok(buffer) = pool.take() {
            receives.recv(buffer, tag())?;
        }
        Ok(receives.submit()?)
    }
}

impl<T> Connection<Queues<T>> {
    /// Starts a batch of sends, writes and reads, which go with one doorbell.
    #[inline]
    pub fn batch(&mut self) -> Batch<'_, T> {
        self.queues.queue_pair.batch()
    }

    /// Posts a receive.
    #[inline]
    pub fn post_recv(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<(), Refused<T>> {
        self.queues.queue_pair.post_recv(buffers, tag)
    }

    /// The queue pair, for all else that it can do.
    pub fn queue_pair(&mut self) -> &mut QueuePair<T> {
        &mut self.queues.queue_pair
    }

    /// Splits its queues among threads, before anything is sent: see [`Poster`]. The connection
    /// stays open for as long as the first of the two results is kept.
    pub fn share(self, threads: usize) -> Result<(Connection<()>, Vec<Poster<T>>)> {
        let (connection, Queues { queue_pair, completions, .. }) = self.take_queues();
        Ok((connection, queue_pair.share(completions, threads)?))
    }

    /// The completions that are ready: each with its tag, status and buffers, even after a flush.
    #[inline]
    pub fn poll(&mut self) -> Completions<'_, T> {
        self.queues.completions.poll()
    }

    /// Waits for the next completion. Once the connection has ended and every request has come
    /// back, it fails with the cause; after `timeout`, with [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn next_completion(&mut self, timeout: Duration) -> Result<crate::Completion<T>> {
        let deadline = Deadline::after(timeout);
        let Queues { queue_pair, completions, bell } = &mut self.queues;
        // What the device refused of a batch that was merely dropped would never complete.
        if self.life.now().end.is_none() {
            queue_pair.batch().submit()?;
        }
        let mut armed = false;
        loop {
            if let Some(completion) = completions.poll().next() {
                return Ok(completion);
            }
            match self.life.now().end {
                Some(end) if queue_pair.is_idle() => {
                    return Err(end.error().during("wait for", self.peer));
                }
                Some(_) if !armed => queue_pair.drain(),
                _ => {}
            }
            if deadline.has_passed() {
                return Err(Error::late().during("wait for", self.peer));
            }
            if armed {
                bell.wait(deadline.0)?;
            } else {
                completions.arm()?;
            }
            armed = !armed;
        }
    }
}
