//! Our lock-free structures under loom's model of memory, in every interleaving with up to three
//! preemptions.

#![expect(dead_code, reason = "the structures are compiled whole, but tested in part")]

#[path = "../src/lock_free/atomic_slab.rs"]
mod atomic_slab;
#[path = "../src/lock_free/combining_lock.rs"]
mod combining_lock;
#[path = "../src/lock_free/ring.rs"]
mod ring;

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

#[test]
fn a_ring_passes_values_in_order_as_it_reuses_slots_and_wraps() {
    model(|| {
        let (mut producer, mut consumer) = ring::ring(2);
        let producing = thread::spawn(move || {
            let mut pushed = 0;
            while pushed < 4 && producer.has_room() {
                producer.push(pushed);
                producer.publish();
                pushed += 1;
            }
            pushed
        });
        // SAFETY: there is one, and nothing is retracted.
        let mut pop = || (!consumer.is_empty()).then(|| unsafe { consumer.pop() }.unwrap());
        let mut popped: Vec<_> = (0..3).filter_map(|_| pop()).collect();
        let pushed = producing.join().unwrap();
        popped.extend(std::iter::from_fn(pop));
        assert!(popped.into_iter().eq(0..pushed));
    });
}

#[test]
fn a_ring_takes_back_its_newest_value_while_an_older_one_is_popped() {
    model(|| {
        let (mut producer, mut consumer) = ring::ring(2);
        let first = consumer.next_sequence();
        let producing = thread::spawn(move || {
            ["posted", "refused"].into_iter().for_each(|value| producer.push(value));
            producer.publish();
            // SAFETY: the consumer pops only the first.
            assert_eq!(unsafe { producer.retract() }, Some("refused"));
        });
        while !consumer.holds(first) {
            thread::yield_now();
        }
        // SAFETY: there is one, and it is not retracted.
        assert_eq!(unsafe { consumer.pop() }, Some("posted"));
        producing.join().unwrap();
        assert!(consumer.is_empty());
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
