//! Queue pairs that are made ahead of their connection, and used again after it, because creating
//! one is slow on hardware.
//!
//! A `PooledQp` becomes an `InUse` for one connection. The `Deposit` in that turns back into a
//! `PooledQp` once the other parts have been dropped. The pool itself is in the crate `ibcm`.

use ibcm_mad::QpAttributes;

use super::{Keepalive, QpControl, QueuePair, QueueSizes, UnlinkedQp};
use crate::{Bell, CompletionQueue, Domain, Result, Sign};

/// An RC queue pair in INIT, with a completion queue of its own and no requests.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(pooled: PooledQp, init: &ibcm_mad::QpAttributes) -> Result<()> {
/// let InUse { queue_pair, completions, sentry, deposit } = pooled.into_use::<u32>(|_| ())?;
/// // Connect the queue pair and use it. Then:
/// drop((queue_pair, sentry));
/// drop(completions);
/// let again: Option<PooledQp> = deposit.reset(init);
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct PooledQp(Deposit);

/// The handle by which a [`PooledQp`] that is in use is reset for its next use.
/// It keeps the queue pair alive.
#[derive(Debug)]
pub struct Deposit {
    control: QpControl,
    sizes: QueueSizes,
    with_probes: bool,
}

/// The parts of a [`PooledQp`] that is in use.
pub struct InUse<T> {
    /// The queue pair, for posting.
    pub queue_pair: QueuePair<T>,
    /// Its completion queue, which is made
    /// [`with_lazy_eventfd`](CompletionQueue::with_lazy_eventfd).
    pub completions: CompletionQueue<T>,
    /// Its keepalive, for whoever monitors the connection.
    #[doc(alias = "keepalive")]
    pub sentry: Keepalive,
    /// The handle that resets it for its next use.
    pub deposit: Deposit,
}

impl PooledQp {
    /// Makes a queue pair and its completion queue, and moves the queue pair to INIT with `init`.
    /// `with_probes` sets aside a slot for [`Keepalive::probe`].
    ///
    /// # Errors
    ///
    /// - [`Error::OutOfRange`](crate::Error::OutOfRange) if `sizes` asks for more than the device
    ///   or this crate allows.
    /// - [`Error::OutOfDescriptors`](crate::Error::OutOfDescriptors) or
    ///   [`Error::Device`](crate::Error::Device) if a queue cannot be made.
    /// - [`Error::Transition`](crate::Error::Transition) if the device refuses `init`.
    #[inline(never)]
    pub fn new(
        domain: &Domain,
        sizes: &QueueSizes,
        with_probes: bool,
        init: &QpAttributes,
    ) -> Result<Self> {
        let limits = domain.device().limits();
        let mut capacity = sizes.capacity(&limits)?;
        let with_probes = with_probes && sizes.add_probe(&mut capacity, &limits);
        let bell = Bell::new(domain.device(), sizes.completions() + u32::from(with_probes))?;
        let control = QpControl::create(domain, capacity, &bell, None, false)?;
        control.modify(init)?;
        Ok(Self(Deposit { control, sizes: *sizes, with_probes }))
    }

    /// Its completion queue's bell. While a clone of the bell lives, [`Deposit::reset`] fails.
    pub fn bell(&self) -> Bell {
        self.0.control.bell().expect("a pooled queue pair has our own completion queue").clone()
    }

    /// Whether anything but the queue pair holds its domain, such as a buffer or exposed memory.
    pub fn shares_domain(&self) -> bool {
        self.0.control.domain().has_clones()
    }

    /// The domain that it was made in.
    pub fn domain(&self) -> &Domain {
        self.0.control.domain()
    }

    /// Gives it queues for tags of type `T`. `report` is called by whichever thread polls.
    ///
    /// # Errors
    ///
    /// [`Error::Device`](crate::Error::Device) if the windows for its loans cannot be made. If the
    /// device granted too little inline data, registering memory for that may also fail, with
    /// [`Error::MemoryLockLimit`](crate::Error::MemoryLockLimit) or
    /// [`Error::Device`](crate::Error::Device).
    #[inline(never)]
    pub fn into_use<T: Send + 'static>(
        self,
        report: impl Fn(Sign) + Send + Sync + 'static,
    ) -> Result<InUse<T>> {
        let (bell, Deposit { control, sizes, with_probes }) = (self.bell(), self.0);
        let mut completions =
            CompletionQueue::from_parts(bell, sizes.completions(), with_probes.into());
        let queue_pair = UnlinkedQp::new(control, &sizes, with_probes)?.link(&mut completions)?;
        let control = queue_pair.control();
        let keepalive = control.watch(report).expect("it is a new `QueuePair`");
        Ok(InUse {
            queue_pair,
            completions,
            sentry: keepalive,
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
