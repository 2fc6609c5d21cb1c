//! One work queue of a queue pair, for sends or for receives.
//!
//! A request is first validated, which fills in its segments and may fail while the caller still
//! owns the buffers. `push` then stages it, and `doorbell` posts all that is staged.

use std::io;

use ibcm_mad::QpState;

use super::errors::post_error;
use super::sg_list::{Rules, build_sg_list};
use super::{QpControl, Unsubmitted};
use crate::backend::{PartialPost, RequestList, Segment, SendRequest};
use crate::cold::unusual;
use crate::completion::{Posted, QueueId, Slot};
use crate::engine::{Node, Prebuilt, RequestRing, Side, post_indirectly};
use crate::lock_free::Producer;
use crate::{Buffer, Buffers, Error, Frozen, Result};

/// A request that has passed every check, and whose segments are in its node.
pub(crate) struct Validated<T> {
    node: Node<Posted<T>>,
    segment_count: i32,
    pub length: u32,
}

pub(crate) struct WorkQueue<T> {
    pub ring: RequestRing<Posted<T>>,
    pub rules: Rules,
    pub control: QpControl,
}

impl<T> WorkQueue<T> {
    pub fn new(control: QpControl, ring: RequestRing<Posted<T>>, side: Side, max: u32) -> Self {
        Self { ring, rules: Rules::new(control.domain(), side, max), control }
    }

    /// Makes the ring of one side of a queue pair.
    pub fn ring(
        control: &QpControl,
        id: QueueId,
        side: Side,
        depth: u32,
    ) -> RequestRing<Posted<T>> {
        let id = if side == Side::Receive { id.receiving() } else { id };
        RequestRing::new(control.device(), control.handle(), side, depth, id.wr_id(0))
    }

    pub fn depth(&self) -> u32 {
        self.ring.nodes.depth()
    }

    /// How many requests have not been polled.
    #[inline]
    pub fn len(&self) -> u32 {
        self.ring.nodes.len()
    }

    #[inline]
    pub fn room(&self) -> usize {
        (self.depth() - self.len()) as usize
    }

    /// The node for one more request, if one may be staged. The ring shows no room until `refresh`
    /// has seen that the queue pair is ready, so the fast path checks the state and the room in one
    /// test.
    #[inline]
    fn vacancy(&mut self) -> Result<Node<Posted<T>>> {
        self.ring.nodes.vacant().map_or_else(|| self.refresh(), Ok)
    }

    #[cold]
    #[inline(never)]
    fn try_refresh(&mut self) -> Option<Node<Posted<T>>> {
        self.refresh().ok()
    }

    /// Checks the queue pair's state, learns which nodes have been polled, and returns the next
    /// free one.
    #[inline]
    fn refresh(&mut self) -> Result<Node<Posted<T>>> {
        // Some providers take a request that is too early, and report an error all the same.
        let is_send = self.rules.side == Side::Send;
        let earliest = if is_send { QpState::ReadyToSend } else { QpState::Init };
        let highest_state = self.control.highest_state();
        if highest_state < earliest.into() {
            return Err(Error::NotReady { state: highest_state.into() });
        }
        self.ring.nodes.refresh();
        self.ring.nodes.vacant().ok_or_else(|| Error::QueueFull { depth: self.depth() })
    }

    /// Validates the usual request: one buffer of at most `room` bytes, in a queue that has a
    /// place. It takes that buffer, and leaves any other list to [`validate`](Self::validate).
    #[inline(always)]
    pub fn validate_one(
        &mut self,
        buffers: &mut Buffers,
        side: Side,
        room: u64,
    ) -> Option<(Validated<T>, Buffer)> {
        let node = match self.ring.nodes.vacant() {
            Some(node) => node,
            None => {
                unusual();
                self.try_refresh()?
            }
        };
        let buffer = buffers.take_only(|buffer| {
            // Some devices read a length of 0 as 2 GiB.
            let length =
                if side == Side::Receive { buffer.capacity() } else { buffer.len() } as u64;
            buffer.is_of(self.rules.domain) && length != 0 && length <= room
        })?;
        // SAFETY: the node is vacant, and so ours alone.
        let segment = unsafe { &mut (*node.request()).segments[0] };
        *segment = *buffer.segment();
        if side == Side::Receive {
            segment.length = buffer.whole_segment().length;
        }
        Some((Validated { node, segment_count: 1, length: segment.length }, buffer))
    }

    /// Validates a request for `buffers` and then `frozen`, which may hold `room` bytes at most.
    #[inline]
    pub fn validate(
        &mut self,
        buffers: &Buffers,
        frozen: Option<&Frozen>,
        room: u64,
    ) -> Result<Validated<T>> {
        let node = self.vacancy()?;
        // SAFETY: the node is vacant, and so ours alone.
        let segments = unsafe { &mut (*node.request()).segments };
        let (segment_count, length) = build_sg_list(buffers, frozen, &self.rules, room, segments)?;
        Ok(Validated { node, segment_count, length })
    }

    /// Validates a request that moves no bytes.
    pub fn validate_empty(&mut self) -> Result<Validated<T>> {
        Ok(Validated { node: self.vacancy()?, segment_count: 0, length: 0 })
    }

    /// Validates a request for a copy of some bytes, which `store` makes for the node's index.
    #[inline]
    pub fn validate_inline(
        &mut self,
        store: impl FnOnce(usize) -> Segment,
    ) -> Result<Validated<T>> {
        let node = self.vacancy()?;
        let segment = store(node.index() as usize);
        // SAFETY: the node is vacant, and so ours alone.
        unsafe { (*node.request()).segments[0] = segment };
        Ok(Validated { node, segment_count: (segment.length != 0).into(), length: segment.length })
    }

    /// Stages the request that has just been validated. The fields that `build` does not set are as
    /// their last use left them.
    #[inline(always)]
    pub fn push(
        &mut self,
        validated: Validated<T>,
        posted: Posted<T>,
        build: impl FnOnce(&mut SendRequest),
    ) -> &mut SendRequest {
        let Validated { node, segment_count, .. } = validated;
        debug_assert!(self.ring.nodes.vacant() == Some(node));
        // SAFETY: the node was vacant when it was validated, and nothing is staged between the two.
        // Its request stays ours until the doorbell.
        unsafe {
            let Prebuilt { request, .. } = &mut *node.request();
            request.segment_count = segment_count;
            build(request);
            self.ring.nodes.push(node, posted);
            self.ring.assume_staged();
            request
        }
    }

    /// Posts what is staged. What the device refuses stays staged. `after_indirect` is called once
    /// a post through the back end has taken it all.
    #[inline(always)]
    pub fn doorbell(&mut self, after_indirect: impl FnOnce()) -> io::Result<()> {
        let Self { ring, rules, control } = self;
        let indirect = |list: RequestList<'_, SendRequest>| -> Result<(), PartialPost> {
            // SAFETY: as below.
            unsafe { post_indirectly(control.device(), control.handle(), rules.side, list) }?;
            after_indirect();
            Ok(())
        };
        // SAFETY: the requests are validated. Their buffers are of this domain, and stay in the
        // ring until they complete or the queue pair is destroyed.
        unsafe { ring.post(Producer::publish, indirect) }
    }

    /// Hands back at most `count` of what the doorbell left staged, each as `unpack` returns it.
    #[cold]
    pub fn take_back(
        &mut self,
        count: usize,
        cause: io::Error,
        unpack: impl FnMut(Slot<T>) -> Option<(Buffers, T)>,
    ) -> Unsubmitted<T> {
        // SAFETY: the device has not taken a staged request, so no completion leads the consumer to
        // it.
        let newest = || self.ring.has_staged().then(|| unsafe { self.ring.nodes.retract() });
        let slots = std::iter::from_fn(newest).take(count).map(Posted::into_slot);
        let mut requests: Vec<_> = slots.filter_map(unpack).collect();
        requests.reverse();
        Unsubmitted { error: post_error(cause, self.depth()), requests }
    }
}
