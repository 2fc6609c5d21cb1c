//! Groups against a model SA, on a virtual clock.

mod failover;
mod fixture;
mod joining;
mod mgids;
mod recorded;
mod sa;
mod stress;
