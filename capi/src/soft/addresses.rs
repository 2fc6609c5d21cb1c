//! The soft device's address handles, including those that `ibv_create_ah_from_wc` builds for a
//! reply to a datagram's sender.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use ibcm::Gid;
use ibcm_datapath::backend::{Backend, Handle, Object as Kind, WorkCompletion, completion_flag};
use ibcm_datapath::verbs::abi::{self as verbs, AhAttr, GlobalRoute};
use ibcm_datapath::verbs::address_from_verbs;

use super::abi::Ah;
use super::context::Context;
use super::memory::Domain;
use super::object::{Object, new_object, require_port};
use crate::abi::Opaque;
use crate::entry::{given, given_mut, status};
use crate::error::{Result, require};

pub type AddressHandle = Object<Ah, (Handle, Arc<Domain>)>;

/// The start of a datagram's receive: an IPv6 header, or 20 bytes and then an IPv4 header.
type Grh = [u8; 40];

/// Creates an address handle. The program's pointers must be valid.
unsafe fn create(pd: Opaque, wanted: &AhAttr) -> Result<Opaque> {
    // SAFETY: the caller's promise, and the reference keeps the domain alive.
    let (handle, domain) = unsafe {
        let domain = Domain::share(pd)?;
        (
            domain.context.device.create_address(
                **domain,
                wanted.port_num,
                &address_from_verbs(*wanted),
            )?,
            domain,
        )
    };
    let context = &domain.context.clone();
    context.add(Kind::Address, handle);
    let public = Ah { context: context.public(), pd, handle: handle.0 as u32 };
    Ok(AddressHandle::create(context, public, (handle, domain)))
}

/// The address of a datagram's sender, from the IP header at the start of its receive. The
/// program's pointers must be valid.
unsafe fn reply_address(
    context: &Context,
    port: u8,
    completion: *const WorkCompletion,
    header: *const Grh,
) -> Result<AhAttr> {
    // SAFETY: the caller's promise.
    let (completion, header) =
        unsafe { (given("the completion", completion)?, given("the GRH", header)?) };
    require_port(port)?;
    require(completion.flags & completion_flag::GLOBAL_HEADER != 0, "the completion has no GRH")?;
    let word = |at: usize| u32::from_be_bytes([0, 1, 2, 3].map(|offset| header[at + offset]));
    let (source, hop_limit, traffic_class, flow_label) = match context.device.address() {
        IpAddr::V4(_) => {
            (Gid::from(IpAddr::from(Ipv4Addr::from(word(32)))), header[28], header[21], 0)
        }
        IpAddr::V6(_) => (
            Gid(std::array::from_fn(|at| header[8 + at])),
            header[7],
            (word(0) >> 20) as u8,
            word(0) & 0xf_ffff,
        ),
    };
    let grh =
        GlobalRoute { dgid: source.into(), flow_label, sgid_index: 0, hop_limit, traffic_class };
    Ok(AhAttr {
        grh,
        sl: completion.service_level,
        is_global: 1,
        port_num: port,
        ..AhAttr::default()
    })
}

verbs! {
    fn ibv_create_ah(domain: Opaque, wanted: *const AhAttr) -> Opaque {
        // SAFETY: the program's promise.
        new_object("ibv_create_ah", || unsafe { create(domain, given("the attributes", wanted)?) })
    }

    fn ibv_init_ah_from_wc(context: *mut verbs::Context, port: u8, completion: *const WorkCompletion, header: *const Grh, out: *mut AhAttr) -> c_int {
        // SAFETY: the program's promise.
        status("ibv_init_ah_from_wc", || unsafe {
            *given_mut("the attributes", out)? = reply_address(Context::at(context)?, port, completion, header)?;
            Ok(())
        })
    }

    fn ibv_create_ah_from_wc(domain: Opaque, completion: *const WorkCompletion, header: *const Grh, port: u8) -> Opaque {
        // SAFETY: the program's promise.
        new_object("ibv_create_ah_from_wc", || unsafe {
            create(domain, &reply_address(&Domain::at(domain)?.context, port, completion, header)?)
        })
    }

    fn ibv_destroy_ah(address: Opaque) -> c_int {
        // SAFETY: the program's promise.
        unsafe { AddressHandle::destroy("ibv_destroy_ah", address, |it| it.context.destroy(Kind::Address, it.0)) }
    }
}
