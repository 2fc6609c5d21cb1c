//! Safe RDMA buffers and queues, over libibverbs or a device in software.
//!
//! Posting moves a [`Buffer`] into its queue, and the [`Completion`] moves it back, so the program
//! never sees bytes that the device is using, and `mem::forget` can only leak. Each object keeps
//! alive what it was made from, so they may be dropped in any order. Posting and polling take no
//! lock of ours and allocate nothing, unless a post fails or a queue pair ends. A buffer can be
//! [split](Buffer::split_off), or [frozen](Frozen) to be in many sends at once. Where every
//! instruction counts, a [`FixedQueuePair`] keeps its buffers in place instead.
//!
//! This example needs an adapter. [`Queues`](crate::Queues) has one that runs on the soft device.
//!
//! ```no_run
//! use ibcm::datapath::{CompletionQueue, Device, Error, QueuePair, QueueSizes};
//!
//! # fn connect(_: ibcm::datapath::QpControl) {}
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

#[doc(inline)]
pub use ibcm_datapath::{
    Access, AddressCache, AddressHandle, AsyncEvent, Attachment, Batch, Bell, Buffer, Buffers,
    Completion, CompletionQueue, Completions, ConnectionEnd, DatagramQueuePair, Deposit,
    Destination, Device, DmabufBuffer, DmabufPool, Domain, Draft, Error, Exposed, FixedQueuePair,
    Frozen, HEADER_ROOM, InUse, IntoBuffers, Keepalive, Kind, Limits, Loan, MAX_MESSAGE,
    MAX_SEGMENTS, Memory, Operation, Pool, PooledQp, Poster, QpControl, QueuePair, QueueSizes,
    ReceiveBatch, Refused, Remote, Result, Sender, SenderRoute, SharedReceiveQueue, Sign, Staged,
    StagedPlain, Unsubmitted, Wake, WcStatus, Window,
};
