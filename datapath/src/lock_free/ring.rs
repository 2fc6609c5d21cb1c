//! A ring with one producer and one consumer. Each node has a prebuilt work request, and a value:
//! what that request owns while it is posted. A queue pair fills the nodes, and its completion
//! queue empties them.
//!
//! A value must be visible to the consumer before the post, as its completion may be polled at
//! once. Yet the producer must take it back if the device refuses the request. Ready-made rings
//! cannot take an element back.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;

use crossbeam_utils::CachePadded;

use super::sync::atomic::AtomicPtr;
use super::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use super::sync::{Arc, UnsafeCell};

#[repr(C)]
pub(super) struct Node<R, V> {
    /// Only the producer touches it.
    request: R,
    following: NonNull<Self>,
    /// Its low 32 bits are the node's index.
    id: u64,
    value: UnsafeCell<MaybeUninit<V>>,
}

/// Points to a node. It must not outlive its ring.
pub(crate) struct Cursor<R, V>(NonNull<Node<R, V>>);

impl<R, V> Clone for Cursor<R, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R, V> Copy for Cursor<R, V> {}

impl<R, V> PartialEq for Cursor<R, V> {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<R, V> Cursor<R, V> {
    #[inline(always)]
    fn at(node: *mut Node<R, V>) -> Self {
        // SAFETY: we pass only the addresses of nodes.
        Self(unsafe { NonNull::new_unchecked(node) })
    }

    #[inline(always)]
    pub fn following(self) -> Self {
        // SAFETY: the ring is alive, and this field never changes.
        Self(unsafe { (*self.0.as_ptr()).following })
    }

    #[inline(always)]
    pub fn id(self) -> u64 {
        // SAFETY: as in `following`.
        unsafe { (*self.0.as_ptr()).id }
    }

    #[inline(always)]
    pub fn index(self) -> u32 {
        self.id() as u32
    }

    #[inline(always)]
    pub fn request(self) -> *mut R {
        self.0.as_ptr().cast()
    }

    /// # Safety
    ///
    /// The node is the caller's just now, and the result is used as its state allows.
    #[inline(always)]
    unsafe fn with_value<A>(self, access: impl FnOnce(*mut V) -> A) -> A {
        // SAFETY: the ring is alive.
        unsafe { &(*self.0.as_ptr()).value }.with_mut(|value| access(value.cast()))
    }
}

/// The nodes after `retired`, up to `published`, have values. `retired` itself stays empty, to tell
/// a full ring from an empty one. Its methods are the consumer's, of which there is one.
#[repr(C)]
pub(crate) struct Ring<R, V> {
    pub(super) published: CachePadded<AtomicPtr<Node<R, V>>>,
    pub(super) retired: CachePadded<AtomicPtr<Node<R, V>>>,
    pub(super) nodes: *mut [Node<R, V>],
}

// SAFETY: the two cursors give each node to one end at a time, and values only move.
unsafe impl<R, V: Send> Send for Ring<R, V> {}
// SAFETY: as above.
unsafe impl<R, V: Send> Sync for Ring<R, V> {}

impl<R, V> Ring<R, V> {
    #[inline]
    fn node(&self, index: u32) -> Cursor<R, V> {
        Cursor::at(self.nodes.cast::<Node<R, V>>().wrapping_add(index as usize))
    }

    /// How many steps lead from one index to another.
    #[inline]
    fn distance(&self, from: u32, to: u32) -> u32 {
        if to >= from { to - from } else { to + self.nodes.len() as u32 - from }
    }

    /// The node with the oldest value, if there is one.
    #[inline(always)]
    pub fn oldest(&self) -> Option<Cursor<R, V>> {
        let retired = self.retired.load(Relaxed);
        (retired != self.published.load(Acquire)).then(|| Cursor::at(retired).following())
    }

    /// Whether the node with this index has a value.
    #[inline]
    pub fn holds(&self, index: u32) -> bool {
        let [retired, published] =
            [&self.retired, &self.published].map(|at| Cursor::at(at.load(Acquire)).index());
        (index as usize) < self.nodes.len()
            && (1..=self.distance(retired, published)).contains(&self.distance(retired, index))
    }

    /// Takes the oldest value if `take` does, which reads only the bytes that it needs.
    ///
    /// # Safety
    ///
    /// As for [`pop`](Self::pop). `take` moves the value out if it gives something, and only then.
    #[inline(always)]
    pub unsafe fn pop_if<A>(
        &self,
        oldest: Cursor<R, V>,
        take: impl FnOnce(&V) -> Option<A>,
    ) -> Option<A> {
        // SAFETY: by the caller's promise the node is ours alone, and has a value.
        let taken = unsafe { oldest.with_value(|value| take(&*value)) }?;
        self.retired.store(oldest.0.as_ptr(), Release);
        Some(taken)
    }

    /// Takes the oldest value.
    ///
    /// # Safety
    ///
    /// [`oldest`](Self::oldest) has just given the node, and the producer does not retract it.
    #[inline(always)]
    pub unsafe fn pop(&self, oldest: Cursor<R, V>) -> V {
        // SAFETY: by the caller's promise the node is ours alone, and has a value.
        let value = unsafe { oldest.with_value(|value| value.read()) };
        self.retired.store(oldest.0.as_ptr(), Release);
        value
    }
}

impl<R, V> Drop for Ring<R, V> {
    fn drop(&mut self) {
        while let Some(oldest) = self.oldest() {
            // SAFETY: the producer is gone.
            drop(unsafe { self.pop(oldest) });
        }
        // SAFETY: the nodes came from a box, and no cursor outlives the ring.
        drop(unsafe { Box::from_raw(self.nodes) });
    }
}

/// The end of a ring that adds values.
pub(crate) struct Producer<R, V> {
    newest: Cursor<R, V>,
    /// The nodes after `newest` and before this one are known to be free.
    limit: Cursor<R, V>,
    ring: ManuallyDrop<Arc<Ring<R, V>>>,
}

// SAFETY: its cursors point into the ring that it keeps alive.
unsafe impl<R, V: Send> Send for Producer<R, V> {}
// SAFETY: a shared reference reaches no request and no value.
unsafe impl<R, V: Send> Sync for Producer<R, V> {}

impl<R: Copy, V> Producer<R, V> {
    /// Makes a ring for `depth` values, whose IDs count up from `first_id`. `build` gets each node
    /// once it has its place. There is no room before the first [`refresh`](Self::refresh).
    pub fn new(depth: u32, first_id: u64, blank: R, mut build: impl FnMut(Cursor<R, V>)) -> Self {
        let node = |index: u32| Node {
            request: blank,
            following: NonNull::dangling(),
            id: first_id + u64::from(index),
            value: UnsafeCell::new(MaybeUninit::uninit()),
        };
        let nodes: *mut [Node<R, V>] = Box::into_raw((0..depth + 1).map(node).collect());
        let first = nodes.cast::<Node<R, V>>();
        let (published, retired) = (AtomicPtr::new(first).into(), AtomicPtr::new(first).into());
        let ring = Arc::new(Ring { published, retired, nodes });
        for index in 0..=depth {
            let following = if index == depth { ring.node(0) } else { ring.node(index + 1) };
            // SAFETY: the index is within the box, which nobody else has yet.
            unsafe { (*ring.node(index).0.as_ptr()).following = following.0 };
            build(ring.node(index));
        }
        Self {
            newest: Cursor::at(first),
            limit: Cursor::at(first).following(),
            ring: ManuallyDrop::new(ring),
        }
    }
}

impl<R, V> Producer<R, V> {
    pub fn ring(&self) -> Arc<Ring<R, V>> {
        Arc::clone(&self.ring)
    }

    pub fn depth(&self) -> u32 {
        self.ring.nodes.len() as u32 - 1
    }

    #[inline]
    pub fn len(&self) -> u32 {
        self.ring.distance(Cursor::at(self.ring.retired.load(Acquire)).index(), self.newest.index())
    }

    #[inline(always)]
    pub fn newest(&self) -> Cursor<R, V> {
        self.newest
    }

    /// The node for the next value, if it is known to be free.
    #[inline(always)]
    pub fn vacant(&self) -> Option<Cursor<R, V>> {
        Some(self.newest.following()).filter(|&next| next != self.limit)
    }

    /// Learns which nodes the consumer has emptied.
    #[inline]
    pub fn refresh(&mut self) {
        self.limit = Cursor::at(self.ring.retired.load(Acquire));
    }

    /// Adds a value.
    ///
    /// # Safety
    ///
    /// [`vacant`](Self::vacant) has given the node since the last push.
    #[inline(always)]
    pub unsafe fn push(&mut self, vacant: Cursor<R, V>, value: V) {
        // SAFETY: the node is before `limit`, so the consumer has emptied and left it.
        unsafe { vacant.with_value(|empty| empty.write(value)) };
        self.newest = vacant;
    }

    /// Shows the consumer every value so far.
    #[inline(always)]
    pub fn publish(&self) {
        self.ring.published.store(self.newest.0.as_ptr(), Release);
    }

    /// Takes back the newest value.
    ///
    /// # Safety
    ///
    /// There is one, and the consumer does not pop it meanwhile.
    pub unsafe fn retract(&mut self) -> V {
        let before = self.newest.index().checked_sub(1).unwrap_or(self.depth());
        let newest = std::mem::replace(&mut self.newest, self.ring.node(before));
        self.publish();
        // SAFETY: by the caller's promise the node is ours alone, and has a value.
        unsafe { newest.with_value(|value| value.read()) }
    }
}

/// A ring with no values needs no consumer: its producer frees the nodes itself.
impl<R> Producer<R, ()> {
    /// The oldest node that is not free, if any is not.
    #[inline(always)]
    pub fn oldest(&self) -> Cursor<R, ()> {
        self.limit.following()
    }

    /// Frees the node that [`oldest`](Self::oldest) gave.
    #[inline(always)]
    pub fn retire(&mut self, oldest: Cursor<R, ()>) {
        self.limit = oldest;
    }
}

impl<R, V> Drop for Producer<R, V> {
    #[inline(always)]
    fn drop(&mut self) {
        /// It takes no address of ours, so that our cursors can stay in registers.
        #[inline(never)]
        fn leave<R, V>(ring: Arc<Ring<R, V>>, newest: Cursor<R, V>) {
            // The ring drops only what is published.
            ring.published.store(newest.0.as_ptr(), Release);
        }
        // SAFETY: this is the field's last use.
        leave(unsafe { ManuallyDrop::take(&mut self.ring) }, self.newest);
    }
}
