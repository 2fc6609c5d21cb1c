//! What all crates share: one type each for timers, caches, wake-ups and waiting, threads that take
//! no signals, and locks and descriptors that are safe in a child of `fork`.
//!
//! # Modules
//!
//! - `clock`, `timers`, `cache`: time and bookkeeping for the state machines.
//! - `poller`, `parker`, `wakeup`, `locks`: waiting, and waking those who wait.
//! - `threads`, `thread_group`, [`workers`]: starting threads, noticing their panics, and a pool.
//! - `fork`, `descriptors`, `close_on_fork`: what a child of `fork` inherits.
//! - `mapping`: memory that is shared with another process or the kernel.

mod cache;
mod clock;
mod close_on_fork;
mod descriptors;
mod fork;
mod locks;
mod mapping;
mod parker;
mod poller;
mod thread_group;
mod threads;
mod timers;
mod wakeup;
pub mod workers;

pub use cache::Cache;
pub use clock::{Clock, MILLISECOND, Nanos, SECOND, earlier, nanos, uptime};
pub use descriptors::{Private, PrivateRawFd};
pub use fork::{Generation, PerProcess, without_fork};
pub use locks::{Condvar, Futex, Mutex, MutexGuard};
pub use mapping::{Atomic, Mapping, ReadOnlyMapping};
pub use parker::Parker;
pub use poller::{Poller, Ready, Woken};
pub use thread_group::ThreadGroup;
pub use threads::{BlockedSignals, ThreadList, has_only_our_threads, spawn};
pub use timers::{Timer, TimerHeap};
pub use wakeup::{Wakeup, time_until};
