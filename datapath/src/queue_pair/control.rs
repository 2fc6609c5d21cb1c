//! The device's queue pair, and the handle that moves it from state to state.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use ibcm_mad::{QpAttributes, QpState, Qpn};

use super::transition;
use crate::completion::route::{Mailbox, Notice};
use crate::device::Owned;
use crate::seam::{Capacity, Handle, Object, QueuePairParts};
use crate::{Device, Domain, Error, Result};

/// Changes and reads a queue pair's state, from any thread.
///
/// It keeps the device's queue pair, and so its number, alive; with those, its completion
/// queue's descriptors, and the buffers of any request that has not been polled.
#[derive(Clone)]
pub struct QpControl(Arc<Shared>);

struct Shared {
    owned: Owned<Needs>,
    number: Qpn,
    /// The furthest state that we have set. With no way back to RESET, it only grows.
    reached: AtomicU32,
}

/// Dropped once the device has destroyed the queue pair.
struct Needs {
    domain: Domain,
    mailbox: Mailbox,
    route: usize,
    _slots: Box<dyn Send + Sync>,
}

impl Drop for Needs {
    fn drop(&mut self) {
        self.mailbox.send(Notice::Destroyed(self.route));
    }
}

impl QpControl {
    /// Makes a queue pair that keeps `slots` until its end, which it then reports for `route`.
    pub(super) fn new(
        domain: &Domain,
        capacity: Capacity,
        mailbox: Mailbox,
        route: usize,
        slots: Box<dyn Send + Sync>,
    ) -> Result<Self> {
        let device = domain.device();
        if mailbox.bell.device() != device {
            return Err(Error::ForeignCompletionQueue);
        }
        let completions = mailbox.bell.queue();
        let parts = QueuePairParts { domain: domain.handle(), completions, capacity };
        // SAFETY: both handles are of this device, and `Needs` keeps them alive.
        let (handle, number) = unsafe { device.backend().create_queue_pair(&parts) }
            .map_err(|cause| Error::system("make a queue pair of these sizes", cause))?;
        let needs = Needs { domain: domain.clone(), mailbox, route, _slots: slots };
        // SAFETY: the handle is new, and of this kind and device.
        let owned = unsafe { Owned::new(device, Object::QueuePair, handle, needs) };
        let reached = AtomicU32::new(QpState::Reset.into());
        Ok(Self(Arc::new(Shared { owned, number, reached })))
    }

    /// The number that the peer sends to.
    pub fn number(&self) -> Qpn {
        self.0.number
    }

    /// The device that it was made on.
    #[inline]
    pub fn device(&self) -> &Device {
        self.0.owned.device()
    }

    /// The domain whose buffers it takes.
    #[inline]
    pub fn domain(&self) -> &Domain {
        &self.0.owned.needs().domain
    }

    /// Sets the attributes that are present. On hardware this is slow.
    ///
    /// A move to RESET is refused: it makes the device forget its requests, and providers rewind
    /// their queues for it with no regard for a thread that is posting.
    pub fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        if attributes.state == Some(QpState::Reset) {
            let reason = "a queue pair is never reused; make a new one".into();
            return Err(Error::Transition { from: self.state(), to: QpState::Reset, reason });
        }
        // SAFETY: we keep the queue pair alive.
        if let Err(cause) = unsafe { self.device().backend().modify(self.handle(), attributes) } {
            let limits = self.device().limits();
            return Err(transition::explain(self.state(), attributes, &limits, &cause));
        }
        if let Some(state) = attributes.state {
            self.0.reached.fetch_max(state.into(), Release);
        }
        Ok(())
    }

    /// Reads every attribute from the device.
    pub fn query(&self) -> Result<QpAttributes> {
        // SAFETY: we keep the queue pair alive.
        unsafe { self.device().backend().query(self.handle()) }
            .map_err(|cause| Error::system("query a queue pair", cause))
    }

    fn state(&self) -> QpState {
        let queried = self.query().ok().and_then(|attributes| attributes.state);
        queried.unwrap_or_else(|| self.reached().into())
    }

    #[inline]
    pub(super) fn reached(&self) -> u32 {
        self.0.reached.load(Acquire)
    }

    #[inline]
    pub(super) fn handle(&self) -> Handle {
        self.0.owned.handle()
    }

    /// Has the device flush what it holds. Whatever it does not is handed back at its end.
    #[cold]
    pub(super) fn flush(&self) {
        let error = QpAttributes::for_state(QpState::Error);
        // SAFETY: we keep the queue pair alive.
        let _refused_in_reset = unsafe { self.device().backend().modify(self.handle(), &error) };
    }

    /// Has the completion queue keep it alive until what has completed is polled.
    pub(super) fn abandon(&self) {
        self.0.owned.needs().mailbox.send(Notice::Abandoned(self.clone()));
    }
}

impl fmt::Debug for QpControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QpControl({} on {})", self.number(), self.device().name())
    }
}
