//! `rdma_getaddrinfo`, on top of the system's `getaddrinfo`. It returns only the first address that
//! the resolver finds. The result comes from `malloc`, because programs also build and free such
//! lists themselves.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use ibcm::Gid;
use ibcm_datapath::verbs::abi::{IBV_QPT_RC, IBV_QPT_UD};
use libc::{IPPROTO_TCP, IPPROTO_UDP, SOCK_DGRAM, SOCK_STREAM, sockaddr, socklen_t};

use crate::abi::{self, Addrinfo, SockaddrIb};
use crate::entry::{bytes, enter, given_mut};
use crate::error::{Error, Result, non_null, require};
use crate::library::Library;

/// The bytes of a `sockaddr`, if there is one.
type Bytes = Vec<u8>;

/// This flag is newer than the headers that `abi` is checked against.
const RAI_SA: c_int = 0x10;

fn wants_gids(hints: &Addrinfo) -> bool {
    const FOR_GIDS: c_int = abi::RAI_FAMILY | abi::RAI_NUMERICHOST;
    hints.ai_family == abi::AF_IB && hints.ai_flags & FOR_GIDS == FOR_GIDS
}

/// A list of results that is ours to free.
pub struct AddrinfoList(pub *mut Addrinfo);

impl Drop for AddrinfoList {
    fn drop(&mut self) {
        // SAFETY: it is null, or from `look_up`.
        unsafe { rdma_freeaddrinfo(self.0) };
    }
}

/// Converts the program's hints into those for `getaddrinfo`.
fn resolver_hints(hints: &Addrinfo, has_node: bool) -> libc::addrinfo {
    let ai_socktype = match hints.ai_qp_type {
        IBV_QPT_UD => SOCK_DGRAM,
        IBV_QPT_RC | abi::IBV_QPT_UC | abi::IBV_QPT_XRC_SEND | abi::IBV_QPT_XRC_RECV => SOCK_STREAM,
        _ => 0,
    };
    let flag = |ours, theirs| if hints.ai_flags & ours != 0 { theirs } else { 0 };
    libc::addrinfo {
        ai_flags: flag(abi::RAI_PASSIVE, libc::AI_PASSIVE)
            | flag(abi::RAI_NUMERICHOST, libc::AI_NUMERICHOST),
        ai_family: match hints.ai_family {
            // The wildcard would otherwise be IPv4's, which as a GID is no wildcard.
            abi::AF_IB if wants_gids(hints) && !has_node => libc::AF_INET6,
            abi::AF_IB => libc::AF_UNSPEC,
            family => family,
        },
        ai_socktype,
        ai_protocol: match hints.ai_port_space {
            abi::RDMA_PS_TCP => IPPROTO_TCP,
            abi::RDMA_PS_UDP | abi::RDMA_PS_IPOIB => IPPROTO_UDP,
            _ => 0,
        },
        ai_addrlen: 0,
        ai_addr: ptr::null_mut(),
        ai_canonname: ptr::null_mut(),
        ai_next: ptr::null_mut(),
    }
}

/// Converts an address from the resolver into a `sockaddr_ib`. The resolver can parse a GID,
/// because one is written like an IPv6 address.
unsafe fn as_gid(found: *const sockaddr, space: u32) -> Result<Bytes> {
    // SAFETY: the caller has it from the resolver.
    let address = unsafe { crate::addresses::read(found) }?;
    let known = [(space != 0, !0xffff), (address.port() != 0, 0xffff)];
    let mask: u64 = known.into_iter().filter_map(|(is_known, bits)| is_known.then_some(bits)).sum();
    let ib = SockaddrIb {
        sib_family: abi::AF_IB as u16,
        sib_pkey: 0xffff,
        sib_addr: address.ip().map(Gid::from).unwrap_or_default().into(),
        sib_sid: (u64::from(space) << 16 | u64::from(address.port())).to_be(),
        sib_sid_mask: mask.to_be(),
        ..SockaddrIb::default()
    };
    // SAFETY: it has no padding.
    Ok(unsafe { bytes((&raw const ib).cast(), size_of::<SockaddrIb>()) }.to_vec())
}

/// The result for the resolver's first answer, and its one address.
unsafe fn result_for(found: &libc::addrinfo, hints: &Addrinfo) -> Result<(Addrinfo, Bytes)> {
    let is_stream = found.ai_socktype == SOCK_STREAM;
    let or = |given, stream, datagram| {
        if given != 0 {
            given
        } else if is_stream {
            stream
        } else {
            datagram
        }
    };
    let mut result = Addrinfo {
        ai_flags: hints.ai_flags & abi::RAI_PASSIVE,
        ai_family: found.ai_family,
        ai_qp_type: or(hints.ai_qp_type, IBV_QPT_RC, IBV_QPT_UD),
        ai_port_space: or(hints.ai_port_space, abi::RDMA_PS_TCP, abi::RDMA_PS_UDP),
        ..Addrinfo::default()
    };
    // SAFETY: the caller has it from the resolver.
    unsafe {
        if wants_gids(hints) {
            result.ai_family = abi::AF_IB;
            return Ok((result, as_gid(found.ai_addr, result.ai_port_space)?));
        }
        Ok((result, bytes(found.ai_addr.cast(), found.ai_addrlen as usize).to_vec()))
    }
}

fn allocate(bytes: &[u8]) -> Result<(*mut sockaddr, socklen_t)> {
    if bytes.is_empty() {
        return Ok(Default::default());
    }
    // SAFETY: the copy has that much room.
    unsafe {
        let copy = non_null("malloc", libc::malloc(bytes.len()))?;
        copy.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        Ok((copy.cast(), bytes.len() as socklen_t))
    }
}

/// Does the lookup and stores the result in `out`. Returns 0, or the `EAI_*` code if the resolver
/// fails.
pub unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    given: Option<&Addrinfo>,
    out: &mut *mut Addrinfo,
) -> Result<c_int> {
    let hints = given.copied().unwrap_or_default();
    let Addrinfo { ai_flags, ai_family, ai_qp_type, ai_port_space, .. } = hints;
    if ai_flags & RAI_SA != 0 {
        return Err(Error::new(
            libc::EOPNOTSUPP,
            "it does not ask the subnet administrator (RAI_SA)",
        ));
    }
    // SAFETY: the program's promise. The resolver's list is read before it is freed.
    unsafe {
        let mut source = bytes(hints.ai_src_addr.cast(), hints.ai_src_len as usize).to_vec();
        let mut peer = Bytes::new();
        let mut result =
            Addrinfo { ai_flags, ai_family, ai_qp_type, ai_port_space, ..Addrinfo::default() };
        if node.is_null() && service.is_null() {
            peer.extend(bytes(hints.ai_dst_addr.cast(), hints.ai_dst_len as usize));
        } else {
            let (resolver_hints, mut found) =
                (given.map(|hints| resolver_hints(hints, !node.is_null())), ptr::null_mut());
            let code = libc::getaddrinfo(
                node,
                service,
                resolver_hints.as_ref().map_or(ptr::null(), ptr::from_ref),
                &mut found,
            );
            if code != 0 {
                tracing::info!(
                    "rdma_getaddrinfo: {}",
                    CStr::from_ptr(libc::gai_strerror(code)).to_string_lossy()
                );
                return Ok(code);
            }
            let first = result_for(&*found, &hints);
            libc::freeaddrinfo(found);
            (result, *if ai_flags & abi::RAI_PASSIVE != 0 { &mut source } else { &mut peer }) =
                first?;
        }
        (result.ai_src_addr, result.ai_src_len) = allocate(&source)?;
        (result.ai_dst_addr, result.ai_dst_len) = allocate(&peer)?;
        *out = non_null("malloc", libc::malloc(size_of::<Addrinfo>()).cast())?;
        out.write(result);
    }
    Ok(0)
}

export! { "1.0"
    fn rdma_getaddrinfo(node: *const c_char, service: *const c_char, hints: *const Addrinfo, out: *mut *mut Addrinfo) -> c_int {
        let outcome = enter("rdma_getaddrinfo", || {
            require(!(node.is_null() && service.is_null() && hints.is_null()), "there is nothing to look up")?;
            Library::get()?;
            // SAFETY: the program's promise.
            unsafe { look_up(node, service, hints.as_ref(), given_mut("the result's address", out)?) }
        });
        outcome.unwrap_or(-1)
    }

    fn rdma_freeaddrinfo(list: *mut Addrinfo) {
        let mut next = list;
        // SAFETY: the program's promise is that each part is null or from `malloc`.
        unsafe {
            while let Some(&info) = next.as_ref() {
                let addresses = [info.ai_src_addr, info.ai_dst_addr].map(|part| part.cast());
                let names = [info.ai_src_canonname, info.ai_dst_canonname].map(|part| part.cast());
                let rest = [info.ai_route, info.ai_connect, next.cast()];
                addresses.into_iter().chain(names).chain(rest).for_each(|part| libc::free(part));
                next = info.ai_next;
            }
        }
    }
}
