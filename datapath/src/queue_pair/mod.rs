//! Queue pairs: making them, changing their state, and posting to them.
//!
//! - `control` owns the device's queue pair and changes its state; `transition` explains a refusal.
//!   `template` and `pooled` make queue pairs.
//! - `connected`, `datagram` and `fixed` are the three kinds that a program posts to. `poster` and
//!   `combiner` let threads share one, and `shared_receives` is the SRQ.
//! - `send`, `receive`, `loans` and `windows` are the calls of a batch. They stage requests in a
//!   `work_queue`, the send side through `send_queue`.
//! - `attachment`, `ece` and `keepalive` add multicast, vendor options and probes to `QpControl`.

mod attachment;
mod combiner;
mod connected;
mod control;
mod datagram;
mod draft;
mod ece;
mod errors;
mod fixed;
mod groups;
mod inline;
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
mod staged;
mod template;
mod transition;
mod windows;
mod work_queue;

pub use attachment::Attachment;
pub use connected::QueuePair;
pub use control::QpControl;
pub use datagram::DatagramQueuePair;
pub use draft::Draft;
pub use errors::{Refused, Unsubmitted};
pub use fixed::FixedQueuePair;
pub use keepalive::Keepalive;
pub use operation::Operation;
pub use pooled::{Deposit, InUse, PooledQp};
pub use poster::Poster;
pub use receive::ReceiveBatch;
pub use send::Batch;
pub use shared_receives::SharedReceiveQueue;
pub use sizes::QueueSizes;
pub use staged::{Staged, StagedPlain};
pub use template::{QpTemplate, UnlinkedQp};
