//! Shared receive queues (SRQs). When a message needs a receive, an RC responder moves one from
//! here into its own queue. A UD queue pair uses the receive in place.

use ibcm_datapath::backend::Handle;

use super::work_queue::WorkQueue;

pub struct SharedQueue {
    pub domain: Handle,
    /// The IDs of the posted receives.
    pub receives: WorkQueue<u64>,
    pub segments: u32,
    pub queue_pairs: usize,
    /// The SRQ limit, and the function to call once when fewer receives than that are left.
    pub limit: Option<(u32, Box<dyn FnOnce() + Send>)>,
}

impl SharedQueue {
    /// Reports the limit if it has been reached. Call it after a queue pair has taken a receive.
    pub fn check_limit(&mut self) {
        let left = self.receives.len();
        if let Some((_, report)) = self.limit.take_if(|(limit, _)| left < *limit as usize) {
            report();
        }
    }
}
