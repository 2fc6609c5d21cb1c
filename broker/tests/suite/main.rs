//! The broker's protocol, and real endpoints behind a real router on a virtual clock.

mod deaths;
mod fixtures;
mod protocol;
mod routing;
mod world;
