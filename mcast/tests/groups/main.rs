//! Groups against a model SA, on a virtual clock.

mod crowd;
mod failover;
mod joining;
mod mgids;
mod recorded;
mod rig;
mod sa;
