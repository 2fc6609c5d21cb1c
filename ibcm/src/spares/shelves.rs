//! Queue pairs that wait in INIT, by their settings.

use std::any::{Any, TypeId};
use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ibcm_datapath::PooledQp;
use ibcm_mad::{Gid, QpAttributes};

use crate::minder::Minder;
use crate::{Domain, QueueSizes, Result};

/// A shelf is refilled only after a pause this long, so as not to slow a burst of connects.
const QUIET: Duration = Duration::from_millis(100);
/// How many of those that came back last are looked at for one that a peer may have.
const LOOKED_AT: usize = 16;

/// Gives a queue pair the queues for one type of tag.
pub(crate) type Fit = fn(PooledQp, &Weak<Minder>) -> Result<Box<dyn Any + Send>>;

/// All that a queue pair has been given by the time it is in INIT.
#[derive(Clone)]
pub(crate) struct Settings {
    pub domain: Domain,
    pub sizes: QueueSizes,
    pub with_probes: bool,
    pub init: QpAttributes,
    pub tag: TypeId,
    pub fit: Fit,
    pub minder: Weak<Minder>,
}

impl Settings {
    pub fn make(&self) -> Result<Stocked> {
        self.stock(
            PooledQp::new(&self.domain, &self.sizes, self.with_probes, &self.init)?,
            Vec::new(),
        )
    }

    pub fn stock(&self, spare: PooledQp, barred: Vec<Gid>) -> Result<Stocked> {
        Ok(Stocked { fitted: (self.fit)(spare, &self.minder)?, barred })
    }
}

impl PartialEq for Settings {
    fn eq(&self, other: &Self) -> bool {
        (&self.domain, self.sizes, self.with_probes, self.tag)
            == (&other.domain, other.sizes, other.with_probes, other.tag)
            && (self.init.port, self.init.pkey_index) == (other.init.port, other.init.pkey_index)
    }
}

pub(crate) struct Stocked {
    /// What its settings' `fit` has made.
    pub fitted: Box<dyn Any + Send>,
    /// The peers that may still take it for connected, and would refuse it as stale.
    pub barred: Vec<Gid>,
}

struct Shelf {
    settings: Settings,
    wanted: usize,
    /// Those that came back are at the front, and new ones at the back.
    ready: VecDeque<Stocked>,
    /// How many were passed over, and are to make way for new ones.
    passed_over: usize,
    refill_at: Instant,
    /// Has a clone for each that is on its way back.
    awaited: Place,
}

/// Room on a shelf for a queue pair that is on its way back.
#[derive(Clone, Default)]
pub(super) struct Place(Arc<()>);

/// How a queue pair comes to a shelf.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arrival {
    Refill,
    Replacement,
    Return,
}

#[derive(Default)]
pub(super) struct Shelves(Vec<Shelf>);

impl Shelves {
    fn find(&mut self, settings: &Settings) -> Option<&mut Shelf> {
        self.0.iter_mut().find(|shelf| shelf.settings == *settings)
    }

    /// Also says whether the shelf has only now come to need refilling.
    pub fn take(
        &mut self,
        settings: &Settings,
        wanted: usize,
        peer: Gid,
        now: Instant,
    ) -> (Option<Stocked>, bool) {
        let refill_at = now + QUIET;
        let Some(shelf) = self.find(settings) else {
            let (settings, ready) = (settings.clone(), VecDeque::new());
            let awaited = Place::default();
            self.0.push(Shelf { settings, wanted, ready, passed_over: 0, refill_at, awaited });
            return (None, true);
        };
        let was_full = !shelf.is_short();
        (shelf.wanted, shelf.refill_at) = (shelf.wanted.max(wanted), refill_at);
        let count = shelf.ready.len();
        let mut places = (0..count.min(LOOKED_AT)).chain(count.checked_sub(1));
        let place = places.find(|&place| !shelf.ready[place].barred.contains(&peer));
        shelf.passed_over += usize::from(place.is_none() && !shelf.ready.is_empty());
        (place.and_then(|place| shelf.ready.remove(place)), was_full && shelf.is_short())
    }

    /// A peer chooses how long time-wait is, so only as many may be in it as could come back.
    pub fn keep_place(&mut self, settings: &Settings) -> Option<Place> {
        let shelf = self.find(settings)?;
        let awaited = Arc::strong_count(&shelf.awaited.0) - 1;
        (shelf.ready.len() + awaited < shelf.most()).then(|| shelf.awaited.clone())
    }

    /// Gives back what there is no room for.
    pub fn put(&mut self, settings: &Settings, stocked: Stocked, how: Arrival) -> Option<Stocked> {
        let room = |shelf: &Shelf| if how == Arrival::Refill { shelf.wanted } else { shelf.most() };
        match self.find(settings).filter(|shelf| shelf.ready.len() < room(shelf)) {
            Some(shelf) if how == Arrival::Return => shelf.ready.push_front(stocked),
            Some(shelf) => shelf.ready.push_back(stocked),
            None => return Some(stocked),
        }
        None
    }

    pub fn next_refill(&self) -> Option<Instant> {
        self.0.iter().filter(|shelf| shelf.is_short()).map(|shelf| shelf.refill_at).min()
    }

    /// What to make next for a shelf that is due by `by`, or for any, and what that replaces.
    pub fn order(&mut self, by: Option<Instant>) -> Option<(Settings, Option<Stocked>)> {
        let is_due = |shelf: &Shelf| by.is_none_or(|by| shelf.refill_at <= by);
        let shelf = self.0.iter_mut().find(|shelf| shelf.is_short() && is_due(shelf))?;
        let barred = shelf.ready.iter().position(|it| !it.barred.is_empty());
        let replaced = barred.filter(|_| shelf.passed_over > 0);
        shelf.passed_over = replaced.map_or(0, |_| shelf.passed_over - 1);
        let replaced = replaced.and_then(|place| shelf.ready.remove(place));
        Some((shelf.settings.clone(), replaced))
    }

    /// The device makes no more. The next connection has it try again.
    pub fn give_up(&mut self, settings: &Settings) {
        if let Some(shelf) = self.find(settings) {
            (shelf.wanted, shelf.passed_over) = (shelf.ready.len().min(shelf.wanted), 0);
        }
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|shelf| shelf.ready.len()).sum()
    }

    /// Takes out those of some domains.
    pub fn remove(&mut self, is_gone: impl Fn(&Settings) -> bool) -> Self {
        Self(self.0.extract_if(.., |shelf| is_gone(&shelf.settings)).collect())
    }
}

impl Shelf {
    /// It may have been refilled while they were out, and a return is cheaper than the next refill.
    fn most(&self) -> usize {
        2 * self.wanted
    }

    fn is_short(&self) -> bool {
        self.ready.len() < self.wanted || self.passed_over > 0
    }
}
