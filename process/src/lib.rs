//! What a library owes the process that it lives in: its threads take no signals, and a child of
//! `fork` neither holds its descriptors nor trips over its locks.

mod crew;
mod descriptors;
mod fork;
mod locks;
mod threads;

pub use crew::Crew;
pub use descriptors::{Private, PrivateNumber};
pub use fork::{Generation, PerProcess, without_fork};
pub use locks::{Condvar, Futex, Mutex, MutexGuard};
pub use threads::spawn;
