//! `ibcmctl` as users run it, on soft devices.

mod datagrams;
mod ping;
mod pipe;
mod probe;
mod running;
mod usage;
