//! The mock's functions as a provider exports them, so that tests take the same direct path as
//! hardware does.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::{ptr, slice};

use super::Mock;
use crate::backend::*;

pub const VERBS: DirectVerbs = DirectVerbs { post_send, post_receive, poll };

/// The mock of each queue pair and completion queue.
static OWNERS: Mutex<BTreeMap<usize, Handle>> = Mutex::new(BTreeMap::new());

pub fn add(object: Handle, mock: &Mock) {
    OWNERS.lock().unwrap().insert(object.0, Handle::of(mock));
}

/// # Safety
///
/// The object is alive, and so is its mock.
unsafe fn owner<'a>(object: *mut c_void) -> &'a Mock {
    // SAFETY: by the caller's promise.
    unsafe { &*OWNERS.lock().unwrap()[&object.addr()].pointer() }
}

/// # Safety
///
/// The arguments are those of a post.
unsafe fn post<R: Linked + Copy>(
    (first, refused): (*const R, *mut *const R),
    post: impl FnOnce(RequestList<'_, R>) -> Result<(), PartialPost>,
) -> c_int {
    // SAFETY: by the caller's promise.
    let mut list = unsafe { RequestList::new(&*first) };
    let Err(PartialPost { accepted, cause }) = post(list) else { return 0 };
    // SAFETY: as above.
    unsafe { refused.write(ptr::from_ref(list.nth(accepted).unwrap())) };
    cause.raw_os_error().unwrap()
}

unsafe extern "C" fn post_send(
    to: *mut c_void,
    first: *const SendRequest,
    refused: *mut *const SendRequest,
) -> c_int {
    // SAFETY: the caller's promise is the same.
    unsafe { post((first, refused), |list| owner(to).post_send(Handle(to.addr()), list)) }
}

unsafe extern "C" fn post_receive(
    to: *mut c_void,
    first: *const ReceiveRequest,
    refused: *mut *const ReceiveRequest,
) -> c_int {
    // SAFETY: the caller's promise is the same.
    unsafe { post((first, refused), |list| owner(to).post_receive(Handle(to.addr()), list)) }
}

unsafe extern "C" fn poll(queue: *mut c_void, room: c_int, into: *mut WorkCompletion) -> c_int {
    // SAFETY: the caller's promise is the same.
    let polled = unsafe {
        owner(queue).poll(Handle(queue.addr()), slice::from_raw_parts_mut(into, room as usize))
    };
    polled.map_or(-1, |count| count as c_int)
}
