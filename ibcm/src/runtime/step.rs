//! A step: one call under the runtime's lock, and then, with the lock given up, the sends, wake-ups
//! and jobs that it has caused. `lock`, `report`, `quick_step` and `step` are the four ways in,
//! from the cheapest to the one that waits for its MADs to be handed to the host.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use ibcm_broker::Host;
use ibcm_cm_core::{Choices, Transmit};
use ibcm_host::Input;
use ibcm_mad::Path;
use ibcm_mad::port::Envelope;
use ibcm_sys::{Condvar, Mutex, MutexGuard, Ready, workers};
use smallvec::SmallVec;

use super::state::{Action, Core, Job, Output, Sender};

/// With more outputs queued, every step waits for the thread that is sending. A flood could
/// otherwise keep that thread sending for ever.
const MAX_QUEUED: usize = 256;

pub(crate) struct Runtime {
    pub host: Host,
    core: Mutex<Core>,
    /// A batch of outputs has been handed to the host.
    sent: Condvar,
    /// Held from reading input until the core has it. It is taken before the core's lock.
    pub(super) driver: Mutex<Driver>,
    /// Held by the one blocked caller that waits on the ports. It keeps the descriptors that are
    /// ready.
    pub(super) caller: Mutex<Vec<Ready>>,
    /// Held from reading a device's asynchronous event until its connection knows.
    pub(super) async_events: Mutex<()>,
    /// Held from reading a P_Key index until a datagram queue pair has it.
    pub(super) following_pkeys: Mutex<()>,
    /// Why the stack cannot go on. The background thread then shuts it down.
    pub(super) failure: OnceLock<String>,
    pub approve_alternate: OnceLock<ApproveAlternate>,
    pub(super) this: Weak<Self>,
}

/// The application's say on an alternate path, given the primary.
pub(crate) type ApproveAlternate = Box<dyn Fn(&Path, &Path) -> bool + Send + Sync>;

#[derive(Default)]
pub(super) struct Driver {
    /// The tokens of the descriptors that have yet to be read to their end.
    pub ready: Vec<u64>,
    pub inputs: Vec<Input>,
}

impl Runtime {
    pub fn new(host: Host, choices: Box<dyn Choices>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            host,
            core: Mutex::new(Core::new(choices)),
            sent: Condvar::new(),
            driver: Mutex::default(),
            caller: Mutex::default(),
            async_events: Mutex::default(),
            following_pkeys: Mutex::default(),
            failure: OnceLock::new(),
            approve_alternate: OnceLock::new(),
            this: this.clone(),
        })
    }

    /// Takes the lock, for a change that causes no MAD, event, timer or wake-up.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Core> {
        self.core.lock()
    }

    /// Makes a call on the core. When it returns, the host has every MAD that the call has made.
    #[inline]
    pub fn step<R>(&self, call: impl FnOnce(&mut Core, Instant) -> R) -> R {
        self.step_and(true, call)
    }

    /// A step that leaves its MADs to the thread that is sending, if one is: a write to umad
    /// sleeps.
    #[inline]
    pub fn quick_step<R>(&self, call: impl FnOnce(&mut Core, Instant) -> R) -> R {
        self.step_and(false, call)
    }

    /// A step that causes only events and wake-ups for their owners, and so needs no clock.
    #[inline]
    pub fn report<R>(&self, call: impl FnOnce(&mut Core) -> R) -> R {
        let mut core = self.lock();
        let result = call(&mut core);
        self.notify(core);
        result
    }

    /// Gives the lock up, and wakes whoever waits for the events that have come under it.
    #[inline(always)]
    pub(super) fn notify(&self, mut core: MutexGuard<'_, Core>) {
        while let Some(key) = core.ids.poll_changed_id() {
            core.wake(key);
        }
        core.notify_channels();
        if !core.actions.is_empty() {
            self.perform_all(core, None);
        }
    }

    #[inline]
    fn step_and<R>(&self, waits: bool, call: impl FnOnce(&mut Core, Instant) -> R) -> R {
        self.step_with(self.lock(), waits, call)
    }

    /// A step for a caller that has the lock already.
    #[inline]
    pub(super) fn step_with<R>(
        &self,
        mut core: MutexGuard<'_, Core>,
        waits: bool,
        call: impl FnOnce(&mut Core, Instant) -> R,
    ) -> R {
        let now = Instant::now();
        let result = call(&mut core, now);
        self.finish(core, now, waits);
        result
    }

    #[inline(never)]
    fn finish(&self, mut core: MutexGuard<'_, Core>, now: Instant, waits: bool) {
        core.dispatch(now);
        let unsent = core.unsent();
        let waits = (unsent > 0).then_some(waits || unsent > MAX_QUEUED);
        match waits {
            _ if !core.actions.is_empty() => self.perform_all(core, waits),
            Some(waits) => self.hand_over(&mut core, waits),
            None => {}
        }
    }

    /// Gives the lock up and performs the actions. With `waits`, the outputs are handed over first.
    fn perform_all(&self, mut core: MutexGuard<'_, Core>, waits: Option<bool>) {
        let mut actions: SmallVec<[Action; 4]> = SmallVec::new();
        while let Some(action) = core.actions.pop() {
            actions.push(action);
        }
        if let Some(waits) = waits {
            self.hand_over(&mut core, waits);
        }
        drop(core);
        while let Some(action) = actions.pop() {
            self.perform(action);
        }
    }

    /// Gives the host all outputs, in order, unless another thread is doing so.
    pub(super) fn hand_over(&self, core: &mut MutexGuard<'_, Core>, waits: bool) {
        let Some(mut sender) = core.sender.take() else {
            // Ours are in the batch after the one that is being sent.
            let ours = core.batches + 2;
            while waits && core.sender.is_none() && core.batches < ours {
                self.sent.wait(core, None);
            }
            return;
        };
        while core.unsent() > 0 {
            std::mem::swap(&mut sender.mads, core.ids.transmits());
            std::mem::swap(&mut sender.outputs, &mut core.outputs);
            MutexGuard::unlocked(core, || self.stop_on_panic(|| self.send(&mut sender)));
            sender.mads.clear();
            sender.outputs.clear();
            core.batches += 1;
            self.sent.notify_all();
        }
        core.sender = Some(sender);
    }

    /// The MADs go first: a broker checks an ID's last ones against its binding.
    fn send(&self, Sender { mads, outputs, bytes }: &mut Sender) {
        for Transmit { via, mad } in mads {
            let mut envelope = Envelope { peer: via.peer, bytes: std::mem::take(bytes) };
            mad.encode_into(&mut envelope.bytes);
            self.host.send(via.port, &envelope);
            *bytes = envelope.bytes;
        }
        for output in outputs {
            match output {
                Output::Forget(ids) => self.host.forget(*ids),
                Output::Release(binding) => self.host.release(binding),
                Output::SetAlarm(at) => {
                    let left = at.saturating_duration_since(Instant::now());
                    self.host.poller().into_iter().for_each(|poller| poller.set_alarm(left));
                }
            }
        }
    }

    fn perform(&self, action: Action) {
        match action {
            Action::Wake(waker) => waker.wake(),
            Action::Ring(state) => state.announce(),
            Action::Update(signal) => signal.update(),
            Action::Probe(state) => self.probe(&state),
            Action::CatchUp(state) => self.catch_up(&state),
            Action::Run(job) => {
                let this = self.this.clone();
                workers::submit(move || {
                    if let Some(this) = this.upgrade() {
                        this.stop_on_panic(|| this.run(job));
                    }
                });
            }
        }
    }

    fn run(&self, job: Job) {
        match job {
            // It fails only if the connection is past that point.
            Job::Disconnect(key) => _ = self.disconnect(key),
            Job::Close(key) => self.close(key),
            Job::Alternate(key, event) => self.settle_alternate(key, &event),
            Job::FillPools => self.fill_due_pools(),
            Job::FollowPkeys(port) => self.follow_pkeys(port),
            Job::Drop(unused) => drop(unused),
        }
    }

    /// Runs work that all of the stack depends on. A port's wrapper may panic in it.
    pub(super) fn stop_on_panic(&self, work: impl FnOnce()) {
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.fail("the stack's driver has died of a panic".into());
        }
    }

    /// Has the background thread shut the stack down, so that nobody waits for it in vain.
    pub fn fail(&self, cause: String) {
        self.failure.get_or_init(|| cause);
        self.wake_background();
    }

    pub(super) fn wake_background(&self) {
        self.host.poller().into_iter().for_each(|poller| poller.wake());
    }
}
