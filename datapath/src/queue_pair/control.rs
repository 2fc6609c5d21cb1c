//! The device's queue pair, and the handle that moves it from state to state.
//!
//! The connection manager holds a `QpControl`, and the program holds the `QueuePair` that posts.
//! Every move to INIT, RTR and RTS goes through `QpControl::modify`. The device's queue pair is
//! destroyed with the last `QpControl`, and its `CqLink` then tells the completion queue.

use std::ffi::c_void;
use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock, Weak};

use ibcm_mad::cm::Ece;
use ibcm_mad::{QpAttributes, QpState, Qpn};
use ibcm_sys::Mutex;

use super::groups::Groups;
use super::{shared_receives, transition};
use crate::backend::{Capacity, Handle, Object, QpInitAttributes};
use crate::completion::{EventSender, Flush, QpWatch, QueueEvent};
use crate::lending::{LoanId, Windows};
use crate::owned::{DropGuard, Owned};
use crate::verbs::abi;
use crate::{Bell, Device, Domain, Error, Result};

/// Changes and reads a queue pair's state (`ibv_modify_qp`, `ibv_query_qp`), from any thread.
///
/// It keeps the device's queue pair alive, so no other gets its number. It also keeps the
/// completion queue's descriptors, and the buffers of any request that has not been polled.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(queue_pair: &QueuePair<()>) -> Result<()> {
/// let control = queue_pair.control();
/// println!("{} is in {:?}", control.number(), control.query()?.state);
/// control.fail()?; // moves it to ERR, which flushes its requests
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct QpControl(Arc<Shared>);

struct Shared {
    owned: Owned<Dependencies>,
    windows: Windows,
    number: Qpn,
    has_shared_receives: bool,
    /// The inline data that the device has granted, which may be less than was asked.
    inline_bytes: u32,
    /// The vendor options that it was made with. The device forgets them at the first handshake.
    offered_ece: OnceLock<Ece>,
    /// The multicast groups of a UD queue pair; `None` for RC.
    groups: Option<Groups>,
    /// The furthest state that we have set. Only a reset lowers it.
    highest_state: AtomicU32,
    /// Set before a move to ERR, as a receive that is posted during one may miss its flush.
    is_failing: AtomicBool,
    /// The port and the P_Key index that we have last set.
    port_and_pkey: Mutex<(Option<u8>, Option<u16>)>,
}

impl Flush for Shared {
    fn flush(&self) -> bool {
        let error = QpAttributes::for_state(QpState::Error);
        // SAFETY: we keep the queue pair alive.
        unsafe { self.owned.device().backend().modify(self.owned.handle(), &error) }.is_ok()
    }
}

impl Shared {
    /// # Safety
    ///
    /// Nobody is posting to it: providers rewind their queues with no lock.
    unsafe fn reset(&self) -> std::io::Result<()> {
        let reset = QpAttributes::for_state(QpState::Reset);
        // SAFETY: we keep the queue pair alive, and the rest is the caller's promise.
        unsafe { self.owned.device().backend().modify(self.owned.handle(), &reset) }?;
        self.highest_state.store(QpState::Reset.into(), Release);
        self.is_failing.store(false, SeqCst);
        Ok(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.windows.free_all();
    }
}

/// Dropped once the device has destroyed the queue pair.
struct Dependencies {
    domain: Domain,
    /// `None` if it was made elsewhere, or has no queues of ours just now.
    cq_link: Option<CqLink>,
    /// `None` if it was made elsewhere.
    completions: Option<Bell>,
    _shared_receives: Option<SharedReceives>,
}

pub(super) type SharedReceives = Arc<Owned<shared_receives::Dependencies>>;

/// Links one of our own queue pairs to its entry in a completion queue.
pub(super) struct CqLink {
    pub event_sender: EventSender,
    /// The index of its entry there.
    pub cq_index: usize,
    pub can_lend: bool,
    /// If it is for datagrams: tells its completion queue whether its port is Ethernet.
    pub on_ethernet: Option<Arc<AtomicBool>>,
    /// For a `QueuePair`: what its completions say of the connection, and whether it has room for a
    /// probe.
    pub watch: Option<(Arc<QpWatch>, bool)>,
    /// Everything that owns its buffers, which must outlive the device's queue pair.
    pub _slots: DropGuard,
}

impl Drop for CqLink {
    fn drop(&mut self) {
        self.event_sender.send(QueueEvent::Destroyed(self.cq_index));
    }
}

impl QpControl {
    /// Makes a queue pair in RESET, to which nothing can be posted until it has a [`CqLink`].
    pub(super) fn create(
        domain: &Domain,
        capacity: Capacity,
        completions: &Bell,
        shared: Option<SharedReceives>,
        for_datagrams: bool,
    ) -> Result<Self> {
        let device = domain.device();
        if completions.device() != device {
            return Err(Error::ForeignCompletionQueue);
        }
        let shared_receives = shared.as_ref().map(|queue| queue.handle());
        let create = |capacity| {
            let (domain, completions) = (domain.handle(), completions.queue());
            let mut parts =
                QpInitAttributes { for_datagrams, domain, completions, shared_receives, capacity };
            // SAFETY: the handles are of this device, and `Dependencies` keeps them alive.
            let made = unsafe { device.backend().create_queue_pair(&mut parts) };
            made.map(|(handle, number)| (handle, number, parts.capacity.inline_bytes))
        };
        // No device says beforehand how much inline data it allows.
        let made = create(capacity).or_else(|cause| match capacity.inline_bytes {
            0 => Err(cause),
            _ => create(Capacity { inline_bytes: 0, ..capacity }),
        });
        let (handle, number, inline_bytes) =
            made.map_err(|cause| Error::system("make a queue pair of these sizes", cause))?;
        let completions = Some(completions.clone());
        let dependencies = Dependencies {
            domain: domain.clone(),
            cq_link: None,
            completions,
            _shared_receives: shared,
        };
        // SAFETY: the handle is new, and of this kind and device.
        let owned = unsafe { Owned::new(device, Object::QueuePair, handle, dependencies) };
        Ok(Self::from_parts(owned, number, shared_receives.is_some(), for_datagrams, inline_bytes))
    }

    /// Stores the link. The link is dropped when the queue pair is destroyed or reset, and then
    /// tells the completion queue.
    pub(super) fn link(&mut self, cq_link: CqLink) {
        let shared = Arc::get_mut(&mut self.0).expect("an unlinked queue pair has no clones");
        shared.owned.dependencies_mut().cq_link = Some(cq_link);
    }

    /// Returns it to the state that [`create`](Self::create) gave it,
    /// if nothing else holds it or its completion queue.
    pub(super) fn reset(&mut self) -> Option<()> {
        let shared = Arc::get_mut(&mut self.0).filter(|shared| shared.windows.is_empty())?;
        // SAFETY: nobody else holds it, so nobody can be posting to it.
        unsafe { shared.reset() }.ok()?;
        // In RESET the device is done with every buffer.
        let dependencies = shared.owned.dependencies_mut();
        dependencies.cq_link = None;
        dependencies.completions.as_mut()?.reset()
    }

    /// Moves it to RESET, and keeps its queues.
    ///
    /// # Safety
    ///
    /// Nobody is posting to it, and every request that it took has been polled.
    pub(super) unsafe fn reset_in_place(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.reset() }.map_err(|cause| Error::system("reset a queue pair", cause))
    }

    /// Takes an RC or UD `ibv_qp` that was made elsewhere, for a connection to drive from RESET to
    /// RTS and at its end to ERR. Posting, polling and destroying it stay with `owner`, which is
    /// dropped when we are done with it.
    ///
    /// # Errors
    ///
    /// It fails as [`Device::from_raw`] does for the queue pair's context.
    ///
    /// # Safety
    ///
    /// The queue pair is of the system's `libibverbs.so.1`. It, its domain and its context live
    /// until `owner` is dropped, and the context for as long as any clone of
    /// [`device`](Self::device) does.
    #[inline(never)]
    pub unsafe fn from_raw(
        queue_pair: NonNull<c_void>,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let raw = queue_pair.cast::<abi::Qp>().as_ptr();
        // SAFETY: the caller vouches for all three, and these fields never change.
        unsafe {
            let device = Device::borrow(NonNull::new_unchecked((*raw).context.cast()))?;
            let domain = Domain::borrowed(&device, Handle::of((*raw).pd), DropGuard::new(owner));
            let dependencies =
                Dependencies { domain, cq_link: None, completions: None, _shared_receives: None };
            let owned = Owned::borrowed(&device, Handle::of(raw), dependencies);
            let (number, is_datagram) = (Qpn((*raw).qp_num), (*raw).qp_type == abi::IBV_QPT_UD);
            Ok(Self::from_parts(owned, number, !(*raw).srq.is_null(), is_datagram, 0))
        }
    }

    fn from_parts(
        owned: Owned<Dependencies>,
        number: Qpn,
        has_shared_receives: bool,
        is_datagram: bool,
        inline_bytes: u32,
    ) -> Self {
        let groups = is_datagram.then(Groups::default);
        let highest_state = AtomicU32::new(QpState::Reset.into());
        let windows = Windows::new(owned.device().generation());
        let (port_and_pkey, is_failing) = Default::default();
        Self(Arc::new(Shared {
            owned,
            windows,
            number,
            has_shared_receives,
            inline_bytes,
            offered_ece: OnceLock::new(),
            groups,
            highest_state,
            is_failing,
            port_and_pkey,
        }))
    }

    /// Its `ibv_qp`, which lives as long as this does. A soft device's has none.
    /// A completion queue of ours drops the completions of what is posted to it directly.
    pub fn as_raw(&self) -> Option<NonNull<c_void>> {
        self.device().raw(self.handle())
    }

    /// Whether it takes its receives from a shared queue.
    pub fn has_shared_receives(&self) -> bool {
        self.0.has_shared_receives
    }

    /// Whether it is UD.
    pub fn is_datagram(&self) -> bool {
        self.0.groups.is_some()
    }

    /// The number that the peer sends to.
    #[doc(alias("qp_num", "qpn"))]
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
        &self.0.owned.dependencies().domain
    }

    /// Sets the attributes that are present. On hardware this is slow.
    ///
    /// A move to RESET is refused: it makes the device forget its requests, and providers rewind
    /// their queues for it with no regard for a thread that is posting.
    ///
    /// # Errors
    ///
    /// [`Error::Transition`] for a move to RESET or to an unknown state, and whenever the device
    /// refuses. The error names the attributes that are missing, not allowed or too large.
    #[doc(alias = "ibv_modify_qp")]
    #[inline(never)]
    pub fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        // An `Unknown` variant may hold the number of a known one, and the device sees only the
        // number. Converting there and back lets the checks below see it too.
        let mut attributes = *attributes;
        attributes.state = attributes.state.map(|state| u32::from(state).into());
        attributes.migration = attributes.migration.map(|state| u32::from(state).into());
        attributes.mtu = attributes.mtu.map(|mtu| u8::from(mtu).into());
        let attributes = &attributes;
        // The kernel keeps only the low byte of a state, and so could take an unknown one for
        // RESET.
        if let Some(to @ QpState::Unknown(_)) = attributes.state {
            let reason = "there is no such state".into();
            return Err(Error::Transition { from: self.state(), to, reason });
        }
        if attributes.state == Some(QpState::Reset) {
            let reason = "a queue pair in use cannot be reset; make a new one".into();
            return Err(Error::Transition { from: self.state(), to: QpState::Reset, reason });
        }
        let fails = attributes.state == Some(QpState::Error);
        if fails {
            self.0.is_failing.store(true, SeqCst);
        }
        // SAFETY: we keep the queue pair alive.
        if let Err(cause) = unsafe { self.device().backend().modify(self.handle(), attributes) } {
            if fails {
                self.0.is_failing.store(self.highest_state() == QpState::Error.into(), SeqCst);
            }
            let limits = self.device().limits();
            let rules =
                if self.is_datagram() { transition::datagram } else { transition::connected };
            return Err(transition::explain(rules, self.state(), attributes, &limits, &cause));
        }
        if let Some((flag, port)) =
            self.cq_link().and_then(|cq_link| cq_link.on_ethernet.as_ref().zip(attributes.port))
        {
            flag.store(self.device().query_port(port).is_some_and(|it| it.is_ethernet), Release);
        }
        let port_and_pkey = &mut *self.0.port_and_pkey.lock();
        *port_and_pkey =
            (attributes.port.or(port_and_pkey.0), attributes.pkey_index.or(port_and_pkey.1));
        if let Some(state) = attributes.state {
            self.0.highest_state.fetch_max(state.into(), Release);
            if state == QpState::Error {
                self.end_loans();
            }
        }
        Ok(())
    }

    /// Moves it to ERR, unless we have done so already.
    ///
    /// # Errors
    ///
    /// [`Error::Transition`] if the device refuses.
    #[inline(never)]
    pub fn fail(&self) -> Result<()> {
        if self.highest_state() == QpState::Error.into() {
            return Ok(());
        }
        self.modify(&QpAttributes::for_state(QpState::Error))
    }

    /// Whether we have moved it to INIT, and no further, with the port and partition of `init`.
    pub fn is_initialised_for(&self, init: &QpAttributes) -> bool {
        self.highest_state() == QpState::Init.into()
            && !self.device().generation().is_inherited()
            && *self.0.port_and_pkey.lock() == (init.port, init.pkey_index)
    }

    /// Reads every attribute from the device.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the device refuses.
    #[doc(alias = "ibv_query_qp")]
    #[inline(never)]
    pub fn query(&self) -> Result<QpAttributes> {
        // SAFETY: we keep the queue pair alive.
        unsafe { self.device().backend().query(self.handle()) }
            .map_err(|cause| Error::system("query a queue pair", cause))
    }

    /// The entry of its port's P_Key table that we have last set.
    #[doc(hidden)]
    pub fn pkey_index(&self) -> Option<u16> {
        self.0.port_and_pkey.lock().1
    }

    /// Whether it completes on the queue that a device's event names.
    #[doc(hidden)]
    pub fn has_completion_queue(&self, queue: Handle) -> bool {
        self.bell().is_some_and(|bell| bell.queue() == queue)
    }

    pub(super) fn offered_ece(&self) -> &OnceLock<Ece> {
        &self.0.offered_ece
    }

    pub(super) fn inline_bytes(&self) -> u32 {
        self.0.inline_bytes
    }

    pub(crate) fn is_in_error(&self) -> bool {
        self.state() == QpState::Error
    }

    pub(super) fn state(&self) -> QpState {
        let queried = self.query().ok().and_then(|attributes| attributes.state);
        queried.unwrap_or_else(|| self.highest_state().into())
    }

    #[inline]
    pub(super) fn highest_state(&self) -> u32 {
        self.0.highest_state.load(Acquire)
    }

    #[inline]
    pub(super) fn is_failing(&self) -> bool {
        self.0.is_failing.load(SeqCst)
    }

    #[inline]
    pub(super) fn handle(&self) -> Handle {
        self.0.owned.handle()
    }

    /// Moves the queue pair to ERR, even if it is there already, so that the device flushes its
    /// requests. Any that the device does not report are handed back when the queue pair is
    /// destroyed.
    #[cold]
    pub(crate) fn flush(&self) {
        if self.0.flush() {
            self.end_loans();
        }
    }

    fn end_loans(&self) {
        if self.cq_link().is_some_and(|cq_link| cq_link.can_lend) {
            self.notify(QueueEvent::Flushed);
        }
    }

    /// Asks the completion queue to end a loan that has a region of its own and no window.
    pub(crate) fn revoke(&self, loan_id: LoanId) {
        self.notify(|cq_index| QueueEvent::Revoked(cq_index, loan_id));
    }

    /// Asks the completion queue to keep the queue pair alive until its completions have been
    /// polled.
    pub(super) fn abandon(&self) {
        self.notify(|_| QueueEvent::Abandoned(self.0.clone()));
    }

    pub(super) fn downgrade(&self) -> Weak<dyn Flush> {
        Arc::<Shared>::downgrade(&self.0)
    }

    pub(super) fn cq_link(&self) -> Option<&CqLink> {
        self.0.owned.dependencies().cq_link.as_ref()
    }

    pub(super) fn has_clones(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(super) fn bell(&self) -> Option<&Bell> {
        self.0.owned.dependencies().completions.as_ref()
    }

    pub(super) fn completes_on(&self, bell: &Bell) -> bool {
        self.bell() == Some(bell)
    }

    pub(super) fn groups(&self) -> Option<&Groups> {
        self.0.groups.as_ref()
    }

    pub(crate) fn windows(&self) -> &Windows {
        &self.0.windows
    }

    pub(super) fn notify(&self, event: impl FnOnce(usize) -> QueueEvent) {
        if let Some(cq_link) = self.cq_link() {
            cq_link.event_sender.send(event(cq_link.cq_index));
        }
    }
}

impl fmt::Debug for QpControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QpControl({} on {})", self.number(), self.device().name())
    }
}
