//! The linked lists in which work requests are posted, as `ibv_post_send` takes them.
//!
//! The libibverbs back end passes a list on as a pointer, and the soft device iterates over it.

use std::{io, ptr};

use super::work::{ReceiveRequest, SendRequest};

/// A post that stopped part of the way.
#[derive(Debug)]
pub struct PartialPost {
    /// How many requests, from the first, the device took.
    pub accepted: usize,
    /// Why it refused the next: `ENOMEM` for a full queue, else mostly `EINVAL`.
    pub cause: io::Error,
}

/// A work request.
pub trait Linked {
    /// The next request of its list, or null.
    fn link(&self) -> *const Self;
}

impl Linked for SendRequest {
    fn link(&self) -> *const Self {
        self.next
    }
}

impl Linked for ReceiveRequest {
    fn link(&self) -> *const Self {
        self.next
    }
}

/// The requests of one post, of which there is at least one.
#[derive(Clone, Copy)]
pub struct RequestList<'a, R>(Option<&'a R>);

impl<'a, R: Linked> RequestList<'a, R> {
    /// # Safety
    ///
    /// The links lead to requests that stay as they are for as long as `first`, and end in null.
    #[inline]
    pub unsafe fn new(first: &'a R) -> Self {
        Self(Some(first))
    }

    /// The first request, as a provider takes the list.
    pub fn as_ptr(&self) -> *const R {
        self.0.map_or(ptr::null(), ptr::from_ref)
    }

    /// Says how far a post came, from the request that a provider has named (`bad_wr`). rxe names
    /// none when only its doorbell fails; it has then queued them all.
    #[cold]
    pub fn stopped_at(self, refused: *const R, cause: io::Error) -> PartialPost {
        let accepted = self.take_while(|&request| !ptr::eq(request, refused)).count();
        PartialPost { accepted, cause }
    }
}

impl<'a, R: Linked> Iterator for RequestList<'a, R> {
    type Item = &'a R;

    #[inline]
    fn next(&mut self) -> Option<&'a R> {
        let request = self.0?;
        // SAFETY: `new` was promised that the link is null or valid.
        self.0 = unsafe { request.link().as_ref() };
        Some(request)
    }
}
