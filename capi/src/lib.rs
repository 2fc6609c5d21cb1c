//! `librdmacm.so.1`, as a layer over [`ibcm::cm`], and the verbs of the soft device.
//!
//! rdma-core's manual pages describe each function. Every pointer that a program passes must be
//! null or what that page asks for; this is the promise behind all the `unsafe` here.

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
