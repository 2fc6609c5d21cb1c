//! Shared receive queues. A queue pair moves a receive into its own queue when a message needs one.

use ibcm_datapath::backend::Handle;

use super::work_queue::WorkQueue;

pub struct SharedQueue {
    pub domain: Handle,
    /// The IDs of the posted receives.
    pub receives: WorkQueue<u64>,
    pub segments: u32,
    pub queue_pairs: usize,
}
