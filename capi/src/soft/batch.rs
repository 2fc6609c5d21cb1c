//! Storage for the requests that a program builds call by call, from `ibv_wr_start` to
//! `ibv_wr_complete`. Each queue pair has one `Batch`, which `builders` fills and posts.

use std::ops::Range;

use ibcm_datapath::backend::{Segment, SendRequest, send_flag};

#[derive(Default)]
pub struct Batch {
    requests: Vec<SendRequest>,
    /// Each request's buffers in `segments`.
    lists: Vec<Range<usize>>,
    /// For inline data, an address here is an offset in `inline` until the batch is linked.
    segments: Vec<Segment>,
    inline: Vec<u8>,
    /// The reason why `ibv_wr_complete` must fail, if a call has gone wrong. The other calls cannot
    /// return an error.
    pub fault: Option<&'static str>,
}

// SAFETY: its pointers are followed only during `ibv_wr_complete`, by the thread that made them.
unsafe impl Send for Batch {}

impl Batch {
    pub fn clear(&mut self) {
        self.requests.clear();
        self.lists.clear();
        self.segments.clear();
        self.inline.clear();
        self.fault = None;
    }

    pub fn add(&mut self, request: SendRequest) {
        // The program's inline flag is ignored: the call that sets the data decides whether it is
        // inline.
        self.requests.push(SendRequest { flags: request.flags & !send_flag::INLINE, ..request });
        self.lists.push(0..0);
    }

    pub fn change_last(&mut self, change: impl FnOnce(&mut SendRequest)) {
        match self.requests.last_mut() {
            Some(request) => change(request),
            None => self.fault = Some("data or an address came before any request"),
        }
    }

    pub fn set_buffers(&mut self, buffers: &[Segment]) {
        let start = self.segments.len();
        self.segments.extend(buffers);
        self.change_last(|request| request.flags &= !send_flag::INLINE);
        if let Some(list) = self.lists.last_mut() {
            *list = start..start + buffers.len();
        }
    }

    /// The program may reuse these bytes at once, so they are copied.
    pub fn set_inline<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>) {
        let start = self.inline.len();
        parts.for_each(|part| self.inline.extend(part));
        let length = (self.inline.len() - start) as u32;
        self.set_buffers(&[Segment { address: start as u64, length, local_key: 0 }]);
        self.change_last(|request| request.flags |= send_flag::INLINE);
    }

    /// Points each request at its buffers. Call it last, because adding to the batch can move them.
    pub fn link(&mut self) -> &mut [SendRequest] {
        for (request, list) in self.requests.iter().zip(&self.lists) {
            if request.flags & send_flag::INLINE != 0 {
                self.segments[list.start].address +=
                    self.inline.as_ptr().expose_provenance() as u64;
            }
        }
        for (request, list) in self.requests.iter_mut().zip(&self.lists) {
            (request.segments, request.segment_count) =
                (self.segments[list.clone()].as_ptr(), list.len() as i32);
        }
        &mut self.requests
    }
}
