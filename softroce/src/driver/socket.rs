//! Non-blocking UDP sockets that set and report each packet's traffic class and hop limit. The
//! engine, the send port and the multicast groups all use them.
//!
//! We never connect a socket. Only on an unconnected socket does Linux number the packets of each
//! call from 0 in the IPv4 identification, which we must know because the ICRC covers it.

use std::io;
use std::mem::zeroed;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::num::NonZero;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use ibcm_mad::Qpn;
use ibcm_sys::Private;
use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, c_int};
use rustix::net::addr::SocketAddrStorage;
use rustix::net::{AddressFamily, SocketAddrAny, SocketFlags, SocketType, sockopt};

use crate::transport::{DEFAULT_HOP_LIMIT, Route};

/// From `linux/udp.h`. Linux's rxe sends no UDP checksum, even over IPv6.
const UDP_NO_CHECK6_RX: c_int = 102;
const UDP_SEGMENT: c_int = 103;
const UDP_GRO: c_int = 104;

/// A control message that holds one integer, padded as the kernel expects.
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    value: c_int,
}

impl Control {
    fn new(level: c_int, kind: c_int, value: u8) -> Self {
        // SAFETY: it is all integers.
        let mut header: libc::cmsghdr = unsafe { zeroed() };
        header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<c_int>()) as _;
        (header.cmsg_level, header.cmsg_type) = (level, kind);
        Self { header, value: value.into() }
    }

    /// Has the kernel cut what is sent into datagrams of `size`. This value has only 16 bits.
    fn segment(size: u16) -> Self {
        let Self { mut header, .. } = Self::new(IPPROTO_UDP, UDP_SEGMENT, 0);
        header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<u16>()) as _;
        let [first, second] = size.to_ne_bytes();
        Self { header, value: c_int::from_ne_bytes([first, second, 0, 0]) }
    }
}

/// What one receive call returned: a packet, or several that GRO has joined.
pub struct Arrival {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub length: usize,
    /// The length of each datagram but the last, if the kernel has joined several.
    pub segment: Option<NonZero<usize>>,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

pub struct Socket {
    socket: Private<UdpSocket>,
    pub local: SocketAddr,
}

/// A BPF program for `SO_REUSEPORT` that reads the BTH's destination QPN. It steers a packet for
/// QP1 to the port's second socket, and any other packet to the first.
static STEERING: [libc::sock_filter; 5] = {
    use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    const fn step(code: u32, k: u32, skip_if_false: u8) -> libc::sock_filter {
        libc::sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k }
    }
    [
        step(BPF_LD | BPF_W | BPF_ABS, 4, 0),
        step(BPF_ALU | BPF_AND, 0x00ff_ffff, 0),
        step(BPF_JMP | BPF_JEQ, Qpn::GENERAL_SERVICES.0, 1),
        step(BPF_RET, 1, 0),
        step(BPF_RET, 0, 0),
    ]
};

impl Socket {
    /// A socket for data and one for MADs, on one port, each with a buffer of its own.
    pub fn for_receiving(local: SocketAddr, buffer: usize) -> io::Result<[Self; 2]> {
        // Set `SO_REUSEPORT` only after the bind, so that a second device on this address fails to
        // bind.
        let data = Self::bind(local)?;
        sockopt::set_socket_reuseport(&data, true)?;
        let socket = unbound(local)?;
        sockopt::set_socket_reuseport(&socket, true)?;
        rustix::net::bind(&socket, &data.local)?;
        let mads = Self { socket, local: data.local };
        let program =
            libc::sock_fprog { len: STEERING.len() as u16, filter: STEERING.as_ptr().cast_mut() };
        data.set(libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, program)?;

        // An old kernel has no GRO, and delivers each datagram alone.
        let _ = data.set(IPPROTO_UDP, UDP_GRO, 1);
        data.prepare_to_receive(buffer)?;
        mads.prepare_to_receive(buffer)?;
        Ok([data, mads])
    }

    /// A socket on `local`'s port that is a member of `group` on one interface, and of no other.
    pub fn for_group(
        group: IpAddr,
        local: SocketAddr,
        interface: u32,
        buffer: usize,
    ) -> io::Result<Self> {
        let mut bound = local;
        bound.set_ip(group);
        let this = Self { socket: unbound(local)?, local: bound };
        // Every member on this host binds the same address, and gets its own copy.
        sockopt::set_socket_reuseaddr(&this, true)?;
        this.prepare_to_receive(buffer)?;
        match group {
            IpAddr::V4(group) => {
                this.set(IPPROTO_IP, libc::IP_MULTICAST_ALL, 0)?;
                this.set(IPPROTO_IP, libc::IP_ADD_MEMBERSHIP, on_interface(group, interface))?;
            }
            IpAddr::V6(group) => {
                // IPv6 does not filter by the interface of a membership.
                this.set(libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, interface)?;
                this.socket.join_multicast_v6(&group, interface)?;
            }
        }
        rustix::net::bind(&this, &bound)?;
        Ok(this)
    }

    fn prepare_to_receive(&self, buffer: usize) -> io::Result<()> {
        // The kernel doubles the size that it is given.
        sockopt::set_socket_recv_buffer_size(self, (buffer / 2).min(1 << 29))?;
        if self.local.is_ipv4() {
            self.set(IPPROTO_IP, libc::IP_RECVTOS, 1)?;
            self.set(IPPROTO_IP, libc::IP_RECVTTL, 1)
        } else {
            self.set(IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 1)?;
            self.set(IPPROTO_IPV6, libc::IPV6_RECVHOPLIMIT, 1)?;
            self.set(IPPROTO_UDP, UDP_NO_CHECK6_RX, 1)
        }
    }

    /// A socket on any free port of `local`'s address, whose multicast leaves by `interface`.
    pub fn for_sending(mut local: SocketAddr, interface: u32) -> io::Result<Self> {
        local.set_port(0);
        let this = Self::bind(local)?;
        sockopt::set_socket_send_buffer_size(&this, 1 << 20)?;
        // Nothing reads from this socket.
        sockopt::set_socket_recv_buffer_size(&this, 0)?;
        if local.is_ipv4() {
            this.set(IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
            this.set(IPPROTO_IP, libc::IP_TTL, c_int::from(DEFAULT_HOP_LIMIT))?;
            this.set(
                IPPROTO_IP,
                libc::IP_MULTICAST_IF,
                on_interface(Ipv4Addr::UNSPECIFIED, interface),
            )?;
        } else {
            this.set(IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO)?;
            this.set(IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS, c_int::from(DEFAULT_HOP_LIMIT))?;
            this.set(IPPROTO_IPV6, libc::IPV6_MULTICAST_IF, interface)?;
        }
        Ok(this)
    }

    fn bind(local: SocketAddr) -> io::Result<Self> {
        let socket = Private::open(|| UdpSocket::bind(local))?;
        socket.set_nonblocking(true)?;
        Ok(Self { local: socket.local_addr()?, socket })
    }

    pub(super) fn set<T>(&self, level: c_int, name: c_int, value: T) -> io::Result<()> {
        let (socket, size) = (self.socket.as_raw_fd(), size_of::<T>() as _);
        // SAFETY: the kernel only reads the value, and what that points to.
        match unsafe { libc::setsockopt(socket, level, name, (&raw const value).cast(), size) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Has a send fail with `ENOBUFS` if the interface's queue drops it.
    pub fn report_drops(&self) -> io::Result<()> {
        match self.local {
            SocketAddr::V4(_) => self.set(IPPROTO_IP, libc::IP_RECVERR, 1),
            SocketAddr::V6(_) => self.set(IPPROTO_IPV6, libc::IPV6_RECVERR, 1),
        }
    }

    /// Whether members on this host get what it sends to a group.
    pub fn loop_multicast(&self, loops: bool) -> io::Result<()> {
        Ok(match self.local {
            SocketAddr::V4(_) => sockopt::set_ip_multicast_loop(self, loops),
            SocketAddr::V6(_) => sockopt::set_ipv6_multicast_loop(self, loops),
        }?)
    }

    /// How much of its send buffer is in use (`SIOCOUTQ`).
    pub fn unsent_bytes(&self) -> usize {
        let mut bytes: c_int = 0;
        // SAFETY: the kernel writes one int.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes as usize
    }

    /// Whether the kernel has UDP GSO. A kernel without it would ignore the segment size, and send
    /// one long datagram.
    pub fn can_segment(&self) -> bool {
        self.set(IPPROTO_UDP, UDP_SEGMENT, 0).is_ok()
    }

    /// Sends `bytes` as datagrams of `segment` bytes, of which the last may be shorter.
    pub fn send(
        &self,
        to: SocketAddr,
        route: &Route,
        bytes: &[u8],
        segment: usize,
    ) -> io::Result<()> {
        let (level, class, hops) = match to {
            SocketAddr::V4(_) => (IPPROTO_IP, libc::IP_TOS, libc::IP_TTL),
            SocketAddr::V6(_) => (IPPROTO_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT),
        };
        let mut controls = [
            Control::new(level, class, route.traffic_class),
            Control::new(level, hops, route.hop_limit),
            Control::segment(segment as u16),
        ];
        let is_usual = (route.traffic_class, route.hop_limit) == (0, DEFAULT_HOP_LIMIT)
            && !to.ip().is_multicast();
        let controls =
            &mut controls[if is_usual { 2 } else { 0 }..if segment < bytes.len() { 3 } else { 2 }];
        let to = SocketAddrAny::from(to);
        let mut data =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let message = message(to.as_ptr().cast_mut(), to.addr_len(), &mut data, controls);
        // SAFETY: the message points to locals and to `bytes`, which the kernel only reads.
        match unsafe { libc::sendmsg(self.socket.as_raw_fd(), &message, 0) } {
            0.. => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The next datagram or those that GRO has joined, cut to the buffer's length.
    pub fn receive(&self, buffer: &mut [u8]) -> Option<Arrival> {
        // SAFETY: it is all integers.
        let mut from: SocketAddrStorage = unsafe { zeroed() };
        let mut controls = [(); 3].map(|()| Control::new(0, 0, 0));
        let mut data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let mut message =
            message(&mut from, size_of::<SocketAddrStorage>() as _, &mut data, &mut controls);
        // SAFETY: the message points to locals and to `buffer`, each with its length.
        let length = unsafe { libc::recvmsg(self.socket.as_raw_fd(), &mut message, 0) };
        let length = usize::try_from(length).ok()?;
        // SAFETY: the kernel has written an address of this length.
        let from = unsafe { SocketAddrAny::read(&from, message.msg_namelen) };
        let (from, to) = (from.try_into().ok()?, self.local);
        let mut arrival =
            Arrival { from, to, length, segment: None, traffic_class: 0, hop_limit: 0 };
        for Control { header, value } in controls {
            match (header.cmsg_level, header.cmsg_type) {
                // This one is a byte, and the others are integers.
                (IPPROTO_IP, libc::IP_TOS) => arrival.traffic_class = value.to_ne_bytes()[0],
                (IPPROTO_IPV6, libc::IPV6_TCLASS) => arrival.traffic_class = value as u8,
                (IPPROTO_IP, libc::IP_TTL) | (IPPROTO_IPV6, libc::IPV6_HOPLIMIT) => {
                    arrival.hop_limit = value as u8;
                }
                (IPPROTO_UDP, UDP_GRO) => arrival.segment = NonZero::new(value as usize),
                _ => {}
            }
        }
        Some(arrival)
    }
}

fn unbound(like: SocketAddr) -> io::Result<Private<UdpSocket>> {
    let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Private::open(|| Ok(rustix::net::socket_with(family, SocketType::DGRAM, flags, None)?.into()))
}

/// A multicast request that names the interface by its index, so that the routing table is not
/// consulted.
fn on_interface(group: Ipv4Addr, interface: u32) -> libc::ip_mreqn {
    libc::ip_mreqn {
        imr_multiaddr: libc::in_addr { s_addr: group.to_bits().to_be() },
        imr_address: libc::in_addr { s_addr: libc::INADDR_ANY },
        imr_ifindex: interface as c_int,
    }
}

fn message(
    address: *mut SocketAddrStorage,
    address_length: u32,
    data: &mut libc::iovec,
    controls: &mut [Control],
) -> libc::msghdr {
    // SAFETY: it is all integers and raw pointers.
    let mut message: libc::msghdr = unsafe { zeroed() };
    (message.msg_name, message.msg_namelen) = (address.cast(), address_length);
    (message.msg_iov, message.msg_iovlen) = (data, 1);
    message.msg_controllen = size_of_val(controls) as _;
    message.msg_control = controls.as_mut_ptr().cast();
    message
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
