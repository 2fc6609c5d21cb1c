//! Queue pairs: reliable connected ones, and those for datagrams.

mod attachment;
mod combiner;
mod connected;
mod control;
mod datagram;
mod errors;
mod fixed;
mod groups;
mod keepalive;
mod loans;
mod operation;
mod pooled;
mod poster;
mod receive;
mod send;
mod send_queue;
mod sg_list;
mod shared_receives;
mod sizes;
mod transition;
mod windows;
mod work_queue;

pub use attachment::Attachment;
pub use connected::QueuePair;
pub use control::QpControl;
pub use datagram::DatagramQueuePair;
pub use errors::{Refused, Unsubmitted};
pub use fixed::{Draft, FixedQueuePair};
pub use keepalive::Keepalive;
pub use operation::Operation;
pub use pooled::{Deposit, InUse, PooledQp};
pub use poster::Poster;
pub use receive::ReceiveBatch;
pub use send::{Batch, Staged, StagedPlain};
pub use shared_receives::SharedReceiveQueue;
pub use sizes::QueueSizes;
