//! The host that lives in the process, and owns its ports alone.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_addr::{NeighbourWatch, ResolveError, scoped};
use ibcm_cm_core::{Link, PortId, Transmit, Via};
use ibcm_cm_id::{Binding, IdKey, PathQuery, Resolution};
use ibcm_datapath::Device;
use ibcm_mad::cm::{CmMad, Message, RejectReason};
use ibcm_mad::port::{Envelope, LinkLayer, MadPort, UmadError};
use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use crate::outbox::{Outbox, Outlet, count_unsent};
use crate::port::{Claim, Kind, Port};
use crate::port_space::PortNumbers;
use crate::roce::Roce;
use crate::wakeup::time_until;
use crate::{Devices, Error, Host, Input, PortReport, Result, Wakeup};

/// The most MADs taken from one port before the others get their turn.
const MADS_PER_TURN: usize = 128;
const WAKEUP: u64 = u64::MAX;
const NEIGHBOURS: u64 = u64::MAX - 1;

/// Puts something around each port's MADs, such as faults or a tap.
pub type PortWrapper = Box<dyn Fn(Arc<dyn MadPort>) -> Arc<dyn MadPort> + Send + Sync>;

/// What a [`LocalHost`] is opened with.
#[derive(Default)]
#[non_exhaustive]
pub struct Settings {
    /// Which ports to use.
    pub devices: Devices,
    /// Whether to connect by RoCE v1 where a port has both versions and no gateway is in the way.
    pub prefer_roce_v1: bool,
    /// The first is the innermost.
    pub wrappers: Vec<PortWrapper>,
}

/// An address that is resolved but for its next hop.
struct Unconfirmed {
    id: IdKey,
    resolution: Resolution,
    next_hop: std::net::IpAddr,
}

/// The host that lives in the process.
pub struct LocalHost {
    ports: Vec<Port>,
    /// By port, for those whose MADs go through the outbox.
    outlets: Vec<OnceLock<Arc<Outlet>>>,
    outbox: OnceLock<Outbox>,
    /// Held while a port is being claimed.
    wrappers: Mutex<Vec<PortWrapper>>,
    numbers: Mutex<PortNumbers>,
    roce: Roce,
    neighbours: Mutex<NeighbourWatch<Unconfirmed>>,
    epoll: OwnedFd,
    wakeup: Wakeup,
    unsent: Arc<AtomicU64>,
}

impl LocalHost {
    /// Finds the ports. No hardware port is claimed until it is used.
    pub fn open(settings: Settings) -> Result<Self> {
        let ports = Port::select(settings.devices)?;
        let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(io::Error::from)?;
        let (wakeup, neighbours) = (Wakeup::new()?, NeighbourWatch::open()?);
        watch(&epoll, &wakeup, WAKEUP)?;
        watch(&epoll, &neighbours, NEIGHBOURS)?;
        let host = Self {
            outlets: ports.iter().map(|_| OnceLock::new()).collect(),
            ports,
            outbox: OnceLock::new(),
            wrappers: Mutex::new(settings.wrappers),
            numbers: Mutex::new(PortNumbers::new()),
            roce: Roce::open(settings.prefer_roce_v1)?,
            neighbours: Mutex::new(neighbours),
            epoll,
            wakeup,
            unsent: Arc::default(),
        };
        // A soft device is ours already, so nobody else would answer for it.
        for port in host.ports.iter().filter(|port| !matches!(port.kind, Kind::Hardware(_))) {
            host.claim(port)?;
        }
        Ok(host)
    }

    fn port(&self, id: PortId) -> &Port {
        &self.ports[usize::from(id.0)]
    }

    fn claim<'a>(&self, port: &'a Port) -> Result<&'a Claim> {
        let wrappers = self.wrappers.lock();
        if let Some(claim) = port.claim.get() {
            return Ok(claim);
        }
        let mut claim = port.open(&self.ports)?;
        claim.mads = wrappers.iter().fold(claim.mads, |mads, wrap| wrap(mads));
        let mut outlet = None;
        if let Kind::Hardware(tables) = &port.kind
            && port.tables().status()?.link_layer == LinkLayer::Ethernet
        {
            if self.outbox.get().is_none() {
                let outbox = Outbox::start(self.unsent.clone())?;
                self.outbox.get_or_init(|| outbox);
            }
            outlet = Some(Outlet { id: port.id, tables: tables.clone(), mads: claim.mads.clone() });
        }
        watch(&self.epoll, &*claim.mads, port.id.0.into())?;
        outlet.map(|outlet| self.outlets[usize::from(port.id.0)].get_or_init(|| Arc::new(outlet)));
        Ok(port.claim.get_or_init(|| claim))
    }

    /// A link that is down takes its routes and GIDs along, and an iWARP device never has any.
    /// If that is so of every port, it is the better explanation.
    fn explain(&self, error: Error) -> Error {
        let fault = |port: &Port| match &port.kind {
            Kind::Hardware(hardware) if hardware.is_iwarp().unwrap_or(false) => {
                Some(Error::Claim { port: port.name.clone(), cause: UmadError::Iwarp })
            }
            _ => port.active_status().err(),
        };
        let unplaced = matches!(
            error,
            Error::Resolve(ResolveError::NoRoute { .. } | ResolveError::NoGid { .. })
        );
        let faults: Option<Vec<Error>> =
            unplaced.then(|| self.ports.iter().map(fault).collect()).flatten();
        faults.and_then(|faults| faults.into_iter().next()).unwrap_or(error)
    }

    /// Returns whether more may be waiting.
    fn read_mads(&self, port: &Port, into: &mut Vec<Input>) -> bool {
        let Some(claim) = port.claim.get() else { return true };
        for _ in 0..MADS_PER_TURN {
            let Envelope { peer, bytes } = match claim.mads.receive() {
                Ok(Some(mad)) => mad,
                Ok(None) => return false,
                Err(cause) => {
                    // Its descriptor would be readable for ever.
                    tracing::error!("{} receives no more MADs: {cause}", port.name);
                    epoll::delete(&self.epoll, &*claim.mads).ok();
                    return false;
                }
            };
            let message = CmMad::parse(&bytes).map(|mad| mad.message);
            tracing::debug!(
                "{} received {}",
                port.name,
                message.as_ref().map_or("a malformed MAD", Message::name)
            );
            let arrival = match message {
                Ok(Message::Request(request)) => {
                    self.roce.arrival(port, claim.local, &peer, &request)
                }
                _ => Err(RejectReason::Unsupported),
            };
            into.push(Input::Mad { via: Via { port: port.id, peer }, bytes, arrival });
        }
        true
    }

    fn read_neighbours(&self, into: &mut Vec<Input>) {
        let settled = self.neighbours.lock().settle(&self.roce.routes);
        into.extend(settled.into_iter().map(
            |(Unconfirmed { id, resolution, next_hop }, answered)| {
                Input::Resolved(
                    id,
                    if answered {
                        Ok(resolution)
                    } else {
                        Err(ResolveError::Absent(next_hop).into())
                    },
                )
            },
        ));
    }
}

fn watch(epoll: &OwnedFd, source: impl std::os::fd::AsFd, token: u64) -> io::Result<()> {
    Ok(epoll::add(epoll, source, EventData::new_u64(token), EventFlags::IN)?)
}

impl Host for LocalHost {
    fn bind(&self, address: SocketAddr) -> Result<Binding> {
        let port = if address.ip().is_unspecified() {
            None
        } else {
            Some(
                self.roce.owner(&self.ports, address).map_err(|error| self.explain(error))?.port.id,
            )
        };
        Ok(Binding { address: self.numbers.lock().take(address)?, port })
    }

    fn listen(&self, binding: &Binding) -> Result<()> {
        let covered = self.ports.iter().filter(|port| binding.port.is_none_or(|id| id == port.id));
        let (claimed, mut failures): (Vec<_>, Vec<_>) =
            covered.map(|port| self.claim(port)).partition(Result::is_ok);
        if claimed.is_empty() {
            return failures.swap_remove(0).map(drop);
        }
        for failure in failures.into_iter().filter_map(Result::err) {
            tracing::warn!("listening on the other ports only: {failure}");
        }
        Ok(())
    }

    fn release(&self, binding: &Binding) {
        self.numbers.lock().free(binding.address);
    }

    fn resolve(
        &self,
        id: IdKey,
        bound: SocketAddr,
        peer: SocketAddr,
        patience: Duration,
    ) -> Result<Poll<Resolution>> {
        let (source, route) =
            self.roce.depart(&self.ports, bound, peer).map_err(|error| self.explain(error))?;
        let port = self.claim(source.port)?.local;
        source.port.active_status()?;
        let scope = route.next_hop.map(|hop| hop.interface).or(ibcm_addr::scope_of(peer));
        let resolution = Resolution {
            port,
            local: scoped(route.source, 0, scope.unwrap_or(0)),
            source: source.entry,
            destination: peer.ip().into(),
            hop_limit: route.hop_limit,
        };
        let waiter = Unconfirmed {
            id,
            resolution,
            next_hop: route.next_hop.map_or(peer.ip(), |hop| hop.address),
        };
        match self.neighbours.lock().watch(&self.roce.routes, &route, patience, waiter)? {
            Some(known) => Ok(Poll::Ready(known.resolution)),
            None => {
                // The receiving thread has a new deadline to keep.
                self.wake();
                Ok(Poll::Pending)
            }
        }
    }

    fn path(&self, _: IdKey, query: &PathQuery, _: Duration) -> Result<Poll<Link>> {
        self.roce.path(self.port(query.resolution.port.id), query).map(Poll::Ready)
    }

    fn device(&self, port: PortId) -> Result<Device> {
        Ok(self.claim(self.port(port))?.device.clone())
    }

    fn send(&self, Transmit { via, mad }: Transmit) {
        let port = self.port(via.port);
        tracing::debug!("{} sends {}", port.name, mad.message.name());
        let envelope = Envelope { peer: via.peer, bytes: mad.encode() };
        if let (Some(outbox), Some(outlet)) =
            (self.outbox.get(), self.outlets[usize::from(via.port.0)].get())
        {
            outbox.send(outlet, envelope);
        } else if let Some(Err(cause)) = port.claim.get().map(|claim| claim.mads.send(&envelope)) {
            count_unsent(&self.unsent, cause);
        }
    }

    fn unsent(&self) -> u64 {
        self.unsent.load(Relaxed)
    }

    fn flush(&self, deadline: Instant) {
        self.outbox.get().inspect(|outbox| outbox.flush(deadline));
    }

    fn receive(&self, deadline: Option<Instant>, into: &mut Vec<Input>) -> io::Result<bool> {
        let patience_ends = self.neighbours.lock().next_deadline();
        let timeout = time_until(deadline.into_iter().chain(patience_ends).min());
        let mut ready = Vec::with_capacity(self.ports.len() + 2);
        match epoll::wait(&self.epoll, spare_capacity(&mut ready), timeout.as_ref()) {
            // As after SIGSTOP and SIGCONT, when there is all the more to read.
            Err(Errno::INTR) => return Ok(true),
            outcome => outcome?,
        };
        let mut more = false;
        for token in ready.iter().map(|event| event.data.u64()) {
            match token {
                WAKEUP => self.wakeup.clear(),
                NEIGHBOURS => self.read_neighbours(into),
                port => more |= self.read_mads(&self.ports[port as usize], into),
            }
        }
        if patience_ends.is_some_and(|end| end <= Instant::now()) {
            self.read_neighbours(into);
        }
        Ok(more)
    }

    fn wake(&self) {
        self.wakeup.raise();
    }

    fn survey(&self) -> Vec<PortReport> {
        let _no_claim_meanwhile = self.wrappers.lock();
        self.ports.iter().map(Port::report).collect()
    }
}
