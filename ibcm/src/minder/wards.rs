//! The open connections, by ID, by queue pair and by when each is next to be probed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ibcm_cm_core::id::IdKey;
use ibcm_datapath::{Device, QpControl};
use ibcm_mad::Qpn;

use crate::connection::Life;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
/// A probe goes up to this share of its interval early, to share a wake-up with others.
const SLACK: u32 = 16;

#[derive(Default)]
pub(super) struct Wards {
    by_key: HashMap<IdKey, Ward>,
    by_number: HashMap<(Device, Qpn), IdKey>,
    schedule: BTreeSet<(Instant, IdKey)>,
}

pub(super) struct Ward {
    life: Arc<Life>,
    name: (Device, Qpn),
    /// The interval, and when it next runs out.
    probes: Option<(Duration, Instant)>,
}

impl Wards {
    /// Returns whether it is the first to be due.
    pub fn add(
        &mut self,
        key: IdKey,
        life: Arc<Life>,
        pair: &QpControl,
        every: Option<Duration>,
        now: Instant,
    ) -> bool {
        let every = every.map(|every| every.max(SHORTEST_INTERVAL));
        let probes = every.and_then(|every| Some((every, now.checked_add(every)?)));
        let name = (pair.device().clone(), pair.number());
        self.by_number.insert(name.clone(), key);
        self.by_key.insert(key, Ward { life, name, probes });
        self.schedule.extend(probes.map(|(_, due)| (due, key)));
        self.schedule.first().is_some_and(|&(_, first)| first == key)
    }

    pub fn remove(&mut self, key: IdKey) -> Option<Ward> {
        let ward = self.by_key.remove(&key)?;
        self.by_number.remove(&ward.name);
        ward.probes.map(|(_, due)| self.schedule.remove(&(due, key)));
        Some(ward)
    }

    pub fn device(&self, key: IdKey) -> Option<Device> {
        Some(self.by_key.get(&key)?.name.0.clone())
    }

    pub fn find(&self, device: &Device, qpn: Qpn) -> Option<(IdKey, Arc<Life>)> {
        let key = *self.by_number.get(&(device.clone(), qpn))?;
        Some((key, self.by_key[&key].life.clone()))
    }

    pub fn next_due(&self) -> Option<Instant> {
        Some(self.schedule.first()?.0)
    }

    /// Those to probe now. Each is due again an interval later, unless it has ended.
    pub fn take_due(&mut self, now: Instant) -> Vec<(IdKey, Arc<Life>)> {
        let mut taken = Vec::new();
        while let Some(&(due, key)) = self.schedule.first()
            && let Some(Ward { life, probes: Some((every, next)), .. }) = self.by_key.get_mut(&key)
            && due.saturating_duration_since(now) <= *every / SLACK
        {
            self.schedule.pop_first();
            if life.now().end.is_none() {
                *next = now + *every;
                self.schedule.insert((*next, key));
                taken.push((key, life.clone()));
            }
        }
        taken
    }
}
