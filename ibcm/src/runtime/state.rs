//! All that is under the runtime's lock. Nothing here waits, calls a device or wakes a thread: it
//! queues [`Output`]s and [`Action`]s, which the step carries out once it has given the lock up.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use foldhash::HashMap;
use ibcm_cm_core::id::{Binding, IdKey, Manager};
use ibcm_cm_core::{Choices, CommIds, PortId, Transmit};
use ibcm_datapath::{Device, Domain};
use ibcm_mad::Qpn;
use ibcm_sys::{Nanos, Timer, TimerHeap};

use super::conn_state::ConnState;
use super::entry::{Entry, RawEvent, Readers, Signal};
use super::qp_pool::QpPools;
use crate::{Error, PortError, Result};

pub(crate) struct Core {
    /// The one table of IDs, each with its [`Entry`].
    pub ids: Manager<PortError, Entry, Readers>,
    pub timers: TimerHeap<Due>,
    /// When the background thread's alarm goes off.
    pub alarm: Option<Nanos>,
    /// The shared protection domain of each port's device, and whether `Stack::domain` has given
    /// it.
    pub domains: Vec<(PortId, Domain, bool)>,
    /// The open connections, for a device's asynchronous events.
    pub by_qp: HashMap<(Device, Qpn), IdKey>,
    pub pools: QpPools,
    /// Set for the pools' next work, unless a worker is at it.
    pub pool_timer: Option<Timer>,
    pub is_filling_pools: bool,
    /// How often a device of each name has been removed.
    pub removals: HashMap<String, u64>,
    pub is_stopped: bool,
    /// The graceful shutdowns that still await DREPs, and so need the background thread.
    pub lingering: Vec<Waker>,
    /// The background thread has ended, so no timer fires any more.
    pub has_no_driver: bool,
    pub outputs: Vec<Output>,
    /// One thread at a time takes it, and hands the outputs to the host.
    pub sender: Option<Box<Sender>>,
    /// How many batches of outputs have been handed over.
    pub batches: u64,
    pub actions: Vec<Action>,
}

/// What a timer of the runtime's own is for.
#[derive(Clone, Copy)]
pub(crate) enum Due {
    /// A wait for the peer's answer ends.
    Timeout(IdKey),
    /// The peer is to be told that our queue pair has failed.
    Disconnect(IdKey),
    Probe(IdKey),
    CatchUp(IdKey),
    Pools,
}

/// What the host is to be given after the MADs.
pub(crate) enum Output {
    Forget(CommIds),
    Release(Binding),
    SetAlarm(Instant),
}

/// The buffers of the thread that hands outputs over.
#[derive(Default)]
pub(crate) struct Sender {
    pub mads: VecDeque<Transmit>,
    pub outputs: Vec<Output>,
    pub bytes: Vec<u8>,
}

pub(crate) enum Action {
    Wake(Waker),
    Ring(Arc<ConnState>),
    Update(Arc<Signal>),
    Probe(Arc<ConnState>),
    CatchUp(Arc<ConnState>),
    Run(Job),
}

/// Slow verbs calls that no caller can make, for the pool of workers.
pub(crate) enum Job {
    /// Flushes a connection's queue pair, and sends DREQ.
    Disconnect(IdKey),
    /// Flushes a connection that is over, and confirms the peer's DREQ if there was one.
    Close(IdKey),
    Alternate(IdKey, Box<RawEvent>),
    FillPools,
    FollowPkeys(PortId),
    Drop(Box<dyn Send>),
}

impl Core {
    pub fn new(choices: Box<dyn Choices>) -> Self {
        Self {
            ids: Manager::new(choices),
            timers: TimerHeap::default(),
            alarm: None,
            domains: Vec::new(),
            by_qp: HashMap::default(),
            pools: QpPools::default(),
            pool_timer: None,
            is_filling_pools: false,
            removals: HashMap::default(),
            is_stopped: false,
            lingering: Vec::new(),
            has_no_driver: false,
            outputs: Vec::new(),
            sender: Some(Box::default()),
            batches: 0,
            actions: Vec::new(),
        }
    }

    #[inline]
    pub fn entry(&mut self, key: IdKey) -> Result<&mut Entry> {
        Ok(self.ids.data(key)?)
    }

    pub fn require_running(&self) -> Result<()> {
        if self.is_stopped { Err(Error::stopped()) } else { Ok(()) }
    }

    /// Has `waker` woken at the ID's next change.
    pub fn register(&mut self, key: IdKey, waker: &Waker) -> Result<()> {
        let wakers = &mut self.entry(key)?.wakers;
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        Ok(())
    }

    #[inline]
    pub fn wake(&mut self, key: IdKey) {
        if let Ok(entry) = self.ids.data(key) {
            while let Some(waker) = entry.wakers.pop() {
                self.actions.push(Action::Wake(waker));
            }
        }
    }

    pub fn run(&mut self, job: Job) {
        self.actions.push(Action::Run(job));
    }

    /// Sets, moves or with `None` cancels the timer that `due` is for.
    #[inline]
    pub fn set_timer(&mut self, due: Due, at: Option<Nanos>) {
        let kept = match due {
            Due::Timeout(key) | Due::Disconnect(key) => self.ids.data(key).map(|it| &mut it.timer),
            Due::Probe(key) => self.ids.data(key).map(|entry| &mut entry.probe_timer),
            Due::CatchUp(key) => self.ids.data(key).map(|entry| &mut entry.catch_up_timer),
            Due::Pools => Ok(&mut self.pool_timer),
        };
        if let Ok(kept) = kept {
            self.timers.set(kept, at, due);
        }
    }

    /// The client of a connection is known to be ready.
    pub fn confirm(&mut self, key: IdKey) {
        self.publish(key, ConnState::set_confirmed);
    }

    /// A connection takes no more requests. Its first failure stands.
    pub fn end(&mut self, key: IdKey, failure: Option<Error>) {
        self.publish(key, |state| state.set_ended(failure));
    }

    /// A connection has ended, and its peer knows or never will.
    pub fn close(&mut self, key: IdKey, failure: Option<Error>) {
        self.publish(key, |state| state.set_closed(failure));
    }

    fn publish(&mut self, key: IdKey, change: impl FnOnce(&ConnState) -> bool) {
        if let Ok(Entry { state: Some(state), .. }) = self.ids.data(key)
            && change(state)
        {
            self.actions.push(Action::Ring(state.clone()));
            self.wake(key);
        }
    }

    #[inline]
    pub fn collect_closed(&mut self) {
        while let Some(ids) = self.ids.poll_closed() {
            self.outputs.push(Output::Forget(ids));
        }
    }

    /// How many MADs and other outputs the host has yet to be given.
    #[inline]
    pub fn unsent(&mut self) -> usize {
        self.ids.transmits().len() + self.outputs.len()
    }
}
