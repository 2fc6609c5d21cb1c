//! Registered memory: ours to post, and ours or a peer's to reach from afar.

mod backing;
mod buffers;
mod exposed;
mod pool;
mod region;
mod remote;

pub use backing::Memory;
pub use buffers::{Buffers, IntoBuffers, MAX_SEGMENTS};
pub use exposed::Exposed;
pub use pool::{Buffer, Pool};
pub(crate) use region::Region;
pub use remote::Remote;

/// The most bytes in one buffer or request: InfiniBand's longest message.
pub const MAX_MESSAGE: u32 = 1 << 31;
