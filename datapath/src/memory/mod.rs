//! Registered memory: buffers to post, memory that a peer may reach, and a peer's memory.
//!
//! `Memory` is bytes that are not registered yet, and `Region` registers them. A region becomes
//! either a `Pool` of `Buffer`s, each of which has one owner at a time, or an `Exposed`, which a
//! peer may reach at any time. A request carries its buffers as `Buffers`.

mod backing;
mod buffer;
mod buffers;
mod dmabuf;
mod exposed;
mod frozen;
mod pool;
mod region;
mod remote;

pub use backing::Memory;
pub use buffer::{Buffer, Pool};
pub use buffers::{Buffers, IntoBuffers, MAX_SEGMENTS};
pub use dmabuf::{DmabufBuffer, DmabufPool};
pub use exposed::Exposed;
pub use frozen::Frozen;
pub(crate) use region::Region;
pub use remote::Remote;

/// The most bytes in one buffer or request: InfiniBand's longest message.
pub const MAX_MESSAGE: u32 = 1 << 31;
