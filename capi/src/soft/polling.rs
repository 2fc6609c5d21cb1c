//! Polls and arms the soft device's completion queues, by `ibv_poll_cq` or by the extended
//! `ibv_start_poll` calls. Programs reach these functions through the tables of the context and the
//! queue.

use std::ffi::c_int;
use std::{mem, slice};

use ibcm_datapath::backend::{Backend, WorkCompletion};

use super::abi::CqEx;
use super::completions::CompletionQueue;
use super::object::error_number;
use crate::abi::Opaque;
use crate::entry::{enter, errno};
use crate::error::{Error, Result, require};

fn poll(queue: &CompletionQueue, into: &mut [WorkCompletion]) -> Result<usize> {
    // SAFETY: the queue is alive.
    unsafe { queue.context.device.poll(queue.handle, into) }
        .map_err(|cause| Error::new(libc::EOVERFLOW, cause))
}

pub unsafe extern "C" fn poll_cq(queue: Opaque, room: c_int, into: *mut WorkCompletion) -> c_int {
    // SAFETY: the program's promise.
    let count = enter("ibv_poll_cq", || unsafe {
        require(room == 0 || room > 0 && !into.is_null(), "there is no room for completions")?;
        let into = if room == 0 { &mut [] } else { slice::from_raw_parts_mut(into, room as usize) };
        poll(CompletionQueue::at(queue)?, into)
    });
    count.map_or(-1, |count| count as c_int)
}

pub unsafe extern "C" fn req_notify_cq(queue: Opaque, solicited_only: c_int) -> c_int {
    // SAFETY: the program's promise.
    error_number("ibv_req_notify_cq", || unsafe {
        let queue = CompletionQueue::at(queue)?;
        match solicited_only {
            0 => queue.context.device.arm(queue.handle)?,
            _ => queue.context.device.arm_for_solicited(queue.handle),
        }
        Ok(())
    })
}

/// Moves on to the next completion, if there is one.
fn advance(queue: &CompletionQueue, current: &mut WorkCompletion) -> Result<bool> {
    let has_one = poll(queue, slice::from_mut(current))? == 1;
    let public = queue.public();
    // SAFETY: the program reads these only on the thread that is polling.
    unsafe { ((*public).wr_id, (*public).status) = (current.id, current.status) };
    Ok(has_one)
}

/// The result of an extended poll. An empty queue gives `ENOENT`, which is not logged as a failure.
fn poll_status(has_one: Option<bool>) -> c_int {
    has_one.map_or_else(errno, |has_one| if has_one { 0 } else { libc::ENOENT })
}

unsafe extern "C" fn start_poll(queue: Opaque, comp_mask: *const u32) -> c_int {
    poll_status(enter("ibv_start_poll", || {
        // SAFETY: the program's promise.
        let (queue, comp_mask) = unsafe { (CompletionQueue::at(queue)?, comp_mask.as_ref()) };
        require(
            comp_mask.is_none_or(|&mask| mask == 0),
            "comp_mask has bits that have no meaning",
        )?;
        let mut current = queue.current.lock();
        let has_one = advance(queue, &mut current)?;
        if has_one {
            mem::forget(current);
        }
        Ok(has_one)
    }))
}

unsafe extern "C" fn next_poll(queue: Opaque) -> c_int {
    // SAFETY: the program's promise is that its `start_poll` has succeeded, so we hold the lock.
    poll_status(enter("ibv_next_poll", || unsafe {
        let queue = CompletionQueue::at(queue)?;
        advance(queue, &mut *queue.current.data_ptr())
    }))
}

unsafe extern "C" fn end_poll(queue: *const CompletionQueue) {
    // SAFETY: as in `next_poll`.
    unsafe { (&*queue).current.force_unlock() };
}

/// An `ibv_cq_ex` in which only the function pointers are set.
pub fn readers() -> CqEx {
    macro_rules! reader {
        ($field:ident) => {{
            unsafe extern "C" fn read(queue: *const CompletionQueue) -> u32 {
                // SAFETY: as in `next_poll`.
                unsafe { (*(&*queue).current.data_ptr()).$field.into() }
            }
            address_of!(read)
        }};
    }
    CqEx {
        start_poll: address_of!(start_poll),
        next_poll: address_of!(next_poll),
        end_poll: address_of!(end_poll),
        read_opcode: reader!(opcode),
        read_vendor_err: reader!(vendor_error),
        read_byte_len: reader!(length),
        read_imm_data: reader!(immediate_or_key),
        read_qp_num: reader!(qpn),
        read_src_qp: reader!(source_qpn),
        read_wc_flags: reader!(flags),
        read_slid: reader!(source_lid),
        read_sl: reader!(service_level),
        read_dlid_path_bits: reader!(path_bits),
        ..CqEx::default()
    }
}
