//! What a library owes the process that it lives in: its threads take no signals, and a child of
//! `fork` neither holds its descriptors nor trips over its locks.

mod cache;
mod clock;
mod close_on_fork;
mod crew;
mod descriptors;
mod fork;
mod locks;
mod threads;
mod timers;
mod wakeup;

pub use cache::Cache;
pub use clock::{Clock, MILLISECOND, Nanos, SECOND, nanos};
pub use crew::Crew;
pub use descriptors::{Private, PrivateNumber};
pub use fork::{Generation, PerProcess, without_fork};
pub use locks::{Condvar, Futex, Mutex, MutexGuard};
pub use threads::spawn;
pub use timers::{Timer, TimerHeap};
pub use wakeup::{Wakeup, time_until};
