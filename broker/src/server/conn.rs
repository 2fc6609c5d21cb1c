//! One connection to the broker's socket.

use std::os::fd::OwnedFd;

use rustix::event::epoll::EventFlags;

use crate::Slot;
use crate::socket::Backlog;

pub(super) type ConnKey = u64;

pub(super) struct ClientConn {
    pub socket: OwnedFd,
    pub backlog: Backlog,
    pub pid: u32,
    pub uid: u32,
    pub stage: Stage,
    pub is_throttled: bool,
    pub watched: EventFlags,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    AwaitsPreamble,
    Greeted,
    /// It has asked for the status.
    AwaitsStatus,
    Entered(Slot),
}

/// Why a client is turned away.
pub(super) type Violation = String;
