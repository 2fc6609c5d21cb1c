//! Tests of the transport and the packet format, with no sockets. `network` is the fixture that
//! most of them use. Tests with real sockets are in the crate's `tests` folder.

mod atomics;
mod datagrams;
mod faults;
mod migration;
mod network;
mod recordings;
mod recovery;
mod shared_queues;
mod transfers;
mod windows;
