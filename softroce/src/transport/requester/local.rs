//! Binds and local invalidations, which keep their place in the send queue but send no packet. This
//! module also completes the requests at the front of the queue.
//!
//! A local request is carried out once, after every earlier request has been sent. It completes
//! after every earlier request has completed.

use ibcm_datapath::backend::{send_flag, status};

use super::Requester;
use crate::transport::endpoint::{Context, Failed};
use crate::transport::send_work::Task;

impl Requester {
    /// Whether a local request has been posted since `issue` last ran. Such a request needs no room
    /// in the peer's window.
    pub fn has_local_work(&self) -> bool {
        self.flow.local_posted
    }

    /// Advances `issued` past the requests that have been sent in full, and carries out the local
    /// requests that it reaches.
    pub(super) fn issue(&mut self, context: &Context) -> Result<(), Failed> {
        self.flow.local_posted = false;
        while let Some((work, _)) = self.queue.get(self.flow.issued) {
            let (memory, accessor) = (context.memory, context.endpoint.accessor);
            let outcome = match &work.task {
                Task::Packets(_) if work.sequences.end <= self.flow.sent => Ok(()),
                Task::Packets(_) => break,
                _ if work.has(send_flag::FENCE) && !self.reads.is_empty() => break,
                Task::Bind(bind) => memory.bind(accessor, bind).or(Err(status::WINDOW_BIND)),
                Task::Invalidate(key) => {
                    memory.invalidate(accessor, *key).or(Err(status::LOCAL_OPERATION))
                }
            };
            match outcome {
                Ok(()) => self.flow.issued += 1,
                // Completions come in order, so a bad request fails once it is the oldest.
                Err(_) if self.flow.issued > 0 => break,
                Err(status) => {
                    context.endpoint.sends.fail(work.id, status);
                    self.queue.pop();
                    return Err(Failed);
                }
            }
            self.retire(context);
        }
        Ok(())
    }

    /// Completes the requests at the front of the queue that are issued and acknowledged.
    pub(super) fn retire(&mut self, context: &Context) {
        while let Some((work, _)) = self.queue.get(0)
            && self.flow.issued > 0
            && work.sequences.end <= self.flow.unacked
        {
            if work.has(send_flag::SIGNALLED) {
                context.endpoint.sends.complete(work.success(), false);
            }
            self.queue.pop();
            self.flow.issued -= 1;
        }
    }
}
