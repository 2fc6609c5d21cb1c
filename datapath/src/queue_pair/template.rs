//! Making a queue pair, in two steps.
//!
//! `QpTemplate::create` is the slow call to the device. It does not borrow the `CompletionQueue`,
//! so a worker thread can make it. `UnlinkedQp::link` is quick, and enters the queue pair in its
//! completion queue. `QueuePair::new` takes both steps at once.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::control::{CqLink, SharedReceives};
use super::inline::InlineCopies;
use super::receive::ReceiveQueue;
use super::send_queue::SendQueue;
use super::work_queue::WorkQueue;
use super::{QpControl, QueuePair, QueueSizes, SharedReceiveQueue};
use crate::completion::{QpWatch, TrackedQp};
use crate::engine::Side;
use crate::lending::Lender;
use crate::owned::DropGuard;
use crate::{Bell, CompletionQueue, Domain, Error, Result};

/// The domain, completion queue and shared receive queue that new queue pairs get.
#[doc(hidden)]
#[derive(Clone)]
pub struct QpTemplate {
    domain: Domain,
    completions: Bell,
    shared: Option<SharedReceives>,
}

/// A device's queue pair in RESET, of which its completion queue knows nothing yet.
#[doc(hidden)]
pub struct UnlinkedQp<T> {
    control: QpControl,
    lender: Lender<T>,
    inline: InlineCopies,
    sizes: QueueSizes,
    has_probe_slot: bool,
}

impl QpTemplate {
    /// For queue pairs with receives of their own, on the completion queue that has this bell.
    pub fn new(domain: &Domain, completions: Bell) -> Self {
        Self { domain: domain.clone(), completions, shared: None }
    }

    /// For queue pairs that take their receives from `shared`.
    pub fn sharing<T>(shared: &SharedReceiveQueue<T>) -> Self {
        let completions = shared.owned.dependencies().event_sender.bell.clone();
        Self { shared: Some(shared.owned.clone()), ..Self::new(shared.domain(), completions) }
    }

    fn completes_on<T>(&self, completions: &CompletionQueue<T>) -> bool {
        self.completions == completions.bell()
    }

    /// The sizes that a queue pair gets, if it asks for these.
    pub fn granted(&self, sizes: &QueueSizes) -> QueueSizes {
        if self.shared.is_some() { sizes.receives(0) } else { *sizes }
    }

    /// Has the device make an RC queue pair, and its windows.
    pub fn create<T>(&self, sizes: &QueueSizes) -> Result<UnlinkedQp<T>> {
        self.create_of(sizes, false)
    }

    pub(super) fn create_of<T>(&self, sizes: &QueueSizes, is_ud: bool) -> Result<UnlinkedQp<T>> {
        let (Self { domain, completions, shared }, sizes) = (self, self.granted(sizes));
        let limits = domain.device().limits();
        let mut capacity = sizes.capacity(&limits)?;
        let has_probe_slot = !is_ud && sizes.add_probe(&mut capacity, &limits);
        let control = QpControl::create(domain, capacity, completions, shared.clone(), is_ud)?;
        UnlinkedQp::new(control, &sizes, has_probe_slot)
    }
}

impl<T> UnlinkedQp<T> {
    /// Adds the windows and inline copies to `control`, which is new or reset, and has these sizes.
    pub(super) fn new(
        control: QpControl,
        sizes: &QueueSizes,
        has_probe_slot: bool,
    ) -> Result<Self> {
        let lender = Lender::new(control.domain(), control.windows(), sizes.loans)?;
        let inline = InlineCopies::new(&control, sizes)?;
        Ok(Self { control, lender, inline, sizes: *sizes, has_probe_slot })
    }
}

impl<T: Send + 'static> UnlinkedQp<T> {
    /// Makes the queue pair's rings, and reserves its entries in `completions`. It fails if that is
    /// another queue than the template's, or has too few free entries.
    pub fn link(self, completions: &mut CompletionQueue<T>) -> Result<QueuePair<T>> {
        let Self { mut control, lender, inline, sizes, has_probe_slot } = self;
        if !control.completes_on(&completions.bell()) {
            return Err(Error::Foreign("queue pair"));
        }
        let (qpn, entries) = (control.number(), sizes.completions());
        let queue_id = completions.next_queue_id(entries, false)?;
        let sends = WorkQueue::ring(&control, queue_id, Side::Send, sizes.sends);
        let receives = WorkQueue::ring(&control, queue_id, Side::Receive, sizes.receives);
        let rings = [sends.nodes.ring(), receives.nodes.ring()];
        let watch = Arc::new(QpWatch::new(control.device().generation()));
        let on_ethernet = control.is_datagram().then(Arc::<AtomicBool>::default);
        let can_probe = has_probe_slot && completions.has_probe_entry(queue_id.index());
        control.link(CqLink {
            event_sender: completions.event_sender(),
            cq_index: queue_id.index(),
            on_ethernet: on_ethernet.clone(),
            can_lend: sizes.loans > 0,
            watch: Some((watch.clone(), can_probe)),
            _slots: DropGuard::new((
                rings.clone(),
                lender.loan_table.clone(),
                inline.region.clone(),
            )),
        });
        completions.add_qp(TrackedQp {
            queue_id,
            qpn,
            entries,
            rings,
            loan_table: lender.loan_table.clone(),
            watch: watch.clone(),
            control: (sizes.loans > 0)
                .then(|| (control.downgrade(), lender.loan_table.clone() as _)),
            on_ethernet,
        });
        let sends = WorkQueue::new(control.clone(), sends, Side::Send, sizes.send_segments);
        let receives = WorkQueue::new(control, receives, Side::Receive, sizes.receive_segments);
        Ok(QueuePair {
            sends: SendQueue::new(sends, lender, inline),
            receives: ReceiveQueue { work: receives, watch },
            sizes,
        })
    }
}

impl<T: Send + 'static> QueuePair<T> {
    /// Makes a queue pair in RESET, and reserves its entries in `completions`, which thus cannot
    /// overflow.
    ///
    /// # Errors
    ///
    /// - [`Error::OutOfRange`] if `sizes` asks for more than the device or this crate allows, or
    ///   for no segments.
    /// - [`Error::ForeignCompletionQueue`] if `completions` is of another device.
    /// - [`Error::CompletionQueueTooSmall`] if it has fewer free entries than
    ///   [`QueueSizes::completions`].
    /// - [`Error::Device`] if the device refuses the queue pair, or the windows for its loans.
    /// - [`Error::MemoryLockLimit`] if inline data needs registered memory that does not fit under
    ///   `RLIMIT_MEMLOCK`.
    #[doc(alias("ibv_create_qp", "rdma_create_qp"))]
    #[inline(never)]
    pub fn new(
        domain: &Domain,
        completions: &mut CompletionQueue<T>,
        sizes: &QueueSizes,
    ) -> Result<Self> {
        Self::create(&QpTemplate::new(domain, completions.bell()), completions, sizes, false)
    }

    /// Makes a queue pair in RESET that takes its receives from `shared`, whatever `sizes` says of
    /// receives. `completions` is the queue that `shared` was made with.
    ///
    /// # Errors
    ///
    /// [`Error::Foreign`] if `shared` was made with another completion queue, and the errors of
    /// [`new`](Self::new).
    #[inline(never)]
    pub fn with_shared_receives(
        shared: &SharedReceiveQueue<T>,
        completions: &mut CompletionQueue<T>,
        sizes: &QueueSizes,
    ) -> Result<Self> {
        let template = QpTemplate::sharing(shared);
        if !template.completes_on(completions) {
            return Err(Error::Foreign("shared receive queue"));
        }
        Self::create(&template, completions, sizes, false)
    }

    pub(super) fn create(
        template: &QpTemplate,
        completions: &mut CompletionQueue<T>,
        sizes: &QueueSizes,
        is_datagram: bool,
    ) -> Result<Self> {
        template.create_of(sizes, is_datagram)?.link(completions)
    }
}
