//! Reading the ports and firing the timers.
//!
//! A blocked caller reads the ports itself, so its answer costs no switch of thread. The background
//! thread reads them when no caller is blocked. It alone reads the other descriptors and fires timers.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::task::{Poll, Waker};
use std::time::Instant;

use ibcm_host::Input;
use ibcm_sys::{Parker, Ready};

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
            loop {
                if let Poll::Ready(result) = poll(parker.waker(), deadline.has_passed()) {
                    return result;
                }
                self.sleep(parker, deadline);
            }
        })
    }

    fn sleep(&self, parker: &Parker, deadline: Deadline) {
        let Some((poller, mut ready)) = self.host.poller().zip(self.caller.try_lock()) else {
            return parker.park(deadline.0);
        };
        parker.poll(poller, deadline.0, &mut ready);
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
        let (mut ready, mut rounds, mut more) = (Vec::new(), 0, false);
        while self.failure.get().is_none() && self.lock().needs_driver() {
            let deadline = if more { Some(Instant::now()) } else { self.host.next_deadline() };
            // After SIGSTOP and SIGCONT, the answers must be read before the timers fire.
            more = !poller.wait(deadline, &mut ready)?;
            if more {
                continue;
            }
            if ready.extract_if(.., |event| event.token == ASYNC_EVENTS).count() > 0 {
                self.read_async_events();
            }
            more = self.drive(&mut ready, Some(rounds))?;
            rounds = if more { rounds % ROUNDS_BEFORE_TIMERS + 1 } else { 0 };
        }
        Ok(())
    }

    /// Gives the core what has come, and returns whether there may be more. The background thread
    /// says for how many `rounds` that has been so.
    fn drive(&self, ready: &mut Vec<Ready>, rounds: Option<u32>) -> io::Result<bool> {
        let mut driver = self.driver.lock();
        let more = self.read(&mut driver, ready)?;
        let fires_timers = rounds.is_some_and(|rounds| !more || rounds == ROUNDS_BEFORE_TIMERS);
        if fires_timers {
            self.host.handle_timers(Instant::now(), &mut driver.inputs)?;
        }
        // Attaching a group is too slow for the core's lock.
        for input in driver.inputs.extract_if(.., |input| matches!(input, Input::Group(..))) {
            if let Input::Group(key, address, outcome) = input {
                self.follow_group(key, address, outcome);
            }
        }
        self.quick_step(move |core, now| {
            driver.inputs.drain(..).for_each(|input| self.apply(core, now, input));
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
        ready.extend(events.drain(..).map(|event| event.token));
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
    fn apply(&self, core: &mut Core, now: Instant, input: Input) {
        match input {
            Input::Mad { via, ref mad, ref arrival, .. } => {
                core.ids.receive(now, via, mad.as_ref(), arrival);
            }
            Input::Resolved(key, answer) => core.ids.address_resolved(key, answer),
            Input::Path(key, answer) => core.ids.route_resolved(now, key, answer),
            Input::Stale(connection) => core.ids.end_stale(now, connection),
            Input::Recorded(ids) => core.ids.report_if_ended(ids),
            Input::PortRemoved(port, device) => core.remove_port(now, port, device),
            Input::AddressRemoved(ip) => core.ids.address_changed(now, |own| {
                (own.ip() == Some(ip)).then_some(PortError::AddressRemoved(ip))
            }),
            Input::Failover(bond) => self.fail_over(core, now, bond),
            Input::Group(..) | Input::PortAdded(_) => {}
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
        self.alarm.take_if(|alarm| *alarm <= now);
        self.ids.handle_timers(now);
        let reading = self.clock.read(now);
        while let Some((_, due)) = self.timers.first().filter(|&(at, _)| at <= reading) {
            self.set_timer(due, None);
            match due {
                Due::Timeout(key) => self.wake(key),
                Due::Disconnect(key) => self.run(Job::Disconnect(key)),
                Due::Probe(key) => self.start_probe(now, key),
                Due::Pools => self.schedule_pools(now),
            }
        }
    }
}
