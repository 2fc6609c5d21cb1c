//! The host that lives in the process, and owns its ports alone.

mod addressing;
mod changes;
mod claiming;
mod datagrams;
mod receiving;
mod serving;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::addr::{ChangeWatch, NeighbourWatch};
use addressing::Unconfirmed;
use ibcm_cm_core::id::{Address, Binding, FoundPaths, IdKey, PathQuery, Resolution, Sharing};
use ibcm_cm_core::{Link, PortId, Transmit};
use ibcm_datapath::Device;
use ibcm_mad::cm::PortSpace;
use ibcm_mad::port::Envelope;
use ibcm_mad::{Gid, Pkey};
use ibcm_mcast::Group;
use ibcm_sys::{Mutex, Private};
use receiving::Source;
use rustix::event::epoll::{self, CreateFlags};

use crate::ipoib::Interface;
use crate::memo::Calm;
use crate::outbox::{Outbox, count_unsent};
use crate::port::{Kind, Port};
use crate::port_space::PortNumbers;
use crate::ports::{Ports, Selection};
use crate::resolvers::Resolvers;
use crate::roce::Roce;
use crate::subnet::{State, Subnet};
use crate::{
    Capture, DatagramTerms, Host, Input, Joining, Losses, News, Paths, PortReport, PortWrapper,
    Result, Settings,
};
use ibcm_sys::Wakeup;

const BROADCAST_PATIENCE: Duration = Duration::from_secs(15);
const FLUSH_STEP: Duration = Duration::from_millis(10);
/// A path that is younger than this is not to blame for a silence.
const FRESH_PATH: Duration = Duration::from_secs(2);

/// The host that lives in the process.
pub struct LocalHost {
    ports: Mutex<Ports>,
    selection: Mutex<Selection>,
    /// When to look for devices that have come or gone, and the pause after that.
    next_look: Mutex<Option<(Instant, Duration)>>,
    claims_all: OnceLock<()>,
    news: Mutex<Vec<News>>,
    outbox: OnceLock<Outbox>,
    /// Held while a port is being claimed.
    wrappers: Mutex<Vec<PortWrapper>>,
    capture: Option<Arc<Capture>>,
    numbers: Mutex<PortNumbers>,
    roce: Roce,
    igmp: Mutex<HashMap<(IdKey, Address), Private<UdpSocket>>>,
    resolvers: Resolvers,
    subnet_settings: ibcm_sa_client::Settings,
    neighbours: Mutex<NeighbourWatch<Unconfirmed>>,
    epoll: Private<OwnedFd>,
    wakeup: Wakeup,
    unsent: Arc<AtomicU64>,
}

impl LocalHost {
    /// Finds the ports. No hardware port is claimed until it is used.
    pub fn open(settings: Settings) -> Result<Self> {
        let Settings { devices, beside_kernel: is_beside_kernel, is_borrowed, numbers, .. } =
            settings;
        let mut selection = Selection { devices, is_beside_kernel, is_borrowed, numbers };
        // First, so that no change falls between.
        let calm = Calm::new(selection.is_hardware().then(ChangeWatch::open).transpose()?);
        let ports = selection.open()?;
        let epoll =
            Private::open(|| epoll::create(CreateFlags::CLOEXEC)).map_err(io::Error::from)?;
        for descriptor in calm.descriptors() {
            Source::Changes.watch(&epoll, descriptor)?;
        }
        let (wakeup, neighbours) = (Wakeup::new()?, NeighbourWatch::open()?);
        Source::Wakeup.watch(&epoll, &wakeup)?;
        Source::Neighbours.watch(&epoll, &neighbours)?;
        let host = Self {
            ports: Mutex::new(ports.clone()),
            selection: Mutex::new(selection),
            next_look: Mutex::default(),
            claims_all: OnceLock::new(),
            news: Mutex::default(),
            outbox: OnceLock::new(),
            wrappers: Mutex::new(settings.wrappers),
            capture: settings.capture,
            numbers: Mutex::new(PortNumbers::new()),
            roce: Roce::open(settings.prefer_roce_v1, calm)?,
            resolvers: Resolvers { hosts: settings.hosts, given: settings.addresses },
            subnet_settings: settings.subnet,
            igmp: Mutex::default(),
            neighbours: Mutex::new(neighbours),
            epoll,
            wakeup,
            unsent: Arc::default(),
        };
        // A device in software is ours already, so nobody else would answer for it.
        for port in ports.iter().filter(|port| !matches!(port.kind, Kind::Hardware(_))) {
            host.claim(port)?;
        }
        Ok(host)
    }

    fn ports(&self) -> Ports {
        self.ports.lock().clone()
    }

    fn port(&self, id: PortId) -> Result<Arc<Port>> {
        self.ports().by_id(id).cloned()
    }

    fn port_ids(&self) -> Vec<PortId> {
        self.ports().iter().map(|port| port.id).collect()
    }

    /// Like [`Host::stand_in`], among some ports.
    pub fn stand_in_on(&self, ports: &[PortId], peer: Address) -> Address {
        let means_us = peer.ip().is_some() && peer.is_wildcard()
            || is_loopback(peer) && !self.has_loopback_peers();
        let ours = means_us.then(|| self.first_address_on(ports, peer.wildcard()).ok()).flatten();
        ours.filter(|ours| ours.wildcard() == peer.wildcard())
            .map_or(peer, |ours| ours.with_port(peer.port()))
    }

    /// To a soft device on loopback, other loopback addresses are other devices.
    fn has_loopback_peers(&self) -> bool {
        self.ports().iter().filter_map(|port| port.soft_address()).any(|ip| ip.is_loopback())
    }
}

fn is_loopback(address: Address) -> bool {
    address.ip().is_some_and(|ip| ip.is_loopback())
}

impl Host for LocalHost {
    fn bind(&self, address: Address, space: PortSpace, sharing: Sharing) -> Result<Binding> {
        (!address.is_wildcard()).then(|| self.roce.calm.look());
        let port = match (!address.is_wildcard()).then(|| self.owner(address)).transpose() {
            Err(_) if is_loopback(address) => None,
            owner => owner?.map(|port| port.id),
        };
        self.numbers.lock().take(address, space, port, sharing)
    }

    fn stand_in(&self, peer: Address) -> Address {
        self.stand_in_on(&self.port_ids(), peer)
    }

    fn listen(&self, binding: &Binding) -> Result<()> {
        // It is the address of some other soft device, and nothing would ever arrive.
        if binding.is_loopback() && self.has_loopback_peers() {
            self.owner(binding.address)?;
        }
        let ports = self.ports();
        binding.port.map(|id| ports.by_id(id)).transpose()?;
        let covered = ports.iter().filter(|port| binding.port.is_none_or(|id| id == port.id));
        let (claimed, mut failures): (Vec<_>, Vec<_>) =
            covered.map(|port| self.claim(port)).partition(Result::is_ok);
        if claimed.is_empty() && !failures.is_empty() {
            return failures.swap_remove(0).map(drop);
        }
        for failure in failures.into_iter().filter_map(Result::err) {
            tracing::warn!("listening on the other ports only: {failure}");
        }
        self.numbers.lock().listen(binding)
    }

    fn release(&self, binding: &Binding) {
        self.numbers.lock().free(binding);
    }

    fn resolve(
        &self,
        id: IdKey,
        bound: Address,
        peer: Address,
        pkey: Option<Pkey>,
        patience: Duration,
    ) -> Result<Poll<Resolution>> {
        self.find_ends(id, bound, peer, pkey, patience)
    }

    fn path(&self, id: IdKey, query: &PathQuery, patience: Duration) -> Result<Poll<FoundPaths>> {
        self.find_paths(id, query, patience)
    }

    fn link(&self, paths: &Paths) -> Result<Link> {
        self.link_along(paths)
    }

    fn doubt(&self, link: &Link) {
        for (_, subnet) in self.ports().subnets().filter(|(port, _)| port.id == link.port.id) {
            subnet.with(|state, now| {
                state.client.forget_paths(link.path.destination, now - FRESH_PATH);
                state.interfaces.iter_mut().for_each(|own| own.forget(link.path.destination));
            });
        }
    }

    fn look_up(&self, name: &str) -> Option<(Gid, Vec<IpAddr>)> {
        let gid = self.resolvers.hosts.gid_of_name(name)?;
        Some((gid, self.resolvers.hosts.addresses_of(gid).collect()))
    }

    fn device(&self, port: PortId) -> Result<Device> {
        Ok(self.claim(&*self.port(port)?)?.device.clone())
    }

    fn send(&self, Transmit { via, mad }: Transmit) {
        let port = match self.port(via.port) {
            Ok(port) => port,
            Err(cause) => return count_unsent(&self.unsent, cause),
        };
        tracing::debug!("{} sends {}", port.name, mad.message.name());
        let envelope = Envelope { peer: via.peer, bytes: mad.encode() };
        let Some(claim) = port.claim.get() else { return };
        if let Some((outbox, outlet)) = self.outbox.get().zip(claim.outlet.as_ref()) {
            outbox.send(outlet, envelope);
        } else if let Some(Err(cause)) = claim.mads.as_ref().map(|mads| mads.send(&envelope)) {
            count_unsent(&self.unsent, cause);
        }
    }

    fn losses(&self) -> Losses {
        let frames = |(_, subnet): (_, &Subnet)| {
            subnet.with(|state, _| {
                state.interfaces.iter().map(Interface::malformed_frames).sum::<u64>()
            })
        };
        let ports = self.ports();
        let claims = ports.iter().filter_map(|port| port.claim.get());
        Losses {
            unsent: self.unsent.load(Relaxed),
            malformed_frames: self.ports().subnets().map(frames).sum(),
            wrong_keys: claims.filter_map(|claim| claim.device.wrong_keys()).sum(),
        }
    }

    fn datagram_terms(
        &self,
        port: PortId,
        local: Address,
        pkey: Option<Pkey>,
        space: PortSpace,
    ) -> Result<DatagramTerms> {
        let deadline = Instant::now() + BROADCAST_PATIENCE;
        let port = self.port(port)?;
        let (terms, subnet) = self.terms_of_port(&port, local, pkey, space)?;
        let Some(subnet) = subnet else { return Ok(terms) };
        let ask = |state: &mut State, now| state.groups.broadcast(now, terms.pkey, deadline);
        Ok(terms.in_group(&subnet.wait(|| self.wake(), ask)?))
    }

    fn first_address(&self, wildcard: Address) -> Result<Address> {
        self.first_address_on(&self.port_ids(), wildcard)
    }

    fn gid_index(&self, port: PortId, gid: Gid) -> Option<u8> {
        let port = self.port(port).ok()?;
        let on_ethernet =
            || Some(self.roce.owner(&self.ports(), (gid.to_ip(), 0).into()).ok()?.entry);
        Some(if port.is_infiniband { port.entry(gid) } else { on_ethernet() }?.index)
    }

    fn join(&self, id: IdKey, joining: &Joining, patience: Duration) -> Result<Poll<Group>> {
        self.join_group(id, joining, patience)
    }

    fn leave(&self, id: IdKey, group: Address) {
        self.leave_group(id, group);
    }

    fn flush(&self, deadline: Instant) {
        for (_, subnet) in self.ports().subnets() {
            subnet.with(|state, now| {
                state.interfaces.clear();
                state.groups.shut_down(now);
            });
        }
        // The receiving thread may have stopped, and a lost leave would stay at the SA.
        let is_leaving = || {
            self.ports()
                .subnets()
                .any(|(_, subnet)| subnet.with(|state, _| !state.groups.is_idle()))
        };
        while is_leaving() && Instant::now() < deadline {
            self.wait_for_input(Some(Instant::now() + FLUSH_STEP), &mut Vec::new()).ok();
        }
        self.ports()
            .subnets()
            .for_each(|(_, subnet)| subnet.with(|state, now| state.client.shut_down(now)));
        self.drain(deadline);
    }

    fn receive(&self, deadline: Option<Instant>, into: &mut Vec<Input>) -> io::Result<bool> {
        self.wait_for_input(deadline, into)
    }

    fn wake(&self) {
        self.wakeup.raise();
    }

    fn port_names(&self) -> Vec<(PortId, String)> {
        self.ports().iter().map(|port| (port.id, port.name.clone())).collect()
    }

    fn interface_with(&self, address: SocketAddr) -> Option<u32> {
        self.roce.routes.interface_with(address)
    }

    fn take_news(&self) -> Vec<News> {
        std::mem::take(&mut self.news.lock())
    }

    fn survey(&self) -> Vec<PortReport> {
        self.survey_of(&self.port_ids())
    }
}
