//! Builds the network headers that go with a UD packet. On RoCE, a receive starts with the packet's
//! IP header, which we rebuild because a socket does not deliver it. On a simulated InfiniBand
//! subnet, a `LinkHeader` carries what the LRH and GRH would.

use std::net::IpAddr;

use ibcm_mad::{Gid, GlobalRoute, Lid};

/// The room at the start of every receive, which a GRH or an IPv6 header fills.
pub const GRH_SIZE: usize = 40;
/// The length of a [`LinkHeader`] with no GRH.
const LOCAL: usize = 8;
pub const MAX_LINK_HEADER: usize = LOCAL + GRH_SIZE;

const IPV4_HEADER: usize = 20;
const UDP_HEADER: usize = 8;
const UDP: u8 = 17;
/// The GRH's next-header value for InfiniBand's transport headers.
const TRANSPORT: u8 = 0x1b;

/// What the IP header of a packet said.
#[derive(Clone, Copy, Debug)]
pub struct IpHeader {
    pub from: IpAddr,
    pub to: IpAddr,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// The length of the UDP payload.
    pub length: usize,
}

impl IpHeader {
    /// Rebuilds the IP header for the first 40 bytes of a receive. An IPv4 header takes the last
    /// 20, where rdma-core's `ibv_init_ah_from_wc` looks for it. The identification and the flow
    /// label are 0, because a socket hides them.
    pub fn header(&self) -> [u8; GRH_SIZE] {
        let Self { traffic_class, hop_limit, .. } = *self;
        let length = UDP_HEADER + self.length;
        let (IpAddr::V4(from), IpAddr::V4(to)) = (self.from, self.to) else {
            let gid = self.to.into();
            let route = GlobalRoute { gid, traffic_class, hop_limit, ..Default::default() };
            return version_6(self.from.into(), &route, length, UDP);
        };
        let mut room = [0; GRH_SIZE];
        let header = &mut room[GRH_SIZE - IPV4_HEADER..];
        let [high, low] = ((IPV4_HEADER + length) as u16).to_be_bytes();
        header[..10].copy_from_slice(&[
            0x45,
            traffic_class,
            high,
            low,
            0,
            0,
            0x40,
            0,
            hop_limit,
            UDP,
        ]);
        header[12..16].copy_from_slice(&from.octets());
        header[16..].copy_from_slice(&to.octets());
        let sum = header.as_chunks().0.iter().fold(0, |sum: u16, word| {
            let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(*word));
            sum + u16::from(carry)
        });
        header[10..12].copy_from_slice(&(!sum).to_be_bytes());
        room
    }
}

/// The GRH of a packet that has `length` bytes after it.
pub fn global(from: Gid, route: &GlobalRoute, length: usize) -> [u8; GRH_SIZE] {
    version_6(from, route, length, TRANSPORT)
}

fn version_6(from: Gid, route: &GlobalRoute, length: usize, next: u8) -> [u8; GRH_SIZE] {
    let first = 6 << 28 | u32::from(route.traffic_class) << 20 | route.flow_label & 0xf_ffff;
    let [high, low] = (length as u16).to_be_bytes();
    let mut header = [0; GRH_SIZE];
    header[..4].copy_from_slice(&first.to_be_bytes());
    header[4..8].copy_from_slice(&[high, low, next, route.hop_limit]);
    header[8..24].copy_from_slice(&from.0);
    header[24..].copy_from_slice(&route.gid.0);
    header
}

/// What the LRH and GRH would say. On a simulated subnet it goes ahead of a datagram's data.
#[derive(Clone, Copy, Default)]
pub struct LinkHeader {
    pub source: Lid,
    pub destination: Lid,
    pub service_level: u8,
    pub global: Option<[u8; GRH_SIZE]>,
}

impl LinkHeader {
    pub fn length(&self) -> usize {
        if self.global.is_some() { MAX_LINK_HEADER } else { LOCAL }
    }

    pub fn destination_gid(&self) -> Option<Gid> {
        self.global?.last_chunk().copied().map(Gid)
    }

    pub fn emit(&self, into: &mut [u8]) {
        into[..2].copy_from_slice(&self.source.0.to_be_bytes());
        into[2..4].copy_from_slice(&self.destination.0.to_be_bytes());
        into[4..LOCAL].copy_from_slice(&[self.service_level, self.global.is_some().into(), 0, 0]);
        if let Some(global) = &self.global {
            into[LOCAL..MAX_LINK_HEADER].copy_from_slice(global);
        }
    }

    /// The header, and the data after it.
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (local, rest) = bytes.split_first_chunk::<LOCAL>()?;
        let lid = |at: usize| Lid(u16::from_be_bytes([local[at], local[at + 1]]));
        let (global, data) = match local[5] {
            0 => (None, rest),
            _ => rest.split_first_chunk().map(|(global, data)| (Some(*global), data))?,
        };
        let service_level = local[4] & 0xf;
        Some((Self { source: lid(0), destination: lid(2), service_level, global }, data))
    }
}
