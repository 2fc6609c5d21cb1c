//! The epoll tokens of a host's descriptors. A token holds the kind of descriptor and a port's ID,
//! from which `LocalHost::read` knows what to read.

use std::io;
use std::os::fd::AsFd;

use ibcm_cm_core::PortId;
use ibcm_sys::Poller;
use rustix::event::epoll::EventFlags;

/// A host's tokens are below this one, and its owner may use the others.
pub const FIRST_FREE_TOKEN: u64 = 1 << 20;

/// What a descriptor is for. Ready descriptors are read in the order of their tokens, so that a
/// change of address or port is known before the requests that followed it.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Changes,
    PortEvents(PortId),
    Neighbours,
    ParkedMads,
    Cm(PortId),
    Sa(PortId),
    Frames(PortId),
    Tracer,
}

impl Source {
    pub fn watch(self, poller: &Poller, descriptor: impl AsFd) -> io::Result<()> {
        let token = |kind: u64, PortId(port)| kind << 16 | u64::from(port);
        let token = match self {
            Self::Changes => token(0, PortId(0)),
            // Edge-triggered, because the descriptor of a removed device stays ready for ever.
            Self::PortEvents(port) => {
                return poller.watch(descriptor, token(1, port), EventFlags::IN | EventFlags::ET);
            }
            Self::Neighbours => token(2, PortId(0)),
            Self::ParkedMads => token(3, PortId(0)),
            Self::Cm(port) => return poller.watch_for_callers(descriptor, token(4, port)),
            Self::Sa(port) => token(5, port),
            Self::Frames(port) => token(6, port),
            Self::Tracer => return poller.watch_for_callers(descriptor, token(7, PortId(0))),
        };
        poller.watch(descriptor, token, EventFlags::IN)
    }

    pub fn of(token: u64) -> Self {
        let port = PortId(token as u16);
        match token >> 16 {
            0 => Self::Changes,
            1 => Self::PortEvents(port),
            2 => Self::Neighbours,
            3 => Self::ParkedMads,
            4 => Self::Cm(port),
            5 => Self::Sa(port),
            6 => Self::Frames(port),
            _ => Self::Tracer,
        }
    }
}
