//! Safe RDMA buffers and queues, over libibverbs or a device in software.
//!
//! Posting moves a [`Buffer`] into its queue, and the [`Completion`] moves it back, so the program
//! never sees bytes that the device is using, and `mem::forget` can only leak. Each object keeps
//! alive what it was made from, so they may be dropped in any order. Posting and polling take no
//! lock of ours and allocate nothing, unless a post fails or a queue pair ends. Where every
//! instruction counts, a [`FixedQueuePair`] keeps its buffers in place instead.
//!
//! ```no_run
//! use ibcm_datapath::{CompletionQueue, Device, Error, QueuePair, QueueSizes};
//!
//! # fn connect(_: ibcm_datapath::QpControl) {}
//! # fn main() -> Result<(), Error> {
//! let device = Device::open_verbs("mlx5_0")?;
//! let domain = device.create_domain()?;
//! let pool = domain.pool(16, 4096)?;
//! let sizes = QueueSizes::default();
//! let mut completions = CompletionQueue::new(&device, sizes.completions())?;
//! let mut queue_pair = QueuePair::new(&domain, &mut completions, &sizes)?;
//! connect(queue_pair.control()); // a connection manager's job
//!
//! queue_pair.post_recv(pool.take()?, "answer")?;
//! let mut question = pool.take()?;
//! question.fill_from(b"hello")?;
//! let mut batch = queue_pair.batch();
//! batch.send(question, "question")?.immediate(7);
//! batch.submit()?;
//!
//! completions.wait(None)?;
//! for done in completions.poll() {
//!     println!("{}: {:?}, {} bytes", done.tag, done.status, done.length);
//! }
//! # Ok(())
//! # }
//! ```

mod address;
mod completion;
mod device;
mod error;
mod inherited;
mod lending;
mod lock_free;
mod memory;
mod owned;
mod queue_pair;
// These two are for ibcm's own crates, and may change.
#[doc(hidden)]
pub mod seam;
#[cfg(test)]
mod tests;
#[doc(hidden)]
pub mod verbs;

#[cfg(doctest)]
#[doc = include_str!("misuse.md")]
struct Misuse;

pub use address::{AddressCache, AddressHandle, Destination};
pub use completion::{
    Bell, Completion, CompletionQueue, Completions, Failure, HEADER_ROOM, Kind, Sender,
    SenderRoute, Sign, Wake,
};
pub use device::{Device, Domain};
pub use error::{Error, Result};
pub use ibcm_mad::Access;
pub use lending::{Loan, Window};
pub use memory::{
    Buffer, Buffers, Exposed, IntoBuffers, MAX_MESSAGE, MAX_SEGMENTS, Memory, Pool, Remote,
};
pub use queue_pair::{
    Attachment, Batch, DatagramQueuePair, Deposit, Draft, FixedQueuePair, InUse, Operation, Poster,
    QpControl, QueuePair, QueueSizes, ReceiveBatch, Refused, Sentry, SharedReceiveQueue, Spare,
    Staged, StagedPlain, Unsubmitted,
};
pub use seam::{Incident, Limits};
