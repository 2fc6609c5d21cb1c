//! Runs the real connection state machine on a bad network: at random among many hosts
//! ([`simulate`]), and in every order between two ([`search`]). Both apply the same checks.

#![forbid(unsafe_code)]

/// Fails a check, with a message that starts with the check's name.
macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}

mod fabric;
mod host;
mod resolver;
mod search;
mod session;
mod simulation;
mod table;

pub use search::{Bounds, Searched, search};
pub use simulation::{Scenario, Tally, simulate};
pub use table::Table;

/// The error says which check broke.
type Checked<T = ()> = Result<T, String>;
