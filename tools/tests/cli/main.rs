//! `ibcmctl` as users run it, on soft devices.

mod ping;
mod pipe;
mod running;
mod usage;
