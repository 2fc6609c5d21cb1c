//! Reliable connections, and the three kinds of queues that they can have.
//!
//! A `Handshake` is an ID on its way to a connection. It becomes a `Control`, which together with
//! some queues is a `Connection` (in `open`). The queues are `Messages`, for the calls that copy
//! (`blocking`), or `Queues`, for the program's own buffers (`posting`), or the program holds them
//! itself. `shared` and `copying` also serve the byte stream and the async types.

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
