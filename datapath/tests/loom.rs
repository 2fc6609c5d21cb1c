//! Our lock-free structures under loom's model of memory, in every interleaving with up to three
//! preemptions.

#![expect(dead_code, reason = "the structures are compiled whole, but tested in part")]

#[path = "../src/lock_free/atomic_slab.rs"]
mod atomic_slab;
#[path = "../src/lock_free/combining_lock.rs"]
mod combining_lock;
#[path = "../src/lock_free/ring.rs"]
mod ring;
#[path = "../src/lock_free/share.rs"]
mod share;

mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::{Arc, atomic};
}

use loom::thread;
use sync::Arc;
use sync::atomic::AtomicUsize;
use sync::atomic::Ordering::Relaxed;

fn model(scenario: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(scenario);
}

fn ring<V>() -> (ring::Producer<(), V>, Arc<ring::Ring<(), V>>) {
    let producer = ring::Producer::new(2, 0, (), |_| ());
    let consumer = producer.ring();
    (producer, consumer)
}

fn try_push<V>(producer: &mut ring::Producer<(), V>, value: V) -> bool {
    producer.refresh();
    // SAFETY: the node is vacant.
    producer.vacant().map(|vacant| unsafe { producer.push(vacant, value) }).is_some()
}

#[test]
fn a_ring_passes_values_in_order_as_it_reuses_nodes_and_wraps() {
    model(|| {
        let (mut producer, consumer) = ring();
        let producing = thread::spawn(move || {
            let mut pushed = 0;
            while pushed < 4 && try_push(&mut producer, pushed) {
                producer.publish();
                pushed += 1;
            }
            pushed
        });
        // SAFETY: nothing is retracted.
        let pop = || consumer.oldest().map(|oldest| unsafe { consumer.pop(oldest) });
        let mut popped: Vec<_> = (0..3).filter_map(|_| pop()).collect();
        let pushed = producing.join().unwrap();
        popped.extend(std::iter::from_fn(pop));
        assert!(popped.into_iter().eq(0..pushed));
    });
}

#[test]
fn a_ring_takes_back_its_newest_value_while_an_older_one_is_popped() {
    model(|| {
        let (mut producer, consumer) = ring();
        let producing = thread::spawn(move || {
            assert!(["posted", "refused"].into_iter().all(|value| try_push(&mut producer, value)));
            producer.publish();
            // SAFETY: the consumer pops only the first.
            assert_eq!(unsafe { producer.retract() }, "refused");
        });
        while !consumer.holds(1) {
            thread::yield_now();
        }
        // SAFETY: it is not retracted.
        assert_eq!(unsafe { consumer.pop(consumer.oldest().unwrap()) }, "posted");
        producing.join().unwrap();
        assert!(consumer.oldest().is_none());
    });
}

/// A buffer of three bytes. At its return it is cleared as far as it was written, as a pool does.
struct Bytes {
    cells: [sync::UnsafeCell<u8>; 3],
    written: u32,
    returns: Arc<AtomicUsize>,
}

// SAFETY: loom checks that each cell has one user at a time.
unsafe impl Sync for Bytes {}

impl Bytes {
    fn shared(first: u8) -> (share::Share<Self>, Arc<AtomicUsize>) {
        let (cells, returns) = ([first, 0, 0].map(sync::UnsafeCell::new), Arc::default());
        let written = u32::from(first != 0);
        (share::Share::new(Self { cells, written, returns: Arc::clone(&returns) }), returns)
    }
}

impl share::Written for Bytes {
    fn note_written(&mut self, count: u32) {
        self.written = self.written.max(count);
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        for (cell, index) in self.cells.iter().zip(0..) {
            // SAFETY: loom checks that every other access came before.
            let old = cell.with_mut(|byte| unsafe { byte.replace(0) });
            assert!(old == 0 || index < self.written, "byte {index} would reach the next user");
        }
        self.returns.fetch_add(1, Relaxed);
    }
}

#[test]
fn the_last_part_of_a_split_buffer_returns_it_once_with_all_that_the_parts_wrote() {
    model(|| {
        let (whole, returns) = Bytes::shared(0);
        let writers = [0, 2].map(|index: u32| {
            let part = whole.clone();
            thread::spawn(move || {
                // SAFETY: the byte is this part's alone.
                part.whole().cells[index as usize].with_mut(|byte| unsafe { *byte = 7 });
                part.release(index + 1);
            })
        });
        whole.release(0);
        writers.into_iter().for_each(|writer| writer.join().unwrap());
        assert_eq!(returns.load(Relaxed), 1);
    });
}

#[test]
fn a_frozen_buffer_is_not_cleared_while_a_clone_is_read() {
    model(|| {
        let (frozen, returns) = Bytes::shared(7);
        let readers = [frozen.clone(), frozen].map(|clone| {
            // SAFETY: nobody writes while there is a share.
            thread::spawn(move || clone.whole().cells[0].with(|byte| unsafe { *byte }))
        });
        assert_eq!(readers.map(|reader| reader.join().unwrap()), [7, 7]);
        assert_eq!(returns.load(Relaxed), 1);
    });
}

#[test]
fn of_two_takers_one_gets_the_value_and_neither_gets_its_successor() {
    model(|| {
        let slab = Arc::new(atomic_slab::AtomicSlab::new(1));
        let takers =
            [slab.clone(), slab.clone()].map(|slab| thread::spawn(move || slab.take(0, 1)));
        slab.insert(0, 1, "first");
        let refilled = slab.next_vacant(0).map(|index| slab.insert(index, 2, "second")).is_some();
        let mut all: Vec<_> =
            takers.into_iter().filter_map(|taker| taker.join().unwrap()).collect();
        assert!(!all.contains(&"second"));
        all.extend(slab.take_all());
        assert_eq!(all, ["first", "second"][..1 + usize::from(refilled)]);
        assert_eq!(slab.len(), 0);
    });
}

#[test]
fn no_work_for_a_combining_lock_is_lost_and_no_two_hold_it() {
    model(|| {
        let shared = Arc::new((combining_lock::CombiningLock::new(0), AtomicUsize::new(0)));
        let threads = [true, true, false].map(|has_job| {
            let shared = shared.clone();
            thread::spawn(move || {
                let (lock, jobs) = &*shared;
                let work = |done: &mut usize| *done = jobs.load(Relaxed);
                jobs.fetch_add(has_job.into(), Relaxed);
                if has_job { lock.run_or_delegate(work) } else { lock.try_run(work) }
            })
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        let mut done = None;
        shared.0.try_run(|count| done = Some(*count));
        assert_eq!(done, Some(2));
    });
}
