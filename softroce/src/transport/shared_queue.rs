//! Shared receive queues. A queue pair moves a receive into its own queue when a message needs one.

use std::io;

use ibcm_datapath::backend::{Handle, PartialPost, ReceiveRequest};
use rustix::io::Errno;

use super::queue_pair::segments;
use super::work_queue::WorkQueue;
use super::{Transport, post_each};

pub struct SharedQueue {
    pub domain: Handle,
    /// The IDs of the posted receives.
    pub receives: WorkQueue<u64>,
    pub segments: u32,
    pub queue_pairs: usize,
}

impl Transport {
    pub fn create_shared(&mut self, domain: Handle, depth: u32, segments: u32) -> Handle {
        let receives = WorkQueue::new(depth, segments, 0);
        Handle(self.shared.insert(SharedQueue { domain, receives, segments, queue_pairs: 0 }))
    }

    pub fn destroy_shared(&mut self, queue: Handle) -> io::Result<()> {
        if self.shared.get(queue.0).ok_or(Errno::INVAL)?.queue_pairs > 0 {
            return Err(Errno::BUSY.into());
        }
        self.shared.remove(queue.0);
        Ok(())
    }

    /// # Safety
    ///
    /// The requests are as the seam's `post_shared_receive` describes them.
    pub unsafe fn post_shared(
        &mut self,
        queue: Handle,
        list: &[ReceiveRequest],
    ) -> Result<(), PartialPost> {
        post_each(self.shared.get_mut(queue.0), list, |queue, request| {
            // SAFETY: the caller's promise.
            let segments = unsafe { segments(request.segments, request.segment_count)? };
            queue.receives.push(request.id, segments, 0).map(drop)
        })
    }
}
