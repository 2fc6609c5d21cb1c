//! InfiniBand mode under a real OpenSM. Each test gets a simulated subnet of its own.

mod addresses;
mod beside_kernel;
mod capture;
mod changes;
mod groups;
mod harness;
mod lookups;
mod neighbours;
mod paths;
