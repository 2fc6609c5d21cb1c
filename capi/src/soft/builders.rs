//! The extended post: the `ibv_wr_*` calls, which build requests in a queue pair's batch.
//!
//! A program may call these only between `ibv_wr_start` and `ibv_wr_complete` or `ibv_wr_abort`,
//! and on one thread. That thread therefore holds the batch's lock. The `SAFETY` comments call this
//! "the module's promise".

use std::ffi::{c_int, c_void};
use std::{mem, slice};

use ibcm_datapath::backend::{
    AtomicTarget, Bind, BindRange, DatagramTarget, Handle, Segment, SendRequest, Target, opcode,
};
use ibcm_softroce::WindowType;

use super::abi::{Builders, DataBuf};
use super::batch::Batch;
use super::object::error_number;
use super::posting::{blank_request, memory_target, post_all, translate};
use super::queue_pair::QueuePair;
use crate::abi::Opaque;
use crate::entry::bytes;
use crate::error::{Error, Result};

/// The queue pair's batch. This thread must hold its lock.
unsafe fn batch<'a>(queue_pair: &QueuePair) -> &'a mut Batch {
    // SAFETY: this thread holds the lock.
    unsafe { &mut *queue_pair.batch.data_ptr() }
}

/// Adds a request with the ID and flags that the program has set. This thread must hold the batch's
/// lock.
unsafe fn add(queue_pair: &QueuePair, opcode: u32, fill: impl FnOnce(&mut SendRequest)) {
    // SAFETY: the program has set these two fields for this request.
    unsafe {
        let mut request =
            blank_request((*queue_pair.public()).wr_id, opcode, (*queue_pair.public()).wr_flags);
        fill(&mut request);
        batch(queue_pair).add(request);
    }
}

/// A program's array as a slice. The program's pointers must be valid.
unsafe fn list<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}

fn atomic_target(address: u64, key: u32, compare_or_add: u64, swap: u64) -> Target {
    Target { atomic: AtomicTarget { address, compare_or_add, swap, key } }
}

/// Posts all of the batch, or none of it. This thread must hold the batch's lock.
unsafe fn post(queue_pair: &QueuePair) -> Result<()> {
    queue_pair.context.require_usable()?;
    // SAFETY: the caller's promise.
    unsafe {
        let batch = batch(queue_pair);
        batch.fault.map_or(Ok(()), |fault| Err(Error::invalid(fault)))?;
        let requests = batch.link();
        requests
            .iter_mut()
            .try_for_each(|request| translate(queue_pair, request, WindowType::Two))?;
        if requests.len() > 1
            && requests.len() > queue_pair.context.device.send_room(queue_pair.qpn)
        {
            return Err(Error::new(libc::ENOMEM, "the send queue has no room for all of them"));
        }
        Ok(post_all(queue_pair, requests).map_err(|partial| partial.cause)?)
    }
}

/// Makes each function, and the table of them.
macro_rules! builders {
    ($($name:ident($queue_pair:ident $(, $argument:ident: $type:ty)*) $(-> $result:ty)? $body:block)+) => {
        $(unsafe extern "C" fn $name($queue_pair: &QueuePair $(, $argument: $type)*) $(-> $result)? {
            // SAFETY: the module's promise, and the program's.
            unsafe { $body }
        })+

        /// The table for an `ibv_qp_ex`. It lacks the operations that `ibv_create_qp_ex` refuses.
        pub fn table() -> Builders {
            Builders { $($name: address_of!($name),)+ ..Builders::default() }
        }
    };
}

builders! {
    wr_start(qp) {
        mem::forget(qp.batch.lock());
        batch(qp).clear()
    }
    wr_abort(qp) {
        qp.batch.force_unlock()
    }
    wr_complete(qp) -> c_int {
        let errno = error_number("ibv_wr_complete", || post(qp));
        qp.batch.force_unlock();
        errno
    }
    wr_send(qp) {
        add(qp, opcode::SEND, |_| ())
    }
    wr_send_imm(qp, immediate: u32) {
        add(qp, opcode::SEND_WITH_IMMEDIATE, |it| it.immediate_or_key = immediate)
    }
    wr_send_inv(qp, key: u32) {
        add(qp, opcode::SEND_WITH_INVALIDATE, |it| it.immediate_or_key = key)
    }
    wr_local_inv(qp, key: u32) {
        add(qp, opcode::INVALIDATE, |it| it.immediate_or_key = key)
    }
    wr_rdma_read(qp, key: u32, address: u64) {
        add(qp, opcode::READ, |it| it.target = memory_target(address, key))
    }
    wr_rdma_write(qp, key: u32, address: u64) {
        add(qp, opcode::WRITE, |it| it.target = memory_target(address, key))
    }
    wr_rdma_write_imm(qp, key: u32, address: u64, immediate: u32) {
        add(qp, opcode::WRITE_WITH_IMMEDIATE, |it| (it.target, it.immediate_or_key) = (memory_target(address, key), immediate))
    }
    wr_atomic_cmp_swp(qp, key: u32, address: u64, compare: u64, swap: u64) {
        add(qp, opcode::COMPARE_SWAP, |it| it.target = atomic_target(address, key, compare, swap))
    }
    wr_atomic_fetch_add(qp, key: u32, address: u64, addend: u64) {
        add(qp, opcode::FETCH_ADD, |it| it.target = atomic_target(address, key, addend, 0))
    }
    wr_bind_mw(qp, window: Opaque, key: u32, range: &BindRange) {
        add(qp, opcode::BIND, |it| it.bind = Bind { window: Handle::of(window), key, range: *range })
    }
    wr_set_ud_addr(qp, address: Opaque, qpn: u32, qkey: u32) {
        batch(qp).change_last(|it| it.target.datagram = DatagramTarget { address: Handle::of(address), qpn, qkey })
    }
    wr_set_sge(qp, local_key: u32, address: u64, length: u32) {
        batch(qp).set_buffers(&[Segment { address, length, local_key }])
    }
    wr_set_sge_list(qp, count: usize, first: *const Segment) {
        match count <= qp.capacity.send_segments as usize {
            true => batch(qp).set_buffers(list(first, count)),
            false => batch(qp).fault = Some("a request has more buffers than max_send_sge"),
        }
    }
    wr_set_inline_data(qp, addr: *const c_void, length: usize) {
        wr_set_inline_data_list(qp, 1, &DataBuf { addr, length })
    }
    wr_set_inline_data_list(qp, count: usize, first: *const DataBuf) {
        let parts = list(first, count);
        let length = parts.iter().fold(0, |sum: usize, part| sum.saturating_add(part.length));
        match length <= qp.capacity.inline_bytes as usize {
            true => batch(qp).set_inline(parts.iter().map(|part| bytes(part.addr, part.length))),
            false => batch(qp).fault = Some("a request has more inline data than max_inline_data"),
        }
    }
}
