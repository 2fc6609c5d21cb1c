//! The client against a scripted SA, on a virtual clock.

mod caching;
mod fixture;
mod moving;
mod queries;
mod stress;
mod waiting;
