//! Posts work requests to the soft device. Its requests have the layout of the C structures, so a
//! list usually passes straight through. A request is copied only if it points to an address handle
//! or a window, or must be marked as signalled.

use std::ffi::c_int;
use std::ptr;

use ibcm_datapath::backend::{
    Backend, Bind, Handle, Linked, MemoryTarget, PartialPost, ReceiveRequest, RequestList,
    SendRequest, Target, opcode, send_flag,
};
use ibcm_softroce::WindowType;
use smallvec::SmallVec;

use super::abi::MwBind;
use super::addresses::AddressHandle;
use super::memory::{Region, Window};
use super::object::error_number;
use super::queue_pair::QueuePair;
use super::shared_receives::SharedQueue;
use crate::abi::Opaque;
use crate::entry::given;
use crate::error::{Result, require};

/// A request with no buffers and no target.
pub fn blank_request(id: u64, opcode: u32, flags: u32) -> SendRequest {
    let target = Target { atomic: Default::default() };
    let (next, segments, bind) = (ptr::null(), ptr::null(), Bind::default());
    SendRequest {
        id,
        next,
        segments,
        segment_count: 0,
        opcode,
        flags,
        immediate_or_key: 0,
        target,
        remote_srq: 0,
        bind,
    }
}

pub fn memory_target(address: u64, key: u32) -> Target {
    Target { memory: MemoryTarget { address, key } }
}

/// Puts the device's handles in place of the program's pointers. The program's pointers must be
/// valid.
pub unsafe fn translate(
    queue_pair: &QueuePair,
    request: &mut SendRequest,
    bindable: WindowType,
) -> Result<()> {
    if queue_pair.signals_all {
        request.flags |= send_flag::SIGNALLED;
    }
    // SAFETY: the caller's promise is that the fields for this kind of request are set.
    unsafe {
        if queue_pair.is_for_datagrams {
            let is_send = matches!(request.opcode, opcode::SEND | opcode::SEND_WITH_IMMEDIATE);
            require(is_send, "a UD queue pair can only send")?;
            request.target.datagram.address =
                AddressHandle::at(request.target.datagram.address.pointer())?.0;
        } else if request.opcode == opcode::BIND {
            let Bind { window, range, .. } = &mut request.bind;
            let found = Window::at(window.pointer())?;
            require(
                found.kind == bindable,
                "ibv_bind_mw binds windows of type 1, and a request those of type 2",
            )?;
            *window = found.handle;
            if range.region != Handle::default() {
                range.region = Region::at(range.region.pointer())?.handle;
            }
        }
    }
    Ok(())
}

/// Links translated requests into a list, and posts them in one call. The program's pointers must
/// be valid.
pub unsafe fn post_all(
    queue_pair: &QueuePair,
    requests: &mut [SendRequest],
) -> Result<(), PartialPost> {
    let (first, count) = (requests.as_mut_ptr(), requests.len());
    // SAFETY: each link stays within the slice, and the rest is the caller's promise.
    unsafe {
        for index in 0..count {
            (*first.add(index)).next =
                if index + 1 < count { first.add(index + 1) } else { ptr::null() };
        }
        match count {
            0 => Ok(()),
            _ => queue_pair.context.device.post_send(queue_pair.handle, RequestList::new(&*first)),
        }
    }
}

/// Runs a verb that posts a list. On a failure it sets `refused` (the `bad_wr` of verbs), for which
/// `post` reports how many requests were accepted. The program's pointers must be valid.
#[inline]
unsafe fn post_list<R: Linked + Copy>(
    name: &str,
    first: *const R,
    refused: *mut *const R,
    post: impl FnOnce(RequestList<'_, R>, &mut usize) -> Result<()>,
) -> c_int {
    // SAFETY: the caller's promise.
    let Some(list) = (unsafe { first.as_ref().map(|first| RequestList::new(first)) }) else {
        return 0;
    };
    let mut accepted = 0;
    let errno = error_number(name, || post(list, &mut accepted));
    if errno != 0 && !refused.is_null() {
        // SAFETY: the caller's promise.
        unsafe { refused.write(list.into_iter().nth(accepted).map_or(first, ptr::from_ref)) };
    }
    errno
}

fn counted(posted: Result<(), PartialPost>, accepted: &mut usize) -> Result<()> {
    posted.map_err(|partial| {
        *accepted = partial.accepted;
        partial.cause.into()
    })
}

pub unsafe extern "C" fn post_send(
    queue_pair: Opaque,
    first: *const SendRequest,
    refused: *mut *const SendRequest,
) -> c_int {
    // SAFETY: the program's promise.
    unsafe {
        post_list("ibv_post_send", first, refused, |list, accepted| {
            let queue_pair = QueuePair::at(queue_pair)?;
            let is_plain = !queue_pair.is_for_datagrams && !queue_pair.signals_all;
            if is_plain && list.into_iter().all(|request| request.opcode != opcode::BIND) {
                return counted(
                    queue_pair.context.device.post_send(queue_pair.handle, list),
                    accepted,
                );
            }
            let mut copies = SmallVec::<[SendRequest; 8]>::new();
            let translated = list.copied().try_for_each(|mut request| {
                translate(queue_pair, &mut request, WindowType::Two).map(|()| copies.push(request))
            });
            *accepted = copies.len();
            counted(post_all(queue_pair, &mut copies), accepted).and(translated)
        })
    }
}

pub unsafe extern "C" fn post_recv(
    queue_pair: Opaque,
    first: *const ReceiveRequest,
    refused: *mut *const ReceiveRequest,
) -> c_int {
    // SAFETY: the program's promise.
    unsafe {
        post_list("ibv_post_recv", first, refused, |list, accepted| {
            let queue_pair = QueuePair::at(queue_pair)?;
            counted(queue_pair.context.device.post_receive(queue_pair.handle, list), accepted)
        })
    }
}

pub unsafe extern "C" fn post_srq_recv(
    queue: Opaque,
    first: *const ReceiveRequest,
    refused: *mut *const ReceiveRequest,
) -> c_int {
    // SAFETY: the program's promise.
    unsafe {
        post_list("ibv_post_srq_recv", first, refused, |list, accepted| {
            let queue = SharedQueue::at(queue)?;
            counted(queue.context.device.post_shared_receive(queue.handle, list), accepted)
        })
    }
}

/// `ibv_bind_mw`: binds a window of type 1, and increments the low byte of its key.
pub unsafe extern "C" fn bind_mw(
    queue_pair: Opaque,
    window: Opaque,
    wanted: *const MwBind,
) -> c_int {
    // SAFETY: the program's promise, and a window's `rkey` is ours to keep.
    error_number("ibv_bind_mw", || unsafe {
        let (queue_pair, public) = (QueuePair::at(queue_pair)?, Window::at(window)?.public());
        let wanted = given("the attributes", wanted)?;
        let key = (*public).rkey & !0xff | (*public).rkey.wrapping_add(1) & 0xff;
        let mut request = blank_request(wanted.wr_id, opcode::BIND, wanted.send_flags);
        request.bind = Bind { window: Handle::of(window), key, range: wanted.bind_info };
        translate(queue_pair, &mut request, WindowType::One)?;
        post_all(queue_pair, &mut [request]).map_err(|partial| partial.cause)?;
        (*public).rkey = key;
        Ok(())
    })
}
