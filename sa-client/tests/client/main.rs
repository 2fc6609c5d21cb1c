//! The client against a scripted SA, on a virtual clock.

mod asking;
mod caching;
mod crowd;
mod moving;
mod rig;
mod waiting;
