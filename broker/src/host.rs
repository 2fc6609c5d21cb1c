//! [`Host`], the one interface through which a stack in the crate `ibcm` reaches its ports.
//!
//! It forwards each call to a [`LocalHost`] if the process owns the ports, or to a [`Client`] if a
//! broker does.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_cm_core::id::{Address, Binding, FoundPaths, IdKey, PathQuery, Resolution, Sharing};
use ibcm_cm_core::{CommIds, Link, PortId, Versions};
use ibcm_datapath::Device;
use ibcm_host::Error::Inherited;
use ibcm_host::{
    DatagramParams, Input, JoinRequest, LocalHost, Losses, Paths, PortReport, Reach, Result,
    Settings,
};
use ibcm_mad::cm::PortSpace;
use ibcm_mad::port::Envelope;
use ibcm_mad::{Gid, Pkey, Qpn};
use ibcm_mcast::Group;
use ibcm_sys::Poller;

use crate::{Client, Error, SharedDevices, Slot};

/// The ports of a stack.
#[expect(clippy::large_enum_variant, reason = "a stack has one, and never moves it")]
pub enum Host {
    /// This process owns the ports.
    Local(LocalHost),
    /// A broker owns the ports.
    Brokered(Client),
    /// The ports belong to the parent from which this process was forked, so every call fails.
    Inherited,
}

/// Defines methods that forward to the [`LocalHost`] or [`Client`] method of the same name. The
/// expression after `=` is the result for an inherited host.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $inherited:expr;)+) => {$(
        #[doc = concat!("See [`LocalHost::", stringify!($name), "`].")]
        #[inline]
        pub fn $name(&self, $($argument: $type),*) -> $result {
            match self {
                Self::Local(host) => host.$name($($argument),*),
                Self::Brokered(client) => client.$name($($argument),*),
                Self::Inherited => $inherited,
            }
        }
    )+};
}

impl Host {
    /// Uses the broker at `socket` if one lives there and serves any of the ports that are asked
    /// for, and then only its ports. Otherwise the process has the ports itself.
    pub fn open(
        settings: Settings,
        socket: &Path,
        shared_devices: Option<SharedDevices>,
    ) -> crate::Result<Self> {
        match Client::find(&settings, socket, shared_devices.is_some()) {
            Ok(Some(found)) => {
                Ok(Self::Brokered(Client::enter(found, socket, settings, shared_devices)?))
            }
            Ok(None) => Ok(Self::Local(LocalHost::open(settings)?)),
            // The socket file may be stale, or its broker may serve other ports. So the denial is
            // reported only if this process cannot use any port by itself.
            Err(denial @ Error::Denied(_)) => {
                let host = LocalHost::open(settings)?;
                let is_of_use = host.survey().iter().any(|port| port.obstacle.is_none());
                if is_of_use { Ok(Self::Local(host)) } else { Err(denial) }
            }
            Err(other) => Err(other),
        }
    }

    /// The slot in which this process must pick its comm IDs, if it uses a broker.
    pub fn slot(&self) -> Option<Slot> {
        if let Self::Brokered(client) = self { Some(client.slot()) } else { None }
    }

    /// Tells a broker that a connection or request is over.
    pub fn forget(&self, ids: CommIds) {
        if let Self::Brokered(client) = self {
            client.forget(ids);
        }
    }

    /// The type of service for a port's connections that set none.
    #[inline]
    pub fn default_tos(&self, port: PortId) -> u8 {
        match self {
            Self::Local(host) => host.default_tos(port, None),
            Self::Brokered(client) => client.default_tos(port),
            Self::Inherited => 0,
        }
    }

    /// See [`LocalHost::poller`].
    #[inline]
    pub fn poller(&self) -> Option<&Arc<Poller>> {
        match self {
            Self::Local(host) => Some(host.poller()),
            Self::Brokered(client) => Some(client.poller()),
            Self::Inherited => None,
        }
    }

    /// See [`LocalHost::read`]. It fails if the broker has dismissed us.
    pub fn read(&self, token: u64, into: &mut Vec<Input>) -> io::Result<bool> {
        match self {
            Self::Local(host) => Ok(host.read(token, into)),
            Self::Brokered(client) => client.read(token, into).map_err(io::Error::other),
            Self::Inherited => Ok(false),
        }
    }

    /// See [`LocalHost::handle_timers`]. It fails if the broker has dismissed us.
    pub fn handle_timers(&self, now: Instant, into: &mut Vec<Input>) -> io::Result<()> {
        match self {
            Self::Local(host) => host.handle_timers(now, into),
            Self::Brokered(client) => client.handle_timers(now, into).map_err(io::Error::other)?,
            Self::Inherited => {}
        }
        Ok(())
    }

    forward! {
        next_deadline() -> Option<Instant> = None;
        send(port: PortId, mad: &Envelope) -> () = ();
        flush(deadline: Instant) -> () = ();

        bind(address: Address, space: PortSpace, sharing: Sharing) -> Result<Binding> = Err(Inherited);
        listen(binding: &Binding) -> Result<()> = Err(Inherited);
        release(binding: &Binding) -> () = ();

        effective_peer(peer: Address) -> Address = peer;
        first_address(wildcard: Address) -> Result<Address> = Err(Inherited);
        look_up(name: &str) -> Option<(Gid, Vec<IpAddr>)> = None;
        resolve(id: IdKey, bound: Address, peer: Address, pkey: Option<Pkey>, timeout: Duration)
            -> Result<Poll<Arc<Resolution>>> = Err(Inherited);
        path(id: IdKey, query: &PathQuery, timeout: Duration) -> Result<Poll<FoundPaths>> = Err(Inherited);
        link(paths: &Paths) -> Result<Link> = Err(Inherited);
        invalidate_path(link: &Link) -> () = ();

        datagram_params(port: PortId, local: Address, pkey: Option<Pkey>, space: PortSpace)
            -> Result<DatagramParams> = Err(Inherited);
        join(id: IdKey, request: &JoinRequest, timeout: Duration) -> Result<Poll<Group>> = Err(Inherited);
        leave(id: IdKey, group: Address) -> () = ();

        device(port: PortId) -> Result<Device> = Err(Inherited);
        gid_index(port: PortId, gid: Gid) -> Option<u8> = None;
        service_level(port: PortId, gid_index: u8, traffic_class: u8) -> Option<u8> = None;
        interface_with(address: SocketAddr) -> Option<u32> = None;
        reach(port: PortId) -> Option<Reach> = None;
        versions(port: PortId, qpn: Option<Qpn>) -> Versions = Versions::Standard;
        port_names() -> Vec<(PortId, String)> = Vec::new();
        survey() -> Vec<PortReport> = Vec::new();
        losses() -> Losses = Losses::default();
    }
}
