//! `ibcmctl` as users run it, on soft devices.

mod bench;
mod capture;
mod daemon;
mod datagrams;
mod decode;
mod doctor;
mod networks;
mod ping;
mod pipe;
mod probe;
mod replay;
mod run;
mod running;
mod selftest;
mod status;
mod two_captures;
mod usage;
