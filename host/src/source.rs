//! What each of a host's descriptors stands for in its poller.

use std::io;
use std::os::fd::AsFd;

use ibcm_cm_core::PortId;
use ibcm_sys::Poller;
use rustix::event::epoll::EventFlags;

/// A host's tokens are below this one, and its owner may use the others.
pub const FIRST_FREE_TOKEN: u64 = 1 << 20;

/// Read them in the order of their tokens: a change bears on the requests that came after it.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Changes,
    Neighbours,
    ParkedMads,
    Cm(PortId),
    Sa(PortId),
    Frames(PortId),
}

impl Source {
    pub fn watch(self, poller: &Poller, descriptor: impl AsFd) -> io::Result<()> {
        let token = |kind: u64, PortId(port)| kind << 16 | u64::from(port);
        let token = match self {
            Self::Changes => token(0, PortId(0)),
            Self::Neighbours => token(1, PortId(0)),
            Self::ParkedMads => token(2, PortId(0)),
            Self::Cm(port) => return poller.watch_for_callers(descriptor, token(3, port)),
            Self::Sa(port) => token(4, port),
            Self::Frames(port) => token(5, port),
        };
        poller.watch(descriptor, token, EventFlags::IN)
    }

    pub fn of(token: u64) -> Self {
        let port = PortId(token as u16);
        match token >> 16 {
            0 => Self::Changes,
            1 => Self::Neighbours,
            2 => Self::ParkedMads,
            3 => Self::Cm(port),
            4 => Self::Sa(port),
            _ => Self::Frames(port),
        }
    }
}
