//! What the runtime keeps with each ID and each event channel. The tables of `ibcm_cm_core` store
//! these values beside the protocol's state, so that one lookup finds both.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::Waker;

use ibcm_cm_core::PortId;
use ibcm_datapath::{Attachment, QpControl};
use ibcm_sys::{Mutex, Nanos, Timer};
use smallvec::SmallVec;

use super::conn_state::{ConnState, Restart};
use super::qp_pool::Lease;
use crate::{Address, ConnParams, Group, PortError, Result};

/// An event as the state machines have it.
pub(crate) type RawEvent = ibcm_cm_core::id::Event<PortError>;

/// All of a connection, or of any other ID, that is not the protocol's.
#[derive(Default)]
pub(crate) struct Entry {
    pub phase: Phase,
    /// The queue pair whose transitions we make.
    pub qp: Option<QpControl>,
    /// Whether we have moved the queue pair to ERR, so that a disconnect needs nothing slow.
    pub is_flushed: bool,
    /// Whether our request has carried that queue pair's vendor options.
    pub has_offered_ece: bool,
    /// The state of an open connection, or of a datagram socket.
    pub state: Option<Arc<ConnState>>,
    /// Each is woken at the next change.
    pub wakers: SmallVec<[Waker; 1]>,
    /// The end of a wait for the peer's answer, or later of the delay before a disconnect.
    pub timer: Option<Timer>,
    /// Whether `timer` delays our DREQ, which must not overtake our device's NAK to the peer.
    pub awaits_nak: bool,
    pub catch_up_timer: Option<Timer>,
    /// For the next keepalive.
    pub probe_timer: Option<Timer>,
    pub probe_interval: Nanos,
    /// How our latest proposal of an alternate path has ended.
    pub alternate: Option<Result<()>>,
    pub lease: Option<Box<Lease>>,
    /// It has a lock of its own, which is held while the device attaches a group.
    pub groups: Option<Arc<Mutex<Memberships>>>,
}

/// Who takes the events of an ID.
#[derive(Default)]
pub(crate) enum Phase {
    /// The ID's owner takes them, from its channel or from the ID itself.
    #[default]
    Manual,
    /// The runtime takes them, for an open connection.
    Open,
    /// The runtime takes them, for a dropped connection whose DREQ is delayed, or whose queue pair
    /// is to go back to its pool after time-wait.
    Dropped,
    /// The runtime answers its lookups, for this port and with these parameters.
    Service(Box<(PortId, ConnParams)>),
    /// The ID's owner takes them, and is a datagram socket with these queues.
    Socket(Box<Weak<dyn Restart>>),
}

/// An ID's groups, by their addresses with port 0.
pub(crate) type Memberships = HashMap<Address, Membership>;

#[derive(Default)]
pub(crate) struct Membership {
    pub send_only: bool,
    pub group: Option<Group>,
    pub attachment: Option<Attachment>,
}

/// Who waits for a channel's events.
#[derive(Default)]
pub(crate) struct Readers {
    /// Threads that each take an event when they are woken.
    pub blocked: VecDeque<Waker>,
    /// How many of those have been woken, and have yet to look.
    pub woken: usize,
    /// The task that only wants to know when there is one.
    pub watcher: Option<Waker>,
    pub signal: Option<Arc<Signal>>,
}

/// Keeps a channel's descriptor in step with its events, outside the runtime's lock.
pub(crate) struct Signal {
    /// Whether it should be readable. It changes only under the runtime's lock.
    pub wanted: AtomicBool,
    /// Whether the descriptor is readable.
    pub shown: Mutex<bool>,
    show: Box<dyn Fn(bool, bool) + Send + Sync>,
}

impl Signal {
    /// `show` gets whether the descriptor is readable and whether it is to be. Both are true when
    /// one more event has come.
    pub fn new(show: impl Fn(bool, bool) + Send + Sync + 'static) -> Self {
        Self { wanted: AtomicBool::new(false), shown: Mutex::new(false), show: Box::new(show) }
    }

    pub fn update(&self) {
        let mut shown = self.shown.lock();
        let wanted = self.wanted.load(Relaxed);
        (self.show)(std::mem::replace(&mut shown, wanted), wanted);
    }
}
