//! Finds the network interface that has the device's address, and reads its state and MTU. These
//! become the state and MTU of the device's port.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, mem, ptr};

use rustix::net::netdevice;

use crate::OpenError;

/// An address that an interface has.
struct Assignment {
    interface: String,
    address: IpAddr,
    netmask: Option<IpAddr>,
    is_loopback: bool,
}

impl Assignment {
    /// The broadcast address of its IPv4 subnet, if that holds `address` and has one.
    fn broadcast_near(&self, address: IpAddr) -> Option<IpAddr> {
        let (IpAddr::V4(own), Some(IpAddr::V4(mask)), IpAddr::V4(other)) =
            (self.address, self.netmask, address)
        else {
            return None;
        };
        (own & mask == other & mask && mask.to_bits().count_zeros() > 1)
            .then_some((own | !mask).into())
    }

    /// Whether the interface has `address`. The loopback interface has every address of its
    /// subnets.
    fn covers(&self, address: IpAddr) -> bool {
        self.address == address || self.is_loopback && self.broadcast_near(address).is_some()
    }
}

/// The name of the interface that has `address`, which must be `wanted` if that is given.
pub fn find(address: IpAddr, wanted: Option<&str>) -> Result<String, OpenError> {
    let all = assignments()?;
    if all.iter().any(|entry| entry.broadcast_near(address) == Some(address)) {
        return Err(OpenError::NotUnicast(address));
    }
    let mut owners = all.into_iter().filter(|entry| {
        entry.covers(address) && wanted.is_none_or(|wanted| wanted == entry.interface)
    });
    let owner = owners.next().ok_or(OpenError::NotLocal(address))?;
    let link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    if link_local && owners.next().is_some() {
        return Err(OpenError::AmbiguousInterface(address));
    }
    Ok(owner.interface)
}

/// Whether the interface is up and has a carrier, and its MTU. An interface that no longer exists
/// counts as down.
pub fn condition(socket: BorrowedFd, index: u32) -> io::Result<(bool, usize)> {
    let ask = |question| {
        // SAFETY: it is all integers and raw pointers.
        let mut request: libc::ifreq = unsafe { mem::zeroed() };
        let name = netdevice::index_to_name(socket, index)?;
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
        // SAFETY: both questions read and write one `ifreq`.
        match unsafe { libc::ioctl(socket.as_raw_fd(), question as _, &mut request) } {
            0 => Ok(request.ifr_ifru),
            _ => Err(io::Error::last_os_error()),
        }
    };
    match ask(libc::SIOCGIFFLAGS).and_then(|flags| Ok((flags, ask(libc::SIOCGIFMTU)?))) {
        Ok((flags, mtu)) => {
            // SAFETY: each question sets the field that is read from its answer.
            let (flags, mtu) = unsafe { (i32::from(flags.ifru_flags), mtu.ifru_mtu) };
            Ok((flags & libc::IFF_RUNNING != 0, mtu as usize))
        }
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok((false, 0)),
        Err(error) => Err(error),
    }
}

fn assignments() -> io::Result<Vec<Assignment>> {
    let mut list = ptr::null_mut();
    // SAFETY: it writes one pointer.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut all = Vec::new();
    // SAFETY: the list and all that it points to are valid until it is freed, here at the end.
    unsafe {
        let mut next = list;
        while let Some(entry) = next.as_ref() {
            next = entry.ifa_next;
            let Some(address) = ip_of(entry.ifa_addr) else { continue };
            // An IPv4 address may be labelled `eth0:1`.
            let label = CStr::from_ptr(entry.ifa_name).to_string_lossy();
            all.push(Assignment {
                interface: label.split(':').take(1).collect(),
                address,
                netmask: ip_of(entry.ifa_netmask),
                is_loopback: entry.ifa_flags & libc::IFF_LOOPBACK as u32 != 0,
            });
        }
        libc::freeifaddrs(list);
    }
    Ok(all)
}

/// # Safety
///
/// `address` is null, or points to a whole socket address of the family that it names.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let bits = address.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr;
                Some(Ipv4Addr::from(bits.to_ne_bytes()).into())
            }
            libc::AF_INET6 => {
                Some(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}
