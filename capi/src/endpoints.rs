//! `rdma_create_ep`, `rdma_get_request` and `rdma_destroy_ep`. An endpoint is a synchronous ID that
//! one call binds, or resolves and gives a queue pair. The steps and timeouts are those of
//! rdma-core's `rdma_create_ep`.

use std::ffi::c_int;
use std::ptr;

use ibcm_datapath::verbs::abi::QpInitAttr;

use crate::abi::{self, Addrinfo, CmId, Opaque};
use crate::calls::{start, with};
use crate::entry::{bytes, enter, errno, given, given_mut, set_errno, status};
use crate::error::{Result, require};
use crate::event;
use crate::identifier::Identifier;

const CREATE: &str = "rdma_create_ep";
const RESOLVE_MILLISECONDS: c_int = 2000;

/// Makes a new ID ready to listen or to connect, and returns whether that worked. The program's
/// pointers must be valid.
unsafe fn prepare(
    id: *const CmId,
    info: &Addrinfo,
    domain: Opaque,
    queue_pair: *mut QpInitAttr,
) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        if info.ai_flags & abi::RAI_PASSIVE != 0 {
            return 0
                == with(CREATE, id, |listener| {
                    listener.bind(info.ai_src_addr)?;
                    if !domain.is_null() {
                        listener.public.pd.set(domain);
                    }
                    let template = queue_pair
                        .as_ref()
                        .map(|given| QpInitAttr { qp_type: info.ai_qp_type, ..*given });
                    listener.state.lock().template = template;
                    Ok(())
                });
        }
        let source = if info.ai_src_len > 0 { info.ai_src_addr } else { ptr::null_mut() };
        let route = |client: &Identifier| match bytes(info.ai_route, info.ai_route_len) {
            [] => client.resolve_route(RESOLVE_MILLISECONDS),
            paths => client.set_path(paths),
        };
        let add_queue_pair = |client: &Identifier| {
            client.state.lock().private_data_prefix =
                bytes(info.ai_connect, info.ai_connect_len).to_vec();
            queue_pair.as_mut().map_or(Ok(()), |wanted| {
                wanted.qp_type = info.ai_qp_type;
                client.create_qp(domain, wanted)
            })
        };
        0 == start(CREATE, id, |client| {
            client.resolve_address(source, info.ai_dst_addr, RESOLVE_MILLISECONDS)
        }) && 0 == start(CREATE, id, route)
            && 0 == with(CREATE, id, add_queue_pair)
    }
}

/// Checks that the event is a connect request, and gives its ID a queue pair if the listener has a
/// template for one.
fn prepare_request(listener: &Identifier, event: &abi::CmEvent) -> Result<()> {
    event::outcome(event)?;
    require(event.event == abi::RDMA_CM_EVENT_CONNECT_REQUEST, "the event is no request")?;
    let template =
        listener.state.lock().template.as_ref().map(|template| QpInitAttr { ..*template });
    // SAFETY: the event has just made that ID.
    let request = unsafe { Identifier::at(event.id) }?;
    template.map_or(Ok(()), |mut wanted| request.create_qp(listener.public.pd.get(), &mut wanted))
}

export! { "1.0"
    fn rdma_create_ep(out: *mut *const CmId, info: *const Addrinfo, domain: Opaque, queue_pair: *mut QpInitAttr) -> c_int {
        // SAFETY: the program's promise.
        unsafe {
            let made = enter(CREATE, || {
                let info = given_mut("the ID's address", out).and(given("the address information", info))?;
                Ok((Identifier::create(None, ptr::null_mut(), info.ai_port_space, info.ai_qp_type)?.pointer(), info))
            });
            let Some((id, info)) = made else { return -1 };
            if prepare(id, info, domain, queue_pair) {
                out.write(id);
                return 0;
            }
            let errno = errno();
            rdma_destroy_ep(id);
            set_errno(errno);
            -1
        }
    }

    fn rdma_destroy_ep(id: *const CmId) {
        enter("rdma_destroy_ep", || {
            // SAFETY: the program's promise.
            let identifier = unsafe { Identifier::at(id) }?;
            let emptied = identifier.destroy_qp().and(identifier.destroy_srq());
            identifier.destroy();
            emptied
        });
    }

    fn rdma_get_request(id: *const CmId, out: *mut *const CmId) -> c_int {
        const NAME: &str = "rdma_get_request";
        // SAFETY: the program's promise. An event lasts until it is acknowledged.
        unsafe {
            let listener = enter(NAME, || {
                let listener = given_mut("the ID's address", out).and(Identifier::at(id))?;
                require(listener.state.lock().is_synchronous, "the ID has a channel").map(|()| listener)
            });
            let Some((listener, event)) = listener.and_then(|it| Some((it, it.await_event(NAME)?))) else { return -1 };
            status(NAME, || {
                prepare_request(listener, &*event).inspect_err(|_| listener.public.event.set(event))?;
                (*(*event).id).event.set(event);
                out.write((*event).id);
                Ok(())
            })
        }
    }
}
