//! Passing on what a call has caused. Little of it happens under the runtime's lock: a write to
//! umad sleeps, and a thread that is woken would only run into the lock.

use std::collections::VecDeque;
use std::sync::Arc;

use ibcm_cm_core::id::Event;
use ibcm_cm_core::{CommIds, Transmit};
use ibcm_sys::{Mutex, MutexGuard};

use super::{Runtime, State};
use crate::cm::Signal;
use crate::connection::Life;

/// What the host is to be given, in the order in which the state machines gave it.
#[derive(Default)]
pub(super) struct Outgoing {
    queue: Mutex<VecDeque<Word>>,
    /// Held while any of it is being handed over.
    turn: Mutex<()>,
}

#[expect(clippy::large_enum_variant, reason = "most are the large one, and none is kept")]
enum Word {
    Send(Transmit),
    Forget(CommIds),
}

enum Waiter {
    OfChannel(Arc<Signal>),
    OfConfirmation(Arc<Life>),
}

impl Runtime {
    /// Gives up the lock. When it returns, the host has every MAD that was made under it.
    pub fn pass_on(&self, mut held: MutexGuard<'_, State>) {
        let (state, mut has_words, mut waiters) = (&mut *held, false, Vec::new());
        while let Some(word) = (state.manager.poll_transmit().map(Word::Send))
            .or_else(|| state.manager.poll_ending().map(Word::Forget))
        {
            self.outgoing.queue.lock().push_back(word);
            has_words = true;
        }
        while let Some(channel) = state.manager.poll_changed_channel() {
            if channel == self.housekeeping {
                waiters.extend(std::iter::from_fn(|| self.take_confirmation(state)));
            }
            if let Some(signal) = state.signals.get(&channel)
                && signal.set(state.stopped || state.manager.has_event(channel))
            {
                waiters.push(Waiter::OfChannel(signal.clone()));
            }
        }
        let next = state.manager.next_deadline();
        let is_sooner = next.is_some_and(|next| state.alarm.is_none_or(|alarm| next < alarm));
        if is_sooner {
            state.alarm = next;
        }
        drop(held);

        if has_words {
            self.hand_over();
        }
        for waiter in waiters {
            match waiter {
                Waiter::OfChannel(signal) => signal.wake(),
                Waiter::OfConfirmation(life) => life.confirm(),
            }
        }
        is_sooner.then(|| self.host.wake());
    }

    /// Also waits for what other threads are handing over.
    pub(super) fn hand_over(&self) {
        let _turn = self.outgoing.turn.lock();
        let next = || self.outgoing.queue.lock().pop_front();
        std::iter::from_fn(next).for_each(|word| match word {
            Word::Send(transmit) => self.host.send(transmit),
            Word::Forget(names) => self.host.forget(names),
        });
    }

    /// An RTU needs nothing slow, so no worker is woken for it.
    fn take_confirmation(&self, state: &mut State) -> Option<Waiter> {
        let Some((key, Event::Established)) = state.manager.next_event(self.housekeeping) else {
            return None;
        };
        let life = state.lives.get(&key)?.clone();
        state.manager.take_event(self.housekeeping);
        Some(Waiter::OfConfirmation(life))
    }
}
