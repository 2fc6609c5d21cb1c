//! The manager's tables of IDs and of channels, and the keys that name their entries.
//!
//! No key is used twice, so a late answer or a stale handle cannot reach a newer ID.

/// Names an ID. No two ever have the same key.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct IdKey(pub(crate) u64);

impl IdKey {
    pub(crate) fn slot(self) -> u32 {
        self.0 as u32
    }
}

impl From<u64> for IdKey {
    /// Makes a key for a caller that uses a host without a manager, and numbers its IDs itself.
    fn from(number: u64) -> Self {
        Self(number)
    }
}

/// Names an event channel. No two ever have the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChannelKey(pub(crate) u64);

/// A slab whose keys are never used twice: the low half is a slot, and the high half counts its
/// uses.
pub(crate) struct Table<T> {
    /// Each slot's latest key, and its value. Values are boxed, so that a burst's memory is freed.
    slots: Vec<(u64, Option<Box<T>>)>,
    free: Vec<u64>,
}

const ONE_USE: u64 = 1 << 32;

fn slot(key: u64) -> usize {
    key as u32 as usize
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T> Table<T> {
    pub fn insert(&mut self, value: Box<T>) -> u64 {
        let key = self.free.pop().unwrap_or(self.slots.len() as u64);
        match self.slots.get_mut(slot(key)) {
            Some(reused) => *reused = (key, Some(value)),
            None => self.slots.push((key, Some(value))),
        }
        key
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<&T> {
        self.slots.get(slot(key)).filter(|(own, _)| *own == key)?.1.as_deref()
    }

    #[inline]
    pub fn get_mut(&mut self, key: u64) -> Option<&mut T> {
        self.slots.get_mut(slot(key)).filter(|(own, _)| *own == key)?.1.as_deref_mut()
    }

    /// The key of a slot's latest entry.
    #[inline]
    pub fn key_at(&self, slot: u32) -> Option<u64> {
        Some(self.slots.get(slot as usize)?.0)
    }

    pub fn remove(&mut self, key: u64) -> Option<Box<T>> {
        let value = self.slots.get_mut(slot(key)).filter(|(own, _)| *own == key)?.1.take()?;
        // A slot whose count has run out is retired.
        self.free.extend(key.checked_add(ONE_USE));
        Some(value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.slots.iter().filter_map(|(key, value)| Some((*key, value.as_deref()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_is_used_again_but_never_a_key() {
        let mut table = Table::default();
        let first = table.insert(Box::new('a'));
        assert_eq!(table.remove(first), Some(Box::new('a')));
        let second = table.insert(Box::new('b'));
        assert_eq!((slot(second), table.get(first), table.get(second)), (0, None, Some(&'b')));
        assert_eq!(table.remove(first), None);

        let last = !0 << 32;
        table.slots[0].0 = last;
        table.remove(last).unwrap();
        assert_eq!(slot(table.insert(Box::new('c'))), 1);
    }
}
