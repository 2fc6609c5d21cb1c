//! The events that no peer causes: those from `rdma_write_cm_event`, and the answer to
//! `rdma_resolve_addrinfo`. Both are posted to the stack's ID, so they queue with its other events.

use std::ffi::{c_char, c_int};
use std::{mem, ptr};

use crate::abi::{Addrinfo, CmId};
use crate::addrinfo::{AddrinfoList, look_up};
use crate::calls::{start, with};
use crate::entry::given_mut;
use crate::error::{Error, require};
use crate::identifier::Identifier;

/// These are newer than the headers that `abi` is checked against.
const RDMA_CM_EVENT_ADDRINFO_RESOLVED: u32 = 16;
const RDMA_CM_EVENT_USER: u32 = 18;

export! { "1.4"
    fn rdma_write_cm_event(id: *const CmId, kind: u32, status: c_int, argument: u64) -> c_int {
        let write = |identifier: &Identifier| {
            require(kind == RDMA_CM_EVENT_USER, "a program can write only RDMA_CM_EVENT_USER")?;
            identifier.id.post_event(kind, status, argument);
            Ok(())
        };
        // SAFETY: the program's promise.
        unsafe { with("rdma_write_cm_event", id, write) }
    }

    fn rdma_resolve_addrinfo(id: *const CmId, node: *const c_char, service: *const c_char, hints: *const Addrinfo) -> c_int {
        let resolve = |identifier: &Identifier| {
            require(!(node.is_null() && service.is_null() && hints.is_null()), "there is nothing to look up")?;
            if identifier.state.lock().addrinfo.is_some() {
                return Err(Error::new(libc::EBUSY, "rdma_query_addrinfo has not taken the last answer"));
            }
            let mut found = AddrinfoList(ptr::null_mut());
            // SAFETY: the program's promise.
            match unsafe { look_up(node, service, hints.as_ref(), &mut found.0) }? {
                0 => identifier.state.lock().addrinfo = Some(found),
                // rdma-core too leaves the resolver's own code in `errno`.
                code => return Err(Error::new(code, "the resolver has no answer")),
            }
            identifier.id.post_event(RDMA_CM_EVENT_ADDRINFO_RESOLVED, 0, 0);
            Ok(())
        };
        // SAFETY: the program's promise.
        unsafe { start("rdma_resolve_addrinfo", id, resolve) }
    }

    fn rdma_query_addrinfo(id: *const CmId, out: *mut *mut Addrinfo) -> c_int {
        // SAFETY: the program's promise.
        unsafe { with("rdma_query_addrinfo", id, |identifier| {
            let (out, found) = (given_mut("the result's address", out)?, identifier.state.lock().addrinfo.take());
            let mut found = found.ok_or_else(|| Error::new(libc::ENOENT, "rdma_resolve_addrinfo has no answer"))?;
            *out = mem::take(&mut found.0);
            Ok(())
        }) }
    }
}
