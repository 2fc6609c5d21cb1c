//! The state machines behind their lock, and the thread that feeds them.

mod aftermath;

use std::sync::Arc;
use std::time::{Duration, Instant};

use aftermath::Outgoing;
use foldhash::{HashMap, HashMapExt};
use ibcm_cm_core::id::{ChannelKey, IdKey, Manager};
use ibcm_cm_core::{Choices, PortId};
use ibcm_datapath::{Domain, QpControl};
use ibcm_host::{Host, Input};
use ibcm_sys::{Condvar, Mutex};

use crate::cm::{Memberships, Signal};
use crate::connection::Life;
use crate::deadline::Deadline;
use crate::minder::Minder;
use crate::spares::Spares;
use crate::{ConnParams, Error, Result};

/// After a pause, timers wait for this many rounds of input, but a flood cannot hold them for ever.
const ROUNDS_BEFORE_TIMERS: u32 = 64;
/// How long a shutdown waits for its farewells to be handed to the devices.
const FLUSH_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Runtime {
    pub host: Arc<dyn Host>,
    pub state: Mutex<State>,
    /// The channel of open connections, which the workers read.
    pub housekeeping: ChannelKey,
    /// Taken before the state, if both are.
    pub memberships: Mutex<Memberships>,
    /// The minder is woken after a change.
    pub domains: Mutex<Vec<Domain>>,
    pub minder: Arc<Minder>,
    pub spares: Spares,
    /// For a shutdown that lingers: the receiving thread has had another round.
    heard: Condvar,
    outgoing: Outgoing,
}

pub(crate) struct State {
    pub manager: Manager<ibcm_host::Error>,
    pub signals: HashMap<ChannelKey, Arc<Signal>>,
    /// The queue pairs whose transitions we make.
    pub queue_pairs: HashMap<IdKey, QpControl>,
    pub lives: HashMap<IdKey, Arc<Life>>,
    /// The listeners whose lookups the workers answer, with the port and terms to answer for.
    pub services: HashMap<IdKey, (PortId, ConnParams)>,
    /// How often a device of each name has been removed.
    pub removals: HashMap<String, u64>,
    pub stopped: bool,
    /// How many shutdowns still await DREPs, and so need the receiving thread.
    lingering: usize,
    /// The receiving thread has ended, so no answer can come and no timer fire.
    is_deaf: bool,
    /// When the receiving thread will wake by itself.
    alarm: Option<Instant>,
}

/// Flushes a queue pair. If even that fails the device is gone, and its queues with it.
pub(crate) fn flush(queue_pair: &QpControl) {
    if let Err(error) = queue_pair.fail() {
        tracing::debug!("cannot flush a queue pair: {error}");
    }
}

impl Runtime {
    pub fn new(host: Arc<dyn Host>, choices: Box<dyn Choices>) -> Self {
        let mut manager = Manager::new(choices);
        let housekeeping = manager.create_channel();
        let state = State {
            manager,
            signals: HashMap::from_iter([(housekeeping, Arc::default())]),
            queue_pairs: HashMap::new(),
            lives: HashMap::new(),
            services: HashMap::new(),
            removals: HashMap::new(),
            stopped: false,
            lingering: 0,
            is_deaf: false,
            alarm: None,
        };
        Self {
            host,
            state: Mutex::new(state),
            housekeeping,
            memberships: Mutex::default(),
            domains: Mutex::default(),
            minder: Arc::default(),
            spares: Spares::default(),
            heard: Condvar::new(),
            outgoing: Outgoing::default(),
        }
    }

    /// Runs a call on the state machines, and passes on what it caused. It must not block.
    pub fn with<R>(&self, call: impl FnOnce(&mut State, Instant) -> R) -> R {
        let mut state = self.state.lock();
        let result = call(&mut state, Instant::now());
        self.pass_on(state);
        result
    }

    /// Likewise, for a call that needs no clock and causes no MAD, event or timer.
    pub fn look<R>(&self, call: impl FnOnce(&mut State) -> R) -> R {
        call(&mut self.state.lock())
    }

    /// The protection domain that a port's connections share.
    pub fn domain(&self, port: PortId) -> Result<Domain> {
        let device = self.host.device(port)?;
        let mut domains = self.domains.lock();
        if let Some(domain) = domains.iter().find(|domain| *domain.device() == device) {
            return Ok(domain.clone());
        }
        let domain = device.create_domain()?;
        domains.push(domain.clone());
        drop(domains);
        // If the device has gone meanwhile, the purge of its domains may have come too soon.
        let is_current = self.host.device(port).is_ok_and(|current| current == device);
        if !is_current {
            self.domains.lock().retain(|domain| *domain.device() != device);
        }
        self.minder.wake();
        if is_current { Ok(domain) } else { Err(ibcm_host::Error::DeviceRemoved.into()) }
    }

    /// Receives and fires timers, until the stack stops.
    pub fn receive(&self) {
        struct Receiving<'a>(&'a Runtime);
        impl Drop for Receiving<'_> {
            fn drop(&mut self) {
                self.0.state.lock().is_deaf = true;
                self.0.heard.notify_all();
            }
        }
        let _however_it_ends = Receiving(self);
        let (mut inputs, mut alarm, mut rounds) = (Vec::new(), None, 0);
        loop {
            let more = match self.host.receive(alarm, &mut inputs) {
                Ok(more) => more,
                Err(cause) => return tracing::error!("cannot receive: {cause}"),
            };
            rounds = if more { (rounds + 1) % ROUNDS_BEFORE_TIMERS } else { 0 };
            for input in inputs.extract_if(.., |input| matches!(input, Input::Group(..))) {
                if let Input::Group(id, address, outcome) = input {
                    self.follow_group(id, address, outcome);
                }
            }
            self.host.take_news().into_iter().for_each(|news| self.follow_news(news));
            let stopped = self.with(|state, now| {
                for input in inputs.drain(..) {
                    match input {
                        Input::Mad { via, bytes, arrival } => {
                            state.manager.receive(now, via, &bytes, arrival)
                        }
                        Input::Group(..) => {}
                        Input::Resolved(id, answer) => state.manager.address_resolved(id, answer),
                        Input::Path(id, answer) => state.manager.route_resolved(now, id, answer),
                    }
                }
                if rounds == 0 {
                    state.manager.handle_timers(now);
                }
                // An alarm that is needless by now saves the next call from waking us to set one.
                let set = state.alarm.filter(|&set| set > now);
                let next = state.manager.next_deadline().into_iter().chain(set).min();
                alarm = if more { Some(now) } else { next };
                state.alarm = alarm;
                state.stopped.then(|| self.heard.notify_all());
                state.stopped && state.lingering == 0
            });
            if stopped {
                return;
            }
        }
    }

    /// An ID's owner lets go of it.
    pub fn release(&self, key: IdKey) {
        if self.spares.adopt(self, key) { self.vacate(key) } else { self.destroy(key) }
    }

    /// Ends all that an ID is doing, and flushes its queue pair if it had come to use it.
    fn vacate(&self, key: IdKey) {
        self.follow_migration(key);
        self.leave_all(key);
        self.minder.release(key);
        let (queue_pair, life) =
            self.look(|state| (state.queue_pairs.remove(&key), state.lives.remove(&key)));
        queue_pair.inspect(flush);
        // The application has it as a connection, confirmed or not, so it is no refusal.
        life.map(|_| self.with(|state, now| state.manager.disconnect(now, key)));
    }

    pub fn destroy(&self, key: IdKey) {
        self.vacate(key);
        self.spares.end_loan(self, key);
        let binding = self.with(|state, now| {
            state.services.remove(&key);
            state.manager.destroy_id(now, key)
        });
        if let Some(binding) = binding {
            self.host.release(&binding);
        }
    }

    /// Shuts down, and returns whether every DREQ has had its answer by the deadline.
    pub fn shut_down_by(&self, deadline: Deadline) -> bool {
        // Otherwise nobody receives any more.
        let lingers = self.with(|state, _| {
            let lingers = !state.stopped || state.lingering > 0;
            state.lingering += usize::from(lingers);
            lingers
        });
        self.shut_down();
        let mut state = self.state.lock();
        while lingers
            && !state.is_deaf
            && state.manager.is_disconnecting()
            && !deadline.has_passed()
        {
            deadline.wait(&self.heard, &mut state);
        }
        state.lingering -= usize::from(lingers);
        self.host.wake();
        !state.manager.is_disconnecting()
    }

    /// Tells every peer, and gives every waiter an error.
    pub fn shut_down(&self) {
        self.shut_down_for(&Error::stopped());
    }

    pub fn shut_down_for(&self, cause: &Error) {
        let (ids, lives) = self.with(|state, _| {
            state.stopped = true;
            (
                state.manager.ids().collect::<Vec<_>>(),
                state.lives.values().cloned().collect::<Vec<_>>(),
            )
        });
        // First, so that a waiter who sees its queues flushed knows why.
        lives.iter().for_each(|life| life.close(Some(cause.clone())));
        ids.into_iter().for_each(|key| self.destroy(key));
        self.spares.clear(None);
        self.hand_over();
        self.host.flush(Instant::now() + FLUSH_TIME);
        self.with(|state, _| {
            state
                .signals
                .values()
                .filter(|signal| signal.set(true))
                .for_each(|signal| signal.wake());
        });
        self.host.wake();
        self.minder.wake();
    }
}
