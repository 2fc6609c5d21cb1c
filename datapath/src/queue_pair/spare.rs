//! Queue pairs that are made ahead of their connection, and used again after it.

use std::sync::Arc;

use ibcm_mad::QpAttributes;

use super::{Keepalive, QpControl, QueuePair, QueueSizes};
use crate::completion::Watch;
use crate::{Bell, CompletionQueue, Domain, Result, Sign};

/// An RC queue pair in INIT, with a completion queue of its own and no requests.
#[derive(Debug)]
pub struct PooledQp(Deposit);

/// The claim to a [`PooledQp`] that is in use. It keeps the queue pair alive.
#[derive(Debug)]
pub struct Deposit {
    control: QpControl,
    sizes: QueueSizes,
    with_probes: bool,
}

/// What a [`PooledQp`] is in use.
pub struct InUse<T> {
    /// For posting.
    pub queue_pair: QueuePair<T>,
    /// For polling. It is made [`with_lazy_eventfd`](CompletionQueue::with_lazy_eventfd).
    pub completions: CompletionQueue<T>,
    /// For whoever minds the connection.
    pub sentry: Keepalive,
    /// For using it again.
    pub deposit: Deposit,
}

impl PooledQp {
    /// `with_probes` sets aside a slot for [`Keepalive::probe`], and has each fetch of completions take
    /// a lock. `init` moves it to INIT.
    #[inline(never)]
    pub fn new(
        domain: &Domain,
        sizes: &QueueSizes,
        with_probes: bool,
        init: &QpAttributes,
    ) -> Result<Self> {
        let in_device = sizes.with_reserved(with_probes.into());
        let capacity = in_device.capacity(&domain.device().limits())?;
        let bell = Bell::new(domain.device(), in_device.completions())?;
        let control = QpControl::untied(domain, capacity, &bell, None, false)?;
        control.modify(init)?;
        Ok(Self(Deposit { control, sizes: *sizes, with_probes }))
    }

    /// Its completion queue's bell. It is not used again while a clone lives.
    pub fn bell(&self) -> Bell {
        self.0.control.bell().expect("a spare is of our own making").clone()
    }

    /// Gives it queues for tags of type `T`. `report` is called by whichever thread polls.
    #[inline(never)]
    pub fn into_use<T: Send + 'static>(
        self,
        report: impl Fn(Sign) + Send + Sync + 'static,
    ) -> Result<InUse<T>> {
        let (bell, Deposit { control, sizes, with_probes }) = (self.bell(), self.0);
        let entries = sizes.with_reserved(with_probes.into()).completions();
        let mut completions = CompletionQueue::around(bell.clone(), entries);
        let queue_pair = QueuePair::around(control, &mut completions, &sizes, None)?;
        let watch = Arc::new(Watch::new(with_probes, Box::new(report)));
        completions.set_watch(&watch);
        let control = queue_pair.control();
        let sentry = Keepalive { watch, control: control.clone(), bell };
        Ok(InUse {
            queue_pair,
            completions,
            sentry,
            deposit: Deposit { control, sizes, with_probes },
        })
    }
}

impl Deposit {
    /// Whether anything else still holds the queue pair.
    pub fn is_in_use(&self) -> bool {
        self.control.has_clones()
    }

    /// Takes the queue pair through RESET to INIT, and discards its completions. It gives nothing
    /// if any of its parts is still held, if it has memory windows, or if the device refuses.
    #[inline(never)]
    pub fn reset(mut self, init: &QpAttributes) -> Option<PooledQp> {
        self.control.reset()?;
        self.control.modify(init).ok()?;
        Some(PooledQp(self))
    }
}
