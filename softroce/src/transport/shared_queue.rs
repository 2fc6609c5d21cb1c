//! Shared receive queues. A queue pair moves a receive into its own queue when a message needs one.

use ibcm_datapath::backend::Handle;

use super::work_queue::WorkQueue;

pub struct SharedQueue {
    pub domain: Handle,
    /// The IDs of the posted receives.
    pub receives: WorkQueue<u64>,
    pub segments: u32,
    pub queue_pairs: usize,
    /// What to call, once, when fewer receives than this are left.
    pub limit: Option<(u32, Box<dyn FnOnce() + Send>)>,
}

impl SharedQueue {
    /// To be called after a queue pair has taken a receive.
    pub fn check_limit(&mut self) {
        let left = self.receives.len();
        if let Some((_, report)) = self.limit.take_if(|(limit, _)| left < *limit as usize) {
            report();
        }
    }
}
