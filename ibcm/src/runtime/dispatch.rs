//! The end of each step, still under the lock: events go to whoever takes them. An ID's owner is
//! woken for its events. Those of an open or dropped connection are handled here, by the runtime.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ibcm_cm_core::id::{ChannelKey, Event, IdKey};
use ibcm_sys::{MILLISECOND, Nanos, earlier};

use super::entry::{Phase, RawEvent};
use super::state::{Action, Core, Job, Output};
use crate::{Error, PortError};

/// A timer that is due sooner than this is most likely a resend, which an answer will cancel.
const SHORT_TIMER: Nanos = 200 * MILLISECOND;

impl Core {
    #[inline]
    pub(super) fn dispatch(&mut self, now: Instant) {
        while let Some(key) = self.ids.poll_changed_id() {
            self.follow_id(now, key);
        }
        self.notify_channels();
        self.collect_closed();
        self.update_alarm(now);
    }

    #[inline]
    pub(super) fn notify_channels(&mut self) {
        while let Some(channel) = self.ids.poll_changed_channel() {
            self.notify_readers(channel);
        }
    }

    /// Wakes a channel's readers, and has its descriptor updated. An event that a blocked thread is
    /// about to take does not make the descriptor readable.
    pub fn notify_readers(&mut self, channel: ChannelKey) {
        let Some((unread, readers)) = self.ids.channel(channel) else { return };
        while (readers.woken < unread || self.is_stopped)
            && let Some(waker) = readers.blocked.pop_front()
        {
            readers.woken += 1;
            self.actions.push(Action::Wake(waker));
        }
        let is_readable = unread > readers.woken || self.is_stopped;
        if let Some(waker) = readers.watcher.take_if(|_| is_readable) {
            self.actions.push(Action::Wake(waker));
        }
        if let Some(signal) = &readers.signal
            && (signal.wanted.swap(is_readable, Relaxed) || is_readable)
        {
            self.actions.push(Action::Update(signal.clone()));
        }
    }

    #[inline(never)]
    fn follow_id(&mut self, now: Instant, key: IdKey) {
        if let Some(listener) = self.ids.listener_of_unread(key) {
            return self.answer_lookup(now, listener, key);
        }
        while let Ok(entry) = self.ids.data(key) {
            let has_lease = entry.lease.is_some();
            let is_open = match entry.phase {
                Phase::Manual | Phase::Socket(_) => return self.wake(key),
                Phase::Service(_) => None,
                Phase::Open => Some(true),
                Phase::Dropped => Some(false),
            };
            let Some(event) = self.ids.take_event_of(key) else { return };
            if has_lease {
                self.follow_lease(key, &event);
            }
            match is_open {
                Some(true) => self.follow_open(now, key, event),
                Some(false) => self.follow_dropped(now, key, &event),
                None => {}
            }
        }
    }

    fn follow_open(&mut self, now: Instant, key: IdKey, event: RawEvent) {
        let failure = match event {
            Event::Established => return self.confirm(key),
            Event::Disconnected => {
                // Only a client that was ready can disconnect.
                self.confirm(key);
                None
            }
            Event::Rejected(rejection) => Some(rejection.into()),
            Event::Unreachable => Some(Error::unanswered()),
            // Hardware bonds carry a connection over, and otherwise its next request finds out.
            Event::AddressFailed(PortError::Failover(_)) => return,
            Event::AddressFailed(cause) => Some(cause.into()),
            Event::AlternateProposed(_) | Event::AlternateLoaded | Event::AlternateRefused(_) => {
                return self.run(Job::Alternate(key, Box::new(event)));
            }
            _ => return,
        };
        if self.entry(key).is_ok_and(|entry| entry.is_flushed) {
            let _ = self.ids.disconnect(now, key);
            return self.close(key, failure);
        }
        // The cause comes before the flush, so that whoever sees the flush knows why.
        if failure.is_some() {
            self.end(key, failure);
        }
        self.run(Job::Close(key));
    }

    /// Keeps the background thread's alarm no later than the next timer.
    #[inline]
    fn update_alarm(&mut self, now: Instant) {
        let own = self.timers.next_time();
        let Some(next) = earlier(self.ids.next_due(), own) else { return };
        // When a resend's timer takes the place of a cancelled one, moving the alarm costs less
        // than the wake-up that it would cause.
        let mut is_stale = |alarm: Nanos| {
            own != Some(next) && !self.ids.transmits().is_empty() && {
                let left = next.saturating_sub(self.ids.clock().read(now));
                left < SHORT_TIMER && next - alarm > left / 4
            }
        };
        if self.alarm.is_none_or(|alarm| next < alarm || next > alarm && is_stale(alarm)) {
            self.alarm = Some(next);
            self.outputs.push(Output::SetAlarm(self.ids.clock().instant(next)));
        }
    }
}
