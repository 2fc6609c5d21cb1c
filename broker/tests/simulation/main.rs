//! Real endpoints behind a real router, on a virtual clock.

mod deaths;
#[path = "../fixtures/mod.rs"]
mod fixtures;
mod routing;
mod world;
