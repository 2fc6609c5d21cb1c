//! How requests end: completions, the queue that yields them, and the bell that announces them.

mod bell;
mod outcome;
mod queue;
pub(crate) mod route;

pub use bell::{Bell, Wake};
pub use outcome::{Completion, Failure, Kind};
pub use queue::{CompletionQueue, Completions};
