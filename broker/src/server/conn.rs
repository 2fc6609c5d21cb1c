//! The state of one connection to the broker's socket, which `serving` drives. A connection belongs
//! to a client only after `Enter`; one that asks for the status never does.

use std::collections::VecDeque;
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
    /// Packets that wait for a listing of queue pairs (see `owners`): the MAD that needs it, and
    /// all after that. Each has the number of listings that had begun when it arrived.
    pub held: VecDeque<(u64, Vec<u8>)>,
}

impl ClientConn {
    /// Whether the server has stopped reading this connection for the time being.
    pub fn is_paused(&self) -> bool {
        const MAX_HELD: usize = 256;
        self.is_throttled || self.held.len() >= MAX_HELD
    }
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
