//! Runs the real connection state machine on a bad network: at random among many hosts
//! ([`simulate`]), and in every order between two ([`search()`]). Both apply the same checks.
//! - `simulation` and `search` decide what happens next.
//! - `host` wraps a `cm-core` endpoint in the checks, and `resolver` does so for SIDR.
//! - `session` models what an application knows of a connection.
//! - `fabric` has the addresses and packets, and `check` the way in which a check fails.
//! - `table` turns the transitions that the search sees into `docs/states.md`.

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
