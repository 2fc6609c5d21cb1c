//! The slots that own what is posted: filled by a queue pair, emptied by its completion queue.
//!
//! A slot must be visible before the doorbell, as its completion may be polled at once, and yet be
//! taken back if the device refuses it. Ready-made rings cannot take an element back.

use crossbeam_utils::CachePadded;

use super::sync::atomic::AtomicU32;
use super::sync::atomic::Ordering::{Acquire, Release};
use super::sync::{Arc, UnsafeCell};

/// Just below the wrap, so that all but the shortest runs cross it.
const FIRST_SEQUENCE: u32 = u32::MAX - 2;

/// Owns the values that are left when both ends are gone.
pub(crate) struct Ring<V> {
    /// A power of two of them, so that sequence numbers may wrap.
    slots: Box<[UnsafeCell<Option<V>>]>,
    published: CachePadded<AtomicU32>,
    retired: CachePadded<AtomicU32>,
}

// SAFETY: the counters give each slot to one end at a time, and values only move.
unsafe impl<V: Send> Sync for Ring<V> {}

impl<V> Ring<V> {
    #[inline]
    fn slot(&self, sequence: u32) -> &UnsafeCell<Option<V>> {
        &self.slots[sequence as usize & (self.slots.len() - 1)]
    }
}

pub(crate) fn ring<V>(depth: u32) -> (Producer<V>, Consumer<V>) {
    let ring = Arc::new(Ring {
        slots: (0..depth.next_power_of_two()).map(|_| UnsafeCell::new(None)).collect(),
        published: AtomicU32::new(FIRST_SEQUENCE).into(),
        retired: AtomicU32::new(FIRST_SEQUENCE).into(),
    });
    let (next, limit) = (FIRST_SEQUENCE, FIRST_SEQUENCE.wrapping_add(depth));
    (Producer { ring: ring.clone(), depth, next, limit }, Consumer { ring, next })
}

pub(crate) struct Producer<V> {
    ring: Arc<Ring<V>>,
    depth: u32,
    next: u32,
    /// Slots before this one are known to be free.
    limit: u32,
}

impl<V> Producer<V> {
    pub fn ring(&self) -> Arc<Ring<V>> {
        self.ring.clone()
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// The sequence number that the next value gets.
    pub fn next_sequence(&self) -> u32 {
        self.next
    }

    pub fn len(&self) -> u32 {
        self.next.wrapping_sub(self.ring.retired.load(Acquire))
    }

    #[inline]
    pub fn has_room(&mut self) -> bool {
        if self.next == self.limit {
            self.limit = self.ring.retired.load(Acquire).wrapping_add(self.depth);
        }
        self.next != self.limit
    }

    /// Adds a value, once `has_room` has said yes.
    #[inline]
    pub fn push(&mut self, value: V) {
        assert!(self.next != self.limit, "a push follows `has_room`");
        // SAFETY: the slot is before `limit`, so the consumer has emptied and left it.
        self.ring.slot(self.next).with_mut(|slot| unsafe { slot.write(Some(value)) });
        self.next = self.next.wrapping_add(1);
    }

    /// Shows the consumer every value so far.
    #[inline]
    pub fn publish(&mut self) {
        self.ring.published.store(self.next, Release);
    }

    /// Takes back the newest value.
    ///
    /// # Safety
    ///
    /// There is one, and the consumer does not pop it meanwhile.
    pub unsafe fn retract(&mut self) -> Option<V> {
        self.next = self.next.wrapping_sub(1);
        self.publish();
        // SAFETY: by the caller's promise the slot is ours alone.
        self.ring.slot(self.next).with_mut(|slot| unsafe { (*slot).take() })
    }
}

pub(crate) struct Consumer<V> {
    ring: Arc<Ring<V>>,
    next: u32,
}

impl<V> Consumer<V> {
    /// The sequence number of the oldest value.
    pub fn next_sequence(&self) -> u32 {
        self.next
    }

    /// Whether the value with this sequence number is published and not yet popped.
    #[inline]
    pub fn holds(&self, sequence: u32) -> bool {
        sequence.wrapping_sub(self.next) < self.ring.published.load(Acquire).wrapping_sub(self.next)
    }

    pub fn is_empty(&self) -> bool {
        !self.holds(self.next)
    }

    /// Looks at the oldest value.
    ///
    /// # Safety
    ///
    /// As for [`pop`](Self::pop).
    #[inline]
    pub unsafe fn peek<R>(&mut self, look: impl FnOnce(&mut V) -> Option<R>) -> Option<R> {
        // SAFETY: by the caller's promise the slot is ours alone.
        self.ring.slot(self.next).with_mut(|slot| unsafe { (*slot).as_mut() }.and_then(look))
    }

    /// Takes the oldest value.
    ///
    /// # Safety
    ///
    /// `holds` has shown that there is one, and the producer does not retract it.
    #[inline]
    pub unsafe fn pop(&mut self) -> Option<V> {
        // SAFETY: by the caller's promise the slot is ours alone.
        let value = self.ring.slot(self.next).with_mut(|slot| unsafe { (*slot).take() });
        self.next = self.next.wrapping_add(1);
        self.ring.retired.store(self.next, Release);
        value
    }
}
