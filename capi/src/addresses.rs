//! Converts between a program's `sockaddr` (IPv4, IPv6 or `AF_IB`) and the stack's `Address`. Calls
//! that take an address use `read`, and `routes` uses `write` to fill in an ID's public fields.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

use ibcm::mad::ServiceId;
use ibcm::{Address, Gid, IbAddress, Pkey, PortSpace, Service};
use libc::{AF_INET, AF_INET6, sockaddr, sockaddr_in, sockaddr_in6};

use crate::abi::{AF_IB, SockaddrIb, Storage};
use crate::error::{Error, Result, require};

const PORT_BITS: u64 = 0xffff;

/// Reads a program's address, which may be unaligned and no longer than its family needs.
pub unsafe fn read(address: *const sockaddr) -> Result<Address> {
    require(!address.is_null(), "the address is null")?;
    // SAFETY: the program's promise is that it is whole, by the family that it starts with.
    unsafe {
        match address.cast::<u16>().read_unaligned().into() {
            AF_INET => {
                let given = address.cast::<sockaddr_in>().read_unaligned();
                let ip = Ipv4Addr::from(given.sin_addr.s_addr.to_ne_bytes());
                Ok(SocketAddr::from((ip, u16::from_be(given.sin_port))).into())
            }
            AF_INET6 => {
                let given = address.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (given.sin6_addr.s6_addr.into(), u16::from_be(given.sin6_port));
                Ok(SocketAddr::from(SocketAddrV6::new(ip, port, 0, given.sin6_scope_id)).into())
            }
            AF_IB => Ok(from_ib(&address.cast::<SockaddrIb>().read_unaligned()).into()),
            other => Err(Error::invalid(format!("the address has the family {other}"))),
        }
    }
}

/// Converts a `sockaddr_ib`. We ignore `sib_sid_mask`, because programs often leave it zero and
/// Linux ignores it in a peer's address.
fn from_ib(given: &SockaddrIb) -> IbAddress {
    let id = u64::from_be(given.sib_sid);
    let is_port = id & PORT_BITS == 0 || id <= PORT_BITS;
    let service = if is_port { Service::Port(id as u16) } else { Service::Id(ServiceId(id)) };
    let pkey = Some(Pkey(u16::from_be(given.sib_pkey))).filter(|pkey| pkey.is_valid());
    IbAddress { gid: Gid(given.sib_addr.raw), pkey: pkey.unwrap_or(Pkey::DEFAULT), service }
}

/// Converts `address` to a `sockaddr`. If `like` is IPv6, an IPv4 address is written as
/// `::ffff:a.b.c.d`, so that the program gets back the form that it gave.
pub fn write(address: Address, space: PortSpace, like: Storage) -> Storage {
    let (port, is_mapped) = (address.port().to_be(), family(&like) == AF_INET6);
    let ipv6 = |ip: std::net::Ipv6Addr, sin6_scope_id| {
        let sin6_addr = libc::in6_addr { s6_addr: ip.octets() };
        store(sockaddr_in6 {
            sin6_family: AF_INET6 as u16,
            sin6_port: port,
            sin6_flowinfo: 0,
            sin6_addr,
            sin6_scope_id,
        })
    };
    match address {
        Address::Ip(SocketAddr::V4(address)) if is_mapped => ipv6(address.ip().to_ipv6_mapped(), 0),
        Address::Ip(SocketAddr::V4(address)) => {
            let sin_addr = libc::in_addr { s_addr: u32::from_ne_bytes(address.ip().octets()) };
            store(sockaddr_in {
                sin_family: AF_INET as u16,
                sin_port: port,
                sin_addr,
                sin_zero: [0; 8],
            })
        }
        Address::Ip(SocketAddr::V6(address)) => ipv6(*address.ip(), address.scope_id()),
        Address::Ib(IbAddress { gid, pkey, .. }) => store(SockaddrIb {
            sib_family: AF_IB as u16,
            sib_pkey: pkey.0.to_be(),
            sib_addr: gid.into(),
            sib_sid: address.service_id(space).0.to_be(),
            sib_sid_mask: u64::MAX,
            ..SockaddrIb::default()
        }),
    }
}

/// Copies a `sockaddr_in`, `sockaddr_in6` or `sockaddr_ib` into storage. None of them has padding.
pub fn store<T>(address: T) -> Storage {
    const { assert!(size_of::<T>() <= size_of::<Storage>() && align_of::<T>() <= align_of::<Storage>()) };
    let mut storage = Storage::default();
    // SAFETY: it fits.
    unsafe { (&raw mut storage).cast::<T>().write(address) };
    storage
}

/// An all-zero address of the same family as `address`, which [`read`] must have accepted.
pub unsafe fn blank_like(address: *const sockaddr) -> Storage {
    // SAFETY: the caller has read it.
    store(unsafe { address.cast::<u16>().read_unaligned() })
}

fn family(storage: &Storage) -> i32 {
    let [first, second, ..] = storage.0[0].to_ne_bytes();
    u16::from_ne_bytes([first, second]).into()
}

/// The port in network byte order, or 0 if the storage holds no address.
pub fn port(storage: &Storage) -> u16 {
    // SAFETY: storage holds any address.
    unsafe { read((&raw const *storage).cast()) }.map_or(0, |address| address.port().to_be())
}
