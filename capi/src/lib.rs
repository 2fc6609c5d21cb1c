//! `librdmacm.so.1`, as a layer over [`ibcm::cm`].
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
mod library;
mod log;
mod options;
mod queues;
mod resolving;
mod routes;
mod rsockets;
mod transitions;
mod verbs;
mod waiting;
