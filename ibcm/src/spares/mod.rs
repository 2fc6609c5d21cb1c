//! The pool of queue pairs: made ahead, lent to a connection, and taken back after its time-wait.

mod shelves;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ibcm_cm_core::id::{Event, IdKey, IdState};
use ibcm_datapath::Deposit;
use ibcm_mad::Gid;
use ibcm_sys::Mutex;
use shelves::{Arrival, Place, Shelves};
pub(crate) use shelves::{Settings, Stocked};

use crate::runtime::Runtime;
use crate::{PortError, Result, Stack};

/// A connection's queues are dropped just after its ID, and must be gone before it can be reset.
const GRACE: Duration = Duration::from_millis(50);
const MAX_GRACES: u8 = 100;
/// A queue pair with more barred peers is not worth keeping.
const MAX_BARRED: usize = 4;
/// The slow steps that the minder takes before it looks to its other work.
const STEPS_PER_TURN: usize = 8;

/// Nothing slow happens under its lock, which is never taken under the runtime's.
#[derive(Default)]
pub(crate) struct Spares(Mutex<Stock>);

#[derive(Default)]
struct Stock {
    shelves: Shelves,
    lent: HashMap<IdKey, Lent>,
    returning: VecDeque<(Instant, Lent)>,
}

pub(crate) struct Lent {
    deposit: Deposit,
    settings: Settings,
    barred: Vec<Gid>,
    peer: Gid,
    phase: Phase,
    /// From when its owner drops the ID, which may live on as an orphan for the sake of its events.
    place: Option<Place>,
    graces: u8,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Open,
    Disconnected,
    TimeWaitOver,
}

impl Spares {
    /// One that `peer` may have, from a pool of `wanted`, or else a new one.
    pub fn take(
        &self,
        runtime: &Runtime,
        settings: &Settings,
        wanted: usize,
        peer: Gid,
    ) -> Result<Stocked> {
        if wanted == 0 {
            return settings.make();
        }
        let (found, is_news) = self.0.lock().shelves.take(settings, wanted, peer, Instant::now());
        is_news.then(|| runtime.minder.wake());
        found.map_or_else(|| settings.make(), Ok)
    }

    pub fn lend(
        &self,
        key: IdKey,
        deposit: Deposit,
        settings: Settings,
        barred: Vec<Gid>,
        peer: Gid,
    ) {
        let lent =
            Lent { deposit, settings, barred, peer, phase: Phase::Open, place: None, graces: 0 };
        self.0.lock().lent.insert(key, lent);
    }

    /// An ID's owner lets go. Returns whether the ID must live on until its time-wait is over.
    pub fn adopt(&self, runtime: &Runtime, key: IdKey) -> bool {
        if !self.0.lock().lent.contains_key(&key) {
            return false;
        }
        let state = runtime.with(|state, _| {
            state.manager.state(key).filter(|_| !state.stopped && state.lives.contains_key(&key))
        });
        let Stock { lent, shelves, .. } = &mut *self.0.lock();
        let Some(lent) = lent.get_mut(&key) else { return false };
        use IdState::{Accepting, Connected, Disconnecting};
        let has_more_events = matches!(
            (lent.phase, state),
            (Phase::Open, Some(Accepting | Connected | Disconnecting))
                | (Phase::Disconnected, Some(_))
        );
        lent.place = shelves.keep_place(&lent.settings);
        has_more_events && lent.place.is_some()
    }

    /// Takes note of an open connection's event. Returns whether that was an orphan's, and is dealt with.
    pub fn follow(&self, runtime: &Runtime, key: IdKey, event: &Event<PortError>) -> bool {
        let mut stock = self.0.lock();
        let Some(lent) = stock.lent.get_mut(&key) else { return false };
        let (is_orphan, mut failed) = (lent.place.is_some(), None);
        match event {
            // The other worker may have overtaken us.
            Event::Disconnected if lent.phase == Phase::Open => lent.phase = Phase::Disconnected,
            Event::TimeWaitExit => lent.phase = Phase::TimeWaitOver,
            Event::Rejected(_) | Event::Unreachable | Event::AddressFailed(_) => {
                failed = stock.lent.remove(&key);
            }
            _ => {}
        }
        drop(stock);
        match event {
            _ if !is_orphan => {}
            Event::Disconnected => _ = runtime.disconnect(key),
            _ if failed.is_some() || matches!(event, Event::TimeWaitExit) => runtime.destroy(key),
            _ => {}
        }
        is_orphan
    }

    /// Just before an ID is destroyed.
    pub fn end_loan(&self, runtime: &Runtime, key: IdKey) {
        let lent = self.0.lock().lent.remove(&key);
        let Some(mut lent) = lent.filter(|lent| lent.phase == Phase::TimeWaitOver) else { return };
        if !runtime.with(|state, _| state.manager.disconnect_was_answered(key)) {
            lent.barred.push(lent.peer);
        }
        let mut stock = self.0.lock();
        if lent.barred.len() <= MAX_BARRED && lent.place.is_some() {
            stock.returning.is_empty().then(|| runtime.minder.wake());
            stock.returning.push_back((Instant::now() + GRACE, lent));
        }
    }

    /// Does some of the slow work that is due, and says when there is more.
    pub fn tend(&self) -> Option<Instant> {
        for _ in 0..STEPS_PER_TURN {
            let now = Instant::now();
            if !self.take_back(now) && !self.refill(Some(now)).unwrap_or(false) {
                break;
            }
        }
        let stock = self.0.lock();
        stock
            .returning
            .front()
            .map(|&(due, _)| due)
            .into_iter()
            .chain(stock.shelves.next_refill())
            .min()
    }

    fn take_back(&self, now: Instant) -> bool {
        let mut stock = self.0.lock();
        let is_due = stock.returning.front().is_some_and(|&(due, _)| due <= now);
        let Some((_, mut lent)) = is_due.then(|| stock.returning.pop_front()).flatten() else {
            return false;
        };
        if lent.deposit.is_in_use() && lent.graces < MAX_GRACES {
            lent.graces += 1;
            stock.returning.push_back((now + GRACE, lent));
            return true;
        }
        drop(stock);
        let Lent { deposit, settings, barred, .. } = lent;
        let spare = deposit.reset(&settings.init);
        if let Some(Ok(stocked)) = spare.map(|spare| settings.stock(spare, barred)) {
            let _surplus = { self.0.lock().shelves.put(&settings, stocked, Arrival::Return) };
        }
        true
    }

    /// Makes one, and returns whether one was needed.
    fn refill(&self, due_by: Option<Instant>) -> Result<bool> {
        let order = self.0.lock().shelves.order(due_by);
        let Some((settings, replaced)) = order else { return Ok(false) };
        let how = replaced.map_or(Arrival::Refill, |_| Arrival::Replacement);
        let stocked = settings.make().inspect_err(|cause| {
            tracing::info!("a pool of queue pairs stays short: {cause}");
            self.0.lock().shelves.give_up(&settings);
        })?;
        let _surplus = { self.0.lock().shelves.put(&settings, stocked, how) };
        Ok(true)
    }

    pub fn count(&self) -> usize {
        self.0.lock().shelves.count()
    }

    /// Destroys those that wait, of one device or of all.
    pub fn clear(&self, device: Option<&str>) {
        let is_gone = |it: &Settings| device.is_none_or(|name| it.domain.device().name() == name);
        let mut stock = self.0.lock();
        let returning = std::mem::take(&mut stock.returning).into_iter();
        let (_dropped, kept): (VecDeque<_>, _) = returning.partition(|it| is_gone(&it.1.settings));
        stock.returning = kept;
        let _dropped_too = stock.shelves.remove(is_gone);
        drop(stock);
    }
}

impl Stack {
    /// Fills every [pool](crate::Options::pool) now, on this thread. Left alone, the stack does so
    /// whenever connecting pauses.
    pub fn fill_pools(&self) -> Result<()> {
        while self.runtime().spares.refill(None)? {}
        Ok(())
    }
}
