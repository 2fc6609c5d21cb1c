//! Runs the real connection state machine on a bad network: at random among many hosts
//! ([`simulate`]), and in every order between two ([`search()`]). Both apply the same checks.

#![forbid(unsafe_code)]

#[macro_use]
mod check;
mod fabric;
mod host;
mod resolver;
mod search;
mod session;
mod simulation;
mod table;

pub use search::{Bounds, SearchResult, search};
pub use simulation::{Scenario, Totals, simulate};
pub use table::Table;
