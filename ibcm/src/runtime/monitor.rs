//! Looking after connections while their owners are idle: keepalives, the devices' asynchronous
//! events, and telling the peer when our queue pair has failed.

use std::sync::Weak;
use std::time::{Duration, Instant};

use ibcm_cm_core::id::IdKey;
use ibcm_datapath::backend::{DeviceEvent, Handle};
use ibcm_datapath::{AsyncEvent, Device, Keepalive, Sign, WcStatus};
use ibcm_sys::{MILLISECOND, Nanos, SECOND, nanos};

use super::conn_state::{ConnState, Monitor};
use super::entry::{Entry, Phase};
use super::state::{Action, Core, Due};
use super::step::Runtime;
use crate::Error;

/// If the peer's request caused the failure, we wait this long before we disconnect. Our DREQ could
/// otherwise overtake the device's NAK, and the peer would see a flush in place of its own error.
pub(super) const NAK_DELAY: Nanos = 250 * MILLISECOND;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_INTERVAL: Duration = Duration::from_nanos(365 * 86_400 * SECOND);
/// A keepalive goes up to this share of its interval early, to share a wake-up with others.
const SLACK: Nanos = 16;

impl Monitor for Runtime {
    fn on_sign(&self, state: &ConnState, sign: Sign) {
        use WcStatus::{Flushed, LocalAccess, LocalLength, RemoteInvalidRequest};
        let Some(&key) = state.key.get() else { return };
        match sign {
            Sign::Received => self.quick_step(|core, now| core.establish_by_data(now, key)),
            Sign::Failed(status) if !state.has_ended() => {
                state.failure.get_or_init(|| status);
                // The device may have said why the queue pair failed.
                if status == Flushed {
                    self.read_async_events();
                }
                let may_nak =
                    matches!(status, Flushed | LocalAccess | LocalLength | RemoteInvalidRequest);
                let delay = if may_nak { NAK_DELAY } else { 0 };
                self.quick_step(|core, now| core.fail(now, key, status.into(), delay));
            }
            _ => {}
        }
    }
}

impl Runtime {
    pub fn monitor(&self) -> Weak<dyn Monitor> {
        self.this.clone()
    }

    /// Sends a keepalive.
    pub(super) fn probe(&self, state: &ConnState) {
        if let (Some(Err(cause)), Some(&key)) =
            (state.keepalive.get().map(Keepalive::probe), state.key.get())
        {
            self.fail_connection(key, cause.into());
        }
    }

    /// Ends an open connection, and has a worker flush it and tell the peer.
    pub fn fail_connection(&self, key: IdKey, cause: Error) {
        self.quick_step(|core, now| core.fail(now, key, cause, 0));
    }

    pub(super) fn read_async_events(&self) {
        let _reading = self.async_events.lock();
        let devices: Vec<Device> =
            self.lock().domains.iter().map(|(_, it, _)| it.device().clone()).collect();
        for device in devices {
            while let Ok(Some(event)) = device.take_event() {
                self.quick_step(|core, now| match event {
                    DeviceEvent::QueuePair(qpn, event) => {
                        if let Some(&key) = core.by_qp.get(&(device.clone(), qpn)) {
                            core.follow_async_event(now, key, event);
                        }
                    }
                    DeviceEvent::CqError(queue) => core.fail_users_of(now, &device, queue),
                    // The host follows these events, through a device context of its own.
                    DeviceEvent::Port(..) | DeviceEvent::Fatal => {}
                });
            }
        }
    }
}

impl Core {
    pub fn follow_async_event(&mut self, now: Instant, key: IdKey, event: AsyncEvent) {
        match event {
            AsyncEvent::FirstPacket => self.establish_by_data(now, key),
            _ => self.fail(now, key, Error::of_event(event), NAK_DELAY),
        }
    }

    /// Ends the connections and sockets of a completion queue that takes no more completions.
    fn fail_users_of(&mut self, now: Instant, device: &Device, queue: Handle) {
        let cause = || Error::of_event(AsyncEvent::CqError);
        for key in self.ids.ids().collect::<Vec<_>>() {
            match self.ids.data(key) {
                Ok(Entry { qp: Some(qp), phase, .. })
                    if qp.device() == device && qp.has_completion_queue(queue) =>
                {
                    match phase {
                        Phase::Socket(_) => self.close(key, Some(cause())),
                        _ => self.fail(now, key, cause(), 0),
                    }
                }
                _ => {}
            }
        }
    }

    /// Establishes a connection on which data has arrived: its RTU was lost or is still on its way.
    /// Linux does the same in `cm_establish`.
    fn establish_by_data(&mut self, now: Instant, key: IdKey) {
        self.confirm(key);
        let _ = self.ids.notify(now, key);
    }

    /// Ends a connection whose queue pair has failed, and tells the peer after `delay`.
    pub(super) fn fail(&mut self, now: Instant, key: IdKey, cause: Error, delay: Nanos) {
        let (reading, Ok(entry)) = (self.ids.clock().read(now), self.ids.data(key)) else { return };
        // Until the connection is open, the handshake has the timer and reports its own failure.
        if matches!(entry.phase, Phase::Open) {
            let set = entry.timer.map(|set| self.timers.time(set));
            let at = set.map_or(reading + delay, |set| set.min(reading + delay));
            entry.awaits_nak = at > reading;
            self.set_timer(Due::Disconnect(key), Some(at));
            self.end(key, Some(cause));
        }
    }

    pub(super) fn start_keepalive(&mut self, now: Instant, key: IdKey, interval: Duration) {
        if let Ok(entry) = self.ids.data(key) {
            entry.probe_interval = nanos(interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL));
            let interval = entry.probe_interval;
            self.schedule_probe(now, key, interval);
        }
    }

    fn schedule_probe(&mut self, now: Instant, key: IdKey, interval: Nanos) {
        let at = self.ids.clock().read(now) + interval;
        self.set_timer(Due::Probe(key), Some(at - at % (interval / SLACK)));
    }

    /// A keepalive is due. Only a peer that is ready gets one.
    pub(super) fn start_probe(&mut self, now: Instant, key: IdKey) {
        let Ok(entry) = self.ids.data(key) else { return };
        let Some(state) = entry.state.as_ref().filter(|state| !state.has_ended()) else { return };
        self.actions.extend(state.is_confirmed().then(|| Action::Probe(state.clone())));
        let interval = entry.probe_interval;
        self.schedule_probe(now, key, interval);
    }
}
