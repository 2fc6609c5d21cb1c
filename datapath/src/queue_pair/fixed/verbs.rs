//! The provider's own functions to post and poll, or adapters for a device that has none.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::{ptr, slice};

use rustix::io::Errno;

use crate::backend::{Handle, SendRequest, WorkCompletion};
use crate::verbs::abi;
use crate::{Bell, Device, QpControl};

pub(super) struct Verbs {
    post: abi::Post<SendRequest>,
    queue_pair: *mut c_void,
    poll: abi::PollCq,
    completions: *mut c_void,
    /// What the adapters get in place of the queue pair and the completion queue.
    _parts: Arc<Parts>,
}

struct Parts {
    device: Device,
    queue_pair: Handle,
    completions: Handle,
}

impl Verbs {
    pub fn new(control: &QpControl, bell: &Bell) -> Self {
        let (device, queue_pair, completions) = (control.device(), control.handle(), bell.queue());
        let _parts = Arc::new(Parts { device: device.clone(), queue_pair, completions });
        // SAFETY: the context is open, and its table no longer changes.
        let ops = device.as_raw().map(|raw| unsafe { &raw.cast::<abi::Context>().as_ref().ops });
        match ops.and_then(|ops| ops.post_send.zip(ops.poll_cq)) {
            Some((post, poll)) => {
                let (queue_pair, completions) = (queue_pair.pointer(), completions.pointer());
                Self { post, queue_pair, poll, completions, _parts }
            }
            None => {
                let parts = Arc::as_ptr(&_parts).cast_mut().cast();
                Self { post, queue_pair: parts, poll, completions: parts, _parts }
            }
        }
    }

    /// Gives 0, or an error as libibverbs does.
    ///
    /// # Safety
    ///
    /// As for [`Backend::post_send`](crate::backend::Backend::post_send), and the device is not
    /// inherited.
    #[inline]
    pub unsafe fn post(&self, first: *const SendRequest) -> c_int {
        let mut refused = std::mem::MaybeUninit::uninit();
        // SAFETY: the caller's promise is the same.
        unsafe { (self.post)(self.queue_pair, first, refused.as_mut_ptr()) }
    }

    /// Gives how many it has filled in, or less than 0 for a failure.
    ///
    /// # Safety
    ///
    /// The completion queue is alive, and the device is not inherited.
    #[inline]
    pub unsafe fn poll(&self, into: &mut [WorkCompletion]) -> c_int {
        // SAFETY: by the caller's promise, and `into` has this much room.
        unsafe { (self.poll)(self.completions, into.len() as c_int, into.as_mut_ptr()) }
    }
}

/// Posts a linked list one request at a time, since a back end takes a slice.
unsafe extern "C" fn post(
    parts: *mut c_void,
    mut list: *const SendRequest,
    _: *mut *const SendRequest,
) -> c_int {
    // SAFETY: `Verbs` passes its parts, and its caller vouches for the list.
    unsafe {
        let Parts { device, queue_pair, .. } = &*parts.cast();
        while let Some(request) = list.as_ref() {
            let alone = [SendRequest { next: ptr::null(), ..*request }];
            if let Err(refused) = device.backend().post_send(*queue_pair, &alone) {
                return Errno::from_io_error(&refused.cause).unwrap_or(Errno::IO).raw_os_error();
            }
            list = request.next;
        }
    }
    0
}

unsafe extern "C" fn poll(parts: *mut c_void, room: c_int, into: *mut WorkCompletion) -> c_int {
    // SAFETY: `Verbs` passes its parts and a slice, and its caller vouches for the queue.
    unsafe {
        let Parts { device, completions, .. } = &*parts.cast();
        let into = slice::from_raw_parts_mut(into, room as usize);
        device.backend().poll(*completions, into).map_or(-1, |count| count as c_int)
    }
}
