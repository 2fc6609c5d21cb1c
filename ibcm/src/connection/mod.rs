//! Reliable connections, and the three kinds of queues that they can have.

mod blocking;
mod control;
pub(crate) mod copying;
mod handshake;
mod messages;
mod open;
mod posting;
mod queues;
mod shared;

pub(crate) use control::Control;
pub(crate) use handshake::Handshake;
pub use messages::Messages;
pub use open::Connection;
pub use queues::Queues;
pub(crate) use shared::{BlockingProtocol, Protocol, Shared, UNREAD_BYTES, View};
