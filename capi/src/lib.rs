//! `librdmacm.so.1`, as a layer over [`ibcm::cm`], and the verbs of the soft device.
//!
//! rdma-core's manual pages describe each function. Every pointer that a program passes must be
//! null or what that page asks for. The `SAFETY` comments call this "the program's promise".
//!
//! - Every call: `entry` exports it, `calls` runs it on an ID, and `error` and `log` report it.
//! - The process: `library` holds its stack, `devices` its device contexts, and `verbs` the
//!   functions of libibverbs. `last_thread` ends it after a `pthread_exit` from `main`.
//! - IDs: `identifier`, `resolving`, `routes`, `handshake`, `options`, `groups` and `endpoints`.
//! - Queue pairs: `queues` creates them, and `transitions` changes their state.
//! - Events: `channel`, `ready`, `waiting`, `convert`, `event` and `user_events`.
//! - C structures and addresses: `abi`, `addresses` and `addrinfo`.
//! - The soft device: `soft` has its verbs. `loopback`, `socket_names` and `peer_watch` make the
//!   devices of several processes behave as one host.
//! - `rsockets` has stubs, so that programs which use rsockets still load.

#[macro_use]
mod entry;

mod abi;
mod addresses;
mod addrinfo;
mod calls;
mod channel;
mod convert;
mod devices;
mod endpoints;
mod error;
mod event;
mod groups;
mod handshake;
mod identifier;
mod last_thread;
mod library;
mod log;
mod loopback;
mod options;
mod peer_watch;
mod queues;
mod ready;
mod resolving;
mod routes;
mod rsockets;
mod socket_names;
mod soft;
mod transitions;
mod user_events;
mod verbs;
mod waiting;
