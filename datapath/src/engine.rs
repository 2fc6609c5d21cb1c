//! The ring of work requests that every queue pair posts through, and the direct calls to a
//! provider's `post_send`, `post_recv` and `poll_cq`.
//!
//! The requests are built and linked once, so a post sets only the fields that differ. A request is
//! *staged* once it is in the ring, and *posted* once the device has it. The *doorbell* is the one
//! call that posts all staged requests. `WorkQueue` and `FixedQueuePair` build on this ring.

use std::ffi::c_int;
use std::{io, ptr};

use ibcm_sys::Generation;

use crate::backend::{
    AtomicTarget, Bind, Handle, PartialPost, PollCq, Post, ReceiveRequest, RequestList, Segment,
    SendRequest, Target, WorkCompletion, opcode, send_flag,
};
use crate::cold::unusual;
use crate::lock_free::{Cursor, Producer};
use crate::{Device, MAX_SEGMENTS, verbs};

/// How many completions one call to the device fetches.
pub(crate) const FETCH: usize = 16;

/// A work request and its scatter-gather list. A receive uses only the start of `request`, which is
/// laid out as `ibv_recv_wr` is.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Prebuilt {
    pub request: SendRequest,
    pub segments: [Segment; MAX_SEGMENTS],
    /// The `bad_wr` of a post that ends in this request. It is null between posts.
    refused: *const SendRequest,
}

impl Prebuilt {
    /// Says how far the post that ended in this request came, from the provider's error code.
    ///
    /// # Safety
    ///
    /// The post has returned, and the request is the caller's.
    #[cold]
    #[inline(never)]
    unsafe fn explain(
        this: *mut Self,
        list: RequestList<'_, SendRequest>,
        code: c_int,
    ) -> PartialPost {
        // SAFETY: by the caller's promise.
        let refused = unsafe { (&raw mut (*this).refused).replace(ptr::null()) };
        list.stopped_at(refused, verbs::cause(code))
    }
}

/// A node of a ring of requests.
pub(crate) type Node<V> = Cursor<Prebuilt, V>;

/// A signalled send of no bytes.
pub(crate) fn blank_request() -> SendRequest {
    SendRequest {
        id: 0,
        next: ptr::null(),
        segments: ptr::NonNull::dangling().as_ptr(),
        segment_count: 0,
        opcode: opcode::SEND,
        flags: send_flag::SIGNALLED,
        immediate_or_key: 0,
        target: Target { atomic: AtomicTarget::default() },
        remote_srq: 0,
        bind: Bind::default(),
    }
}

/// Which queue of a queue pair.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Send,
    Receive,
}

/// A provider's function, and the object that it is called on.
#[derive(Clone, Copy)]
struct Direct<F> {
    verb: Option<F>,
    object: Handle,
    /// The process that may call `verb`, or none if there is no `verb`. Any other process goes
    /// through the back end, which refuses a child of `fork`. One comparison thus covers both
    /// cases.
    process: Generation,
}

impl<F: Copy> Direct<F> {
    fn new(verb: Option<F>, object: Handle) -> Self {
        Self { verb, object, process: verb.map_or(Generation::ANY, |_| Generation::current()) }
    }

    #[inline(always)]
    fn verb(&self) -> Option<F> {
        // SAFETY: with no function, the process is one that is never current.
        self.process.is_current().then(|| unsafe { self.verb.unwrap_unchecked() })
    }
}

/// The requests of one queue, each of which owns a `V` while it is staged or posted.
pub(crate) struct RequestRing<V> {
    pub nodes: Producer<Prebuilt, V>,
    /// The newest request that the device has. Those after it are staged.
    posted: Node<V>,
    direct: Direct<Post<SendRequest>>,
}

// SAFETY: `posted` points into the ring that `nodes` keeps alive, and any thread may post.
unsafe impl<V: Send> Send for RequestRing<V> {}
// SAFETY: a shared reference reaches no request and no value.
unsafe impl<V: Send> Sync for RequestRing<V> {}

impl<V> RequestRing<V> {
    /// Makes `depth + 1` signalled sends of no bytes, with IDs from `first_id` on.
    pub fn new(device: &Device, queue_pair: Handle, side: Side, depth: u32, first_id: u64) -> Self {
        let blank = Prebuilt {
            request: blank_request(),
            segments: Default::default(),
            refused: ptr::null(),
        };
        let nodes = Producer::new(depth, first_id, blank, |node| {
            let own = node.request();
            // SAFETY: the node is new, and stays where it is.
            unsafe {
                (*own).request.id = node.id();
                (*own).request.next = node.following().request().cast();
                (*own).request.segments = (&raw const (*own).segments).cast();
            }
        });
        let verb = device.backend().direct_verbs().map(|verbs| match side {
            Side::Send => verbs.post_send,
            // SAFETY: the two differ only in what their pointers lead to, and we pass receives.
            Side::Receive => unsafe {
                std::mem::transmute::<Post<ReceiveRequest>, Post<SendRequest>>(verbs.post_receive)
            },
        });
        Self { posted: nodes.newest(), nodes, direct: Direct::new(verb, queue_pair) }
    }

    /// Sends every later post through the back end, which must note the new key of a window that is
    /// bound.
    pub fn stop_direct_posts(&mut self) {
        self.direct.process = Generation::ANY;
    }

    #[inline(always)]
    pub fn has_staged(&self) -> bool {
        self.posted != self.nodes.newest()
    }

    /// Tells the compiler that a request is staged, so that `post` need not check.
    ///
    /// # Safety
    ///
    /// A request has been staged since the last post.
    #[inline(always)]
    pub unsafe fn assume_staged(&self) {
        // SAFETY: by the caller's promise.
        unsafe { std::hint::assert_unchecked(self.has_staged()) }
    }

    /// The newest request that the device has had.
    #[inline(always)]
    pub fn posted(&self) -> Node<V> {
        self.posted
    }

    /// The requests that the device has not taken, oldest first.
    pub fn staged(&self) -> impl Iterator<Item = Node<V>> {
        let next = |node: &Node<V>| (*node != self.nodes.newest()).then(|| node.following());
        std::iter::successors(next(&self.posted), next)
    }

    /// Counts what is staged as posted, so that it is never posted.
    #[inline(always)]
    pub fn skip_staged(&mut self) {
        self.posted = self.nodes.newest();
    }

    /// Posts what is staged with one doorbell. What the device refuses stays staged. If anything is
    /// staged, `prepare` is called first. A device that is not called directly gets the list
    /// through `indirect`.
    ///
    /// # Safety
    ///
    /// What is staged is whole, and its memory is the device's until it completes.
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        prepare: impl FnOnce(&Producer<Prebuilt, V>),
        indirect: impl FnOnce(RequestList<'_, SendRequest>) -> Result<(), PartialPost>,
    ) -> io::Result<()> {
        let (before, last) = (self.posted, self.nodes.newest());
        if before == last {
            return Ok(());
        }
        prepare(&self.nodes);
        // SAFETY: staged requests are ours alone, and the device reads them during the call only.
        let outcome = unsafe {
            let link = &raw mut (*last.request()).request.next;
            link.write(ptr::null());
            let list = RequestList::new(&(*before.following().request()).request);
            let refused = &raw mut (*last.request()).refused;
            let outcome = match self.direct.verb() {
                Some(verb) => match verb(self.direct.object.pointer(), list.as_ptr(), refused) {
                    0 => Ok(()),
                    code => Err(Prebuilt::explain(last.request(), list, code)),
                },
                None => {
                    unusual();
                    indirect(list)
                }
            };
            link.write(last.following().request().cast());
            outcome
        };
        self.posted = last;
        outcome.map_err(|PartialPost { accepted, cause }| {
            self.posted = (0..accepted).fold(before, |node, _| node.following());
            cause
        })
    }
}

/// Posts a ring's list through the back end.
///
/// # Safety
///
/// As for [`Backend::post_send`](crate::backend::Backend::post_send).
#[inline(never)]
pub(crate) unsafe fn post_indirectly(
    device: &Device,
    queue_pair: Handle,
    side: Side,
    list: RequestList<'_, SendRequest>,
) -> Result<(), PartialPost> {
    // SAFETY: the caller's promise is the same, and a receive is the start of a send.
    unsafe {
        match side {
            Side::Send => device.backend().post_send(queue_pair, list),
            Side::Receive => {
                device.backend().post_receive(queue_pair, RequestList::new(&*list.as_ptr().cast()))
            }
        }
    }
}

/// Polls a completion queue by its provider's own function.
#[derive(Clone, Copy)]
pub(crate) struct DirectPoll(Direct<PollCq>);

impl DirectPoll {
    pub fn new(device: &Device, queue: Handle) -> Self {
        Self(Direct::new(device.backend().direct_verbs().map(|verbs| verbs.poll), queue))
    }

    /// Returns the number of completions that it has filled in, a negative number for a failure, or
    /// `None` if the back end must be asked instead.
    ///
    /// # Safety
    ///
    /// The completion queue is alive.
    #[inline(always)]
    pub unsafe fn poll(&self, into: &mut [WorkCompletion; FETCH]) -> Option<c_int> {
        // SAFETY: by the caller's promise, and `into` has this much room.
        Some(unsafe { self.0.verb()?(self.0.object.pointer(), FETCH as c_int, into.as_mut_ptr()) })
    }
}
