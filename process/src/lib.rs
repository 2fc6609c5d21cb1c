//! What a library owes the process that it lives in.

mod threads;

pub use threads::spawn;
