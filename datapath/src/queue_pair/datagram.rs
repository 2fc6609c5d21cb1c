//! The unreliable datagram (UD) queue pair.
//!
//! It wraps a `QueuePair` for its rings, adds a destination to each send, and recovers from the SQE
//! state that a failed send may cause.

use std::sync::Arc;
use std::{fmt, mem};

use ibcm_mad::{Psn, QpAttributes, QpState, Qpn};

use super::send_queue::NO_REMOTE;
use super::work_queue::Validated;
use super::{QpControl, QpTemplate, QueuePair, QueueSizes, Refused, Unsubmitted};
use crate::WcStatus;
use crate::backend::DatagramTarget;
use crate::completion::{Posted, QpWatch, Resource, Slot};
use crate::{
    Buffers, CompletionQueue, Destination, Domain, Error, HEADER_ROOM, Kind, MAX_MESSAGE, Result,
};

/// A datagram is one packet, and no port has a larger MTU.
const MAX_DATAGRAM: u32 = 4096;

/// The posting side of a UD queue pair. It follows the rules of [`QueuePair`] for when it takes
/// requests, how long they keep their place, and what dropping it does.
///
/// If a send fails, the sends behind it are flushed, but the receives are not. Once the failure has
/// been polled, the next post moves the queue pair from SQE back to RTS.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(queue_pair: &mut DatagramQueuePair<()>, pool: &Pool, to: &Destination) -> Result<()> {
/// queue_pair.post_recv(pool.take()?, ())?;
/// let mut datagram = pool.take()?;
/// datagram.fill_from(b"ping")?;
/// queue_pair.send(datagram, to, None, ())?;
/// # Ok(())
/// # }
/// ```
#[doc(alias("ibv_qp", "ud", "IBV_QPT_UD"))]
pub struct DatagramQueuePair<T> {
    queues: QueuePair<T>,
    /// Whether a request has failed since we last asked the device for the state.
    watch: Arc<QpWatch>,
}

impl<T: Send + 'static> DatagramQueuePair<T> {
    /// Makes a queue pair in RESET, unless it could overflow `completions`.
    /// It has no loans or inline data, whatever `sizes` says.
    ///
    /// # Errors
    ///
    /// It fails as [`QueuePair::new`] does.
    #[doc(alias = "ibv_create_qp")]
    #[inline(never)]
    pub fn new(
        domain: &Domain,
        completions: &mut CompletionQueue<T>,
        sizes: &QueueSizes,
    ) -> Result<Self> {
        let sizes = sizes.loans(0).inline_bytes(0);
        let template = QpTemplate::new(domain, completions.bell());
        let mut queues = QueuePair::create(&template, completions, &sizes, true)?;
        // The receive queue takes a failure in its watch to mean ERR, which does not hold for UD.
        // So it gets a watch of its own, which only `recover_from_failure` sets.
        let for_receives = Arc::new(QpWatch::new(domain.device().generation()));
        let watch = mem::replace(&mut queues.receives.watch, for_receives);
        Ok(Self { queues, watch })
    }
}

impl<T> DatagramQueuePair<T> {
    /// The number that peers send to.
    #[doc(alias = "qp_num")]
    pub fn number(&self) -> Qpn {
        self.queues.number()
    }

    /// A handle that changes its state and attaches it to groups, from any thread.
    pub fn control(&self) -> QpControl {
        self.queues.control()
    }

    /// The domain whose buffers and address handles it takes.
    pub fn domain(&self) -> &Domain {
        self.queues.domain()
    }

    /// How many more sends fit.
    pub fn send_room(&self) -> usize {
        self.queues.send_room()
    }

    /// How many more receives fit.
    pub fn recv_room(&self) -> usize {
        self.queues.recv_room()
    }

    /// Whether every request that it took has been polled.
    pub fn is_idle(&self) -> bool {
        self.queues.is_idle()
    }

    /// Takes the queue pair through RESET back to RTS. `init` has the attributes for INIT, such as
    /// another P_Key index. The queue pair keeps its number and its groups. It must be
    /// [idle](Self::is_idle), so first move it to ERR and poll what is flushed.
    ///
    /// # Errors
    ///
    /// [`Error::Transition`] if it is not idle or the device refuses a later state, and
    /// [`Error::Device`] if the device refuses the reset.
    pub fn restart(&mut self, init: &QpAttributes) -> Result<()> {
        let control = &self.queues.sends.work.control;
        if !self.is_idle() {
            let reason = "it has requests that have not been polled".into();
            return Err(Error::Transition { from: control.state(), to: QpState::Reset, reason });
        }
        // SAFETY: it is idle, and only we post to it.
        unsafe { control.reset_in_place() }?;
        self.watch.take_failure();
        self.queues.receives.watch.take_failure();
        control.modify(init)?;
        let later = [QpState::ReadyToReceive, QpState::ReadyToSend];
        later
            .into_iter()
            .try_for_each(|to| control.modify(&QpAttributes::for_datagrams(to, 0, 0, 0)))
    }

    /// Posts one receive. The datagram lands after the [`HEADER_ROOM`], which the first buffer must
    /// hold. Leave room for the port's whole MTU: a longer datagram puts some devices in ERR.
    ///
    /// # Errors
    ///
    /// It hands the request back with [`Error::OutOfRange`] if the first buffer holds less than
    /// [`HEADER_ROOM`], and for the reasons of [`QueuePair::post_recv`].
    #[doc(alias = "ibv_post_recv")]
    #[inline]
    pub fn post_recv(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<(), Refused<T>> {
        let buffers = buffers.into();
        let what = "the size of a datagram receive's first buffer";
        let size = buffers.first().map_or(0, |first| first.capacity() as u64);
        if let Err(error) = Error::check_range(what, size, HEADER_ROOM as u32, MAX_MESSAGE) {
            return Err(Refused { error, buffers, tag });
        }
        self.recover_from_failure();
        self.queues.post_recv(buffers, tag)
    }

    /// Sends the buffers' bytes as one datagram, which must fit the MTU of the path.
    /// Its completion says that it has left, not that it has arrived.
    ///
    /// # Errors
    ///
    /// It hands the request back with:
    ///
    /// - [`Error::ForeignAddress`] or [`Error::ForeignBuffer`] if the address handle or a buffer is
    ///   of another domain.
    /// - [`Error::OutOfRange`] for more than 4,096 bytes, too many buffers, or a QPN of more than
    ///   24 bits.
    /// - [`Error::NotReady`] before RTS.
    /// - [`Error::QueueFull`] if the send queue is full.
    /// - [`Error::Device`] if the device refuses the post.
    #[doc(alias("ibv_post_send", "rdma_post_ud_send"))]
    #[inline]
    pub fn send(
        &mut self,
        buffers: impl Into<Buffers>,
        to: &Destination,
        immediate: Option<u32>,
        tag: T,
    ) -> Result<(), Refused<T>> {
        let buffers = buffers.into();
        self.recover_from_failure();
        let validated = match self.validate(&buffers, to) {
            Ok(validated) => validated,
            Err(error) => return Err(Refused { error, buffers, tag }),
        };
        let slot = Slot::new(Some(tag), Kind::Send, buffers, validated.length);
        let posted = Posted::Other(Slot { resource: Resource::Address(to.handle.clone()), ..slot });
        let staged = self.queues.sends.stage(validated, (Kind::Send, NO_REMOTE), posted);
        staged.request.target.datagram =
            DatagramTarget { address: to.handle.handle(), qpn: to.qpn.0, qkey: to.qkey };
        if let Some(value) = immediate {
            staged.immediate(value);
        }
        let work = &mut self.queues.sends.work;
        let Err(cause) = work.doorbell(|| ()) else { return Ok(()) };
        let Unsubmitted { error, mut requests } = work.take_back(1, cause, Slot::into_parts);
        requests.pop().map_or(Ok(()), |(buffers, tag)| Err(Refused { error, buffers, tag }))
    }

    #[inline]
    fn validate(&mut self, buffers: &Buffers, to: &Destination) -> Result<Validated<T>> {
        if to.handle.domain() != self.domain() {
            return Err(Error::ForeignAddress);
        }
        Error::check_range("the destination's QPN", to.qpn.0.into(), 0, Psn::MASK)?;
        let length = buffers.all().iter().map(|buffer| buffer.len() as u64).sum();
        Error::check_range("the length of a datagram", length, 0, MAX_DATAGRAM)?;
        self.queues.sends.work.validate(buffers, None, u64::MAX)
    }

    /// After a request has failed, asks the device for the state, which is RTS, SQE or ERR
    /// depending on the device. From SQE it moves back to RTS.
    #[inline]
    fn recover_from_failure(&mut self) {
        if !self.watch.take_failure() {
            return;
        }
        let control = &self.queues.sends.work.control;
        match control.state() {
            QpState::Error => self.queues.receives.watch.note_failure(WcStatus::Flushed),
            QpState::SendQueueError => {
                // If this fails, the next send is flushed and reports it.
                let _ = control.modify(&QpAttributes::for_state(QpState::ReadyToSend));
            }
            _ => {}
        }
    }
}

impl<T> fmt::Debug for DatagramQueuePair<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DatagramQueuePair").field(&self.number()).field(self.queues.sizes()).finish()
    }
}
