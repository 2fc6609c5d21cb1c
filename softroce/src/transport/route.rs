//! Where a packet goes (`Route`), and the trait through which the transport sends it (`Wire`). The
//! driver implements `Wire` with sockets, and the tests with a simulated network.

use std::io;
use std::net::IpAddr;

use ibcm_mad::AddressVector;

use super::memory::AccessDenied;
use crate::error::invalid;
use crate::packet::{Buffer, Header};

pub const DEFAULT_HOP_LIMIT: u8 = 64;

/// What the IP header of a packet says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub address: IpAddr,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

impl Route {
    /// The route for `vector`, if a device at `local` can take it.
    pub fn new(vector: &AddressVector, local: IpAddr) -> io::Result<Self> {
        Self::among(vector, local, is_unicast)
    }

    /// The route of a datagram for `vector`, which may name a group.
    pub fn for_datagrams(vector: &AddressVector, local: IpAddr) -> io::Result<Self> {
        Self::among(vector, local, |address| is_unicast(address) || address.is_multicast())
    }

    fn among(
        vector: &AddressVector,
        local: IpAddr,
        allowed: fn(IpAddr) -> bool,
    ) -> io::Result<Self> {
        /// The ECN bits of the traffic class. We clear them, because we do not react to congestion
        /// marks.
        const ECN: u8 = 0b11;
        let global = vector.global.filter(|global| global.gid_index == 0).ok_or_else(|| {
            invalid(format!("soft:{local} needs an address with a GID, and GID index 0"))
        })?;
        let address = global.gid.to_ip();
        if address.is_ipv4() != local.is_ipv4() || !allowed(address) {
            return Err(invalid(format!(
                "soft:{local} cannot send to {address}; use a unicast address of its IP version"
            )));
        }
        Ok(Self {
            address,
            traffic_class: global.traffic_class & !ECN,
            hop_limit: match global.hop_limit {
                0 if address.is_multicast() => 1,
                0 => DEFAULT_HOP_LIMIT,
                limit => limit,
            },
        })
    }
}

pub fn is_unicast(address: IpAddr) -> bool {
    let broadcast = matches!(address, IpAddr::V4(address) if address.is_broadcast());
    !(broadcast || address.is_multicast() || address.is_unspecified())
}

/// A packet's header, the length of its data, and what fills that in.
pub type PacketSpec<'a> = (&'a Header, usize, &'a dyn Fn(&mut [u8]) -> Result<(), AccessDenied>);

/// Sends the transport's packets. It may lose them, and it never blocks.
pub trait Wire {
    /// Sends a packet, whose last four bytes are room for the ICRC.
    fn send(&mut self, route: &Route, packet: &mut [u8]);

    /// Sends a UD packet. UD has no resends, so this returns false if there is no room yet, and the
    /// caller tries again later.
    fn send_datagram(&mut self, route: &Route, packet: &mut [u8]) -> std::io::Result<bool> {
        self.send(route, packet);
        Ok(true)
    }

    /// Builds and sends an RC packet, unless filling in its data fails. A wire with no buffer of
    /// its own builds it in `scratch`. The wire may hold the packet back until the transport's call
    /// has returned.
    fn send_filled(
        &mut self,
        route: &Route,
        (header, length, fill): PacketSpec,
        scratch: &mut Buffer,
    ) -> Result<(), AccessDenied> {
        let (packet, start) = header.emit(length, scratch);
        fill(&mut packet[start..][..length])?;
        self.send(route, packet);
        Ok(())
    }
}
