//! Reading the ports and firing the timers.
//!
//! A blocked caller reads the ports itself, so its answer costs no switch of thread. The background
//! thread reads them when no caller is blocked. It alone reads the other descriptors and fires
//! timers.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ibcm_host::Input;
use ibcm_sys::{Parker, Ready, Woken};

use super::catch_up::FIRST_CHANNEL;
use super::devices::ASYNC_EVENTS;
use super::state::{Core, Due, Job};
use super::step::{Driver, Runtime};
use crate::deadline::Deadline;
use crate::{Address, Error, ErrorKind, PortError};

/// After a pause, timers wait for this many rounds of input, but a flood cannot hold them for ever.
const ROUNDS_BEFORE_TIMERS: u32 = 64;

impl Runtime {
    /// Calls `poll` at once and after each wake-up, until it is ready. It is told when the deadline
    /// has passed, and must be ready then.
    pub fn block<T>(&self, deadline: Deadline, mut poll: impl FnMut(&Waker, bool) -> Poll<T>) -> T {
        Parker::with(|parker| {
            let mut is_late = false;
            loop {
                parker.forget_wake_up();
                if let Poll::Ready(result) = poll(parker.waker(), is_late) {
                    return result;
                }
                let left = deadline.0.map(|_| deadline.left());
                is_late = left == Some(Duration::ZERO);
                if !is_late {
                    self.sleep(parker, left);
                }
            }
        })
    }

    fn sleep(&self, parker: &Parker, timeout: Option<Duration>) {
        let Some((poller, mut ready)) = self.host.poller().zip(self.caller.try_lock()) else {
            return parker.park(timeout);
        };
        parker.poll(poller, timeout, &mut ready);
        if !ready.is_empty() {
            self.stop_on_panic(|| match self.drive(&mut ready, None) {
                Ok(false) => {}
                // This thread may not come back for the rest.
                Ok(true) => self.wake_background(),
                Err(cause) => self.fail(format!("the stack cannot receive: {cause}")),
            });
        }
    }

    /// The background thread. It runs until the stack stops, and stops a stack that has failed.
    pub fn run_background(&self) {
        self.stop_on_panic(|| {
            if let Err(cause) = self.drive_until_stopped() {
                self.fail(format!("the stack cannot receive: {cause}"));
            }
        });
        let was_stopped = self.quick_step(|core, _| {
            core.has_no_driver = true;
            core.wake_lingering();
            core.is_stopped
        });
        if let Some(cause) = self.failure.get().filter(|_| !was_stopped) {
            tracing::error!("{cause}");
            self.shut_down(&Error::new(ErrorKind::Stopped, cause));
        }
    }

    fn drive_until_stopped(&self) -> io::Result<()> {
        let Some(poller) = self.host.poller() else { return Ok(()) };
        let (mut ready, mut deadline) = (Vec::new(), self.host.next_deadline());
        // For how many rounds of input the timers have been waiting, if they are.
        let (mut rounds, mut more): (Option<u32>, bool) = (None, false);
        while self.failure.get().is_none() && self.lock().needs_driver() {
            let woken =
                poller.wait(if more { Some(Instant::now()) } else { deadline }, &mut ready)?;
            if woken != Woken::SharedInput || Deadline(deadline).has_passed() {
                rounds.get_or_insert(0);
            }
            // After SIGSTOP and SIGCONT, the answers must be read before the timers fire.
            more = woken == Woken::Interrupted;
            if more {
                continue;
            }
            if ready.iter().any(|event| event.token == ASYNC_EVENTS) {
                ready.retain(|event| event.token != ASYNC_EVENTS);
                self.read_async_events();
            }
            for event in ready.extract_if(.., |event| event.token >= FIRST_CHANNEL) {
                self.catch_up_on_channel(event.token);
            }
            more = self.drive(&mut ready, rounds)?;
            if rounds.take_if(|rounds| !more || *rounds == ROUNDS_BEFORE_TIMERS).is_some() {
                deadline = self.host.next_deadline();
            }
            rounds = rounds.map(|rounds| rounds + 1);
        }
        Ok(())
    }

    /// Gives the core what has come, and returns whether there may be more. With the `rounds` for
    /// which they have waited, it may fire the timers too.
    fn drive(&self, ready: &mut Vec<Ready>, rounds: Option<u32>) -> io::Result<bool> {
        let mut driver = self.driver.lock();
        let more = self.read(&mut driver, ready)?;
        let fires_timers = rounds.is_some_and(|rounds| !more || rounds == ROUNDS_BEFORE_TIMERS);
        if fires_timers {
            self.host.handle_timers(Instant::now(), &mut driver.inputs)?;
        }
        self.approve_requested_alternates(&mut driver.inputs);
        // Attaching a group is too slow for the core's lock.
        let is_group = |input: &Input| matches!(input, Input::Group(..));
        while let Some(index) = driver.inputs.iter().position(is_group) {
            if let Input::Group(key, address, outcome) = driver.inputs.remove(index) {
                self.follow_group(key, address, outcome);
            }
        }
        self.quick_step(move |core, now| {
            self.apply_all(core, now, &mut driver.inputs);
            // Another thread may read while this one sends.
            drop(driver);
            if fires_timers {
                core.fire_timers(now);
            }
            core.wake_lingering();
        });
        Ok(more)
    }

    fn read(&self, driver: &mut Driver, events: &mut Vec<Ready>) -> io::Result<bool> {
        let Driver { ready, inputs } = driver;
        ready.extend(events.iter().map(|event| event.token));
        events.clear();
        if ready.len() > 1 {
            ready.sort_unstable();
            ready.dedup();
        }
        let mut failure = Ok(());
        ready.retain(|&token| {
            self.host.read(token, inputs).map_err(|cause| failure = Err(cause)) == Ok(true)
        });
        failure.map(|()| !ready.is_empty())
    }

    #[inline]
    fn apply_all(&self, core: &mut Core, now: Instant, inputs: &mut Vec<Input>) {
        for input in inputs.iter_mut() {
            match input {
                // It is large, and so stays in place. The others leave a value that is never read.
                Input::Mad { via, mad, arrival, .. } => {
                    core.ids.receive(now, *via, mad.as_ref(), arrival);
                }
                other => self.apply(core, now, std::mem::replace(other, Input::Failover(0))),
            }
        }
        inputs.clear();
    }

    #[inline(never)]
    fn apply(&self, core: &mut Core, now: Instant, input: Input) {
        match input {
            // An ID with no channel gets no event for a success.
            Input::Resolved(key, answer) => {
                core.ids.address_resolved(key, answer);
                core.wake(key);
            }
            Input::Path(key, answer) => {
                core.ids.route_resolved(now, key, answer);
                core.wake(key);
            }
            Input::Stale(connection) => core.ids.end_stale(now, connection),
            Input::AnswersMissed(port) => core.ids.end_standard_connections(now, port),
            Input::Recorded(ids) => core.ids.report_if_ended(ids),
            Input::PortRemoved(port, device) => core.remove_port(now, port, device),
            Input::AddressRemoved(ip) => core.ids.address_changed(now, |own| {
                (own.ip() == Some(ip)).then_some(PortError::AddressRemoved(ip))
            }),
            Input::PkeysChanged(port) => core.run(Job::FollowPkeys(port)),
            Input::Failover(bond) => self.fail_over(core, now, bond),
            Input::Mad { .. } | Input::Group(..) | Input::PortAdded(_) => {}
        }
    }

    fn fail_over(&self, core: &mut Core, now: Instant, bond: u32) {
        let interfaces = RefCell::new(HashMap::new());
        core.ids.address_changed(now, |own| {
            let Address::Ip(own) = own else { return None };
            let mut interfaces = interfaces.borrow_mut();
            let found = interfaces.entry(own.ip()).or_insert_with(|| self.host.interface_with(own));
            (*found == Some(bond)).then_some(PortError::Failover(own.ip()))
        });
    }
}

impl Core {
    fn fire_timers(&mut self, now: Instant) {
        let reading = self.ids.clock().read(now);
        self.alarm.take_if(|alarm| *alarm <= reading);
        self.ids.handle_timers(now);
        while let Some(due) = self.timers.due(reading) {
            self.set_timer(due, None);
            match due {
                Due::Timeout(key) => self.wake(key),
                Due::Disconnect(key) => {
                    self.entry(key).into_iter().for_each(|entry| entry.awaits_nak = false);
                    self.run(Job::Disconnect(key));
                }
                Due::CatchUp(key) => self.start_catch_up(key),
                Due::Probe(key) => self.start_probe(now, key),
                Due::Pools => self.schedule_pools(now),
            }
        }
    }
}
