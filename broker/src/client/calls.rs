//! The calls of a [`Host`](crate::Host), as messages to the broker.
//!
//! Each method stands in for the [`LocalHost`] method of the same name. A `Call` blocks until the
//! broker replies. A `Query` returns `Pending`, and its answer arrives in `receiving`.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_cm_core::id::{Address, Binding, FoundPaths, IdKey, PathQuery, Resolution, Sharing};
use ibcm_cm_core::{CommIds, Link, PortId, Versions, Via};
use ibcm_datapath::Device;
use ibcm_host::{
    DatagramParams, JoinRequest, LocalHost, Losses, Paths, PortReport, Reach, Result, name_of,
};
use ibcm_mad::cm::{CmMad, PortSpace};
use ibcm_mad::port::Envelope;
use ibcm_mad::{Gid, Pkey, Qpn};
use ibcm_mcast::Group;

use super::Client;
use super::receiving::REVIEW_PAUSE;
use crate::Error;
use crate::leases::is_leasable;
use crate::protocol::{Call, FromClient, Query, Reply};

const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
const LONGEST_NAME: usize = 255;
/// The pause between two calls for datagram parameters, while the broker waits for the subnet
/// administrator to describe the broadcast group.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(10);

/// Makes a call and unwraps the expected variant of `Reply`. Any other variant is an error.
macro_rules! reply {
    ($host:expr, $call:expr, $variant:ident) => {
        $host.call($call).and_then(|reply| match reply {
            Reply::$variant(value) => Ok(value),
            _ => Err(Error::Garbled.into()),
        })
    };
}

impl Client {
    fn call(&self, call: Call) -> Result<Reply> {
        Ok(self.conn.call(&call)?.0)
    }

    fn send_message(&self, message: FromClient<&[u8]>) {
        self.conn.with(|state| state.send_message(&message));
    }

    /// Sends a query, and remembers it so that it can be repeated after a restart or timed out.
    fn ask<T>(&self, id: IdKey, query: Query, timeout: Duration) -> Result<Poll<T>> {
        let timeout = timeout.min(MAX_TIMEOUT);
        self.conn.with(|state| {
            if state.next_review.is_none() {
                state.next_review = Some(Instant::now() + REVIEW_PAUSE);
                self.conn.poller.wake();
            }
            state.queries.insert(id, (query.clone(), Instant::now() + timeout));
            state.send_message(&FromClient::Ask(id, query, timeout));
        });
        Ok(Poll::Pending)
    }

    pub(crate) fn bind(
        &self,
        address: Address,
        space: PortSpace,
        sharing: Sharing,
    ) -> Result<Binding> {
        let leased = is_leasable(address, space, sharing).then(|| self.bind_leased(address, space));
        if let Some(binding) = leased.flatten() {
            return Ok(binding);
        }
        let (Reply::Binding(binding), mut state) =
            self.conn.call(&Call::Bind(address, space, sharing))?
        else {
            return Err(Error::Garbled.into());
        };
        state.bindings.entry(binding.service_id).or_default().push((binding, false));
        Ok(binding)
    }

    /// Binds an ephemeral port from the lease, which saves a round trip to the broker.
    fn bind_leased(&self, wildcard: Address, space: PortSpace) -> Option<Binding> {
        self.conn.with(|state| {
            let binding = state.leased.as_mut()?.take(wildcard, space);
            state.top_up_lease(wildcard, space);
            let binding = binding?;
            state.bindings.entry(binding.service_id).or_default().push((binding, false));
            Some(binding)
        })
    }

    pub(crate) fn effective_peer(&self, peer: Address) -> Address {
        let may_mean_us = peer.ip().is_some_and(|ip| ip.is_unspecified() || ip.is_loopback());
        may_mean_us
            .then(|| reply!(self, Call::EffectivePeer(peer), Address).ok())
            .flatten()
            .unwrap_or(peer)
    }

    pub(crate) fn listen(&self, binding: &Binding) -> Result<()> {
        // The broker must be told when a listener closes, so a leased port leaves the lease.
        if let Some(leased) = &self.conn.state.lock().leased {
            leased.leases.keep(binding);
        }
        let (_, mut state) = self.conn.call(&Call::Listen(*binding))?;
        let held = state.bindings.get_mut(&binding.service_id).into_iter().flatten();
        held.filter(|(held, _)| held == binding).for_each(|(_, listens)| *listens = true);
        Ok(())
    }

    pub(crate) fn release(&self, binding: &Binding) {
        self.conn.with(|state| {
            let mut all = state.bindings.remove(&binding.service_id).unwrap_or_default();
            if let Some(index) = all.iter().position(|(held, _)| held == binding) {
                all.swap_remove(index);
            }
            if !all.is_empty() {
                state.bindings.insert(binding.service_id, all);
            }
            if !state.leased.as_mut().is_some_and(|leased| leased.give_back(binding)) {
                state.send_message(&FromClient::Release(*binding));
            }
        });
    }

    pub(crate) fn resolve(
        &self,
        id: IdKey,
        bound: Address,
        peer: Address,
        pkey: Option<Pkey>,
        timeout: Duration,
    ) -> Result<Poll<Arc<Resolution>>> {
        match self.roce() {
            Some(roce) => roce.resolve(id, bound, peer, pkey, timeout),
            None => self.ask(id, Query::Resolve(bound, peer, pkey), timeout),
        }
    }

    pub(crate) fn path(
        &self,
        id: IdKey,
        query: &PathQuery,
        timeout: Duration,
    ) -> Result<Poll<FoundPaths>> {
        match self.roce() {
            Some(roce) => roce.path(id, query, timeout),
            None => self.ask(id, Query::Path(query.clone()), timeout),
        }
    }

    pub(crate) fn link(&self, paths: &Paths) -> Result<Link> {
        reply!(self, Call::Link(*paths), Link)
    }

    pub(crate) fn invalidate_path(&self, link: &Link) {
        self.send_message(FromClient::InvalidatePath(*link));
    }

    pub(crate) fn look_up(&self, name: &str) -> Option<(Gid, Vec<IpAddr>)> {
        if let Some(gid) = self.hosts.gid_of_name(name) {
            return Some((gid, self.hosts.addresses_of(gid).collect()));
        }
        match (name.len() <= LONGEST_NAME).then(|| self.call(Call::LookUp(name.into())))? {
            Ok(Reply::Host(gid, addresses)) => Some((gid, addresses)),
            _ => None,
        }
    }

    pub(crate) fn device(&self, port: PortId) -> Result<Device> {
        let shared = || Some(self.shared_devices.as_ref()?.ports.get(&port)?.0.clone());
        self.own
            .as_ref()
            .map_or_else(|| shared().ok_or(ibcm_host::Error::DeviceRemoved), |own| own.device(port))
    }

    pub(crate) fn send(&self, port: PortId, mad: &Envelope) {
        tracing::debug!("ibcmd is given {}", name_of(&CmMad::parse(&mad.bytes).ok()));
        match self.tap(port) {
            // If a wrapper fails, the MAD counts as lost on the wire.
            Some((_, tap)) => _ = tap.outer.send(mad),
            None => self.conn.send_mad(Via { port, peer: mad.peer }, &mad.bytes),
        }
    }

    pub(crate) fn losses(&self) -> Losses {
        let is_there = self.conn.state.lock().sockets.is_some();
        let shared =
            is_there.then(|| reply!(self, Call::Losses, Losses).ok()).flatten().unwrap_or_default();
        Losses { unsent: shared.unsent + self.conn.state.lock().unsent, ..shared }
    }

    pub(crate) fn datagram_params(
        &self,
        port: PortId,
        local: Address,
        pkey: Option<Pkey>,
        space: PortSpace,
    ) -> Result<DatagramParams> {
        loop {
            match self.call(Call::DatagramParams(port, local, pkey, space))? {
                Reply::DatagramParams(params) => return Ok(params),
                _ => std::thread::sleep(ASK_AGAIN_AFTER),
            }
        }
    }

    pub(crate) fn first_address(&self, wildcard: Address) -> Result<Address> {
        reply!(self, Call::FirstAddress(wildcard), Address)
    }

    pub(crate) fn gid_index(&self, port: PortId, gid: Gid) -> Option<u8> {
        reply!(self, Call::GidIndex(port, gid), GidIndex).ok()
    }

    pub(crate) fn join(
        &self,
        id: IdKey,
        request: &JoinRequest,
        timeout: Duration,
    ) -> Result<Poll<Group>> {
        let call = Call::Join(id, *request, timeout.min(MAX_TIMEOUT));
        let (reply, mut state) =
            self.conn.call(&call).inspect_err(|_| self.leave(id, request.group))?;
        let group = if let Reply::Group(group) = reply { Some(group) } else { None };
        state.groups.insert((id, request.group), (*request, group));
        Ok(group.map_or(Poll::Pending, Poll::Ready))
    }

    pub(crate) fn leave(&self, id: IdKey, group: Address) {
        self.conn.with(|state| {
            state.groups.remove(&(id, group));
            state.send_message(&FromClient::Leave(id, group));
        });
    }

    pub(crate) fn flush(&self, deadline: Instant) {
        self.conn.close(deadline);
    }

    pub(crate) fn survey(&self) -> Vec<PortReport> {
        let report = |(id, name): (PortId, String)| {
            let mut report = reply!(self, Call::Survey(id), Port).map_or_else(
                |error| PortReport::new(name, None, vec![], vec![], vec![], Some(error)),
                PortReport::from,
            );
            report.obstacle = report.obstacle.or_else(|| self.device(id).err());
            report.reach = self.reach(id).filter(|_| report.obstacle.is_none());
            report
        };
        self.port_names().into_iter().map(report).collect()
    }

    pub(crate) fn port_names(&self) -> Vec<(PortId, String)> {
        self.own
            .as_ref()
            .map_or_else(|| super::numbers(&self.conn.state.lock().ports), LocalHost::port_names)
    }

    pub(crate) fn reach(&self, port: PortId) -> Option<Reach> {
        self.conn.reach(port)
    }

    pub(crate) fn versions(&self, port: PortId, qpn: Option<Qpn>) -> Versions {
        match (&self.own, self.reach(port)) {
            (Some(own), reach) => own.versions_with(reach, port, qpn),
            (None, reach) => reach.map(|reach| reach.versions()).unwrap_or_default(),
        }
    }

    pub(crate) fn default_tos(&self, port: PortId) -> u8 {
        let given = self.default_tos.or(self.conn.state.lock().default_tos);
        match &self.own {
            Some(own) => own.default_tos(port, given),
            None => given.unwrap_or(0),
        }
    }

    pub(crate) fn service_level(
        &self,
        port: PortId,
        gid_index: u8,
        traffic_class: u8,
    ) -> Option<u8> {
        self.own.as_ref()?.service_level(port, gid_index, traffic_class)
    }

    pub(crate) fn interface_with(&self, address: SocketAddr) -> Option<u32> {
        self.own.as_ref()?.interface_with(address)
    }

    pub(crate) fn forget(&self, ids: CommIds) {
        self.conn.with(|state| state.forget(ids));
    }
}
