//! Dispatches the messages of a registered client, and the inputs from the `LocalHost`.
//!
//! A call is answered at once on the client's socket for replies. A query that has to wait is noted
//! in `requesters`, and answered when the host's input arrives.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_cm_core::PortId;
use ibcm_cm_core::id::{Address, FoundPaths, IdKey, Resolution};
use ibcm_host::{ErrorKind, Input};
use ibcm_mad::Pkey;
use ibcm_mad::cm::PortSpace;

use super::Server;
use super::bindings::not_its_port;
use super::client_state::ClientState;
use super::conn::Violation;
use super::quotas::{QUERIES, UNREAD};
use crate::protocol::{Call, FromBroker, FromClient, Query, Reply, WireError, encode};
use crate::{Slot, socket};

const MAX_ABANDONED_QUERIES: usize = 65_536;
/// The quota of unread answers applies only to a client whose own backlog is longer than this.
const PACKETS_BEHIND: usize = 1024;
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
const BROADCAST_TIMEOUT: Duration = Duration::from_secs(15);

impl Server {
    pub(super) fn handle_message(
        &mut self,
        slot: Slot,
        message: FromClient<&[u8]>,
    ) -> Result<Poll<()>, Violation> {
        let unread =
            |client: &ClientState| client.conn().map_or(0, |key| self.conns[&key].backlog.len());
        // A client that keeps up is not expelled for the backlog of its user's other clients.
        if unread(&self.clients[&slot]) > PACKETS_BEHIND
            && UNREAD.room(&self.clients, slot, unread).is_err()
        {
            return Err("it goes on asking, and reads no answer".into());
        }
        match message {
            FromClient::Send(via, bytes) => return self.send_for(slot, via, bytes),
            FromClient::Forget(ids) => self.router.forget(slot, ids),
            FromClient::Call(number, call) => {
                let reply = self.call(slot, call).unwrap_or_else(Reply::Failed);
                // The journal is written first, so that the result survives a restart.
                self.flush();
                if let Some((_, replies)) = &self.client(slot).sockets {
                    let _ = socket::send(replies, &encode(&(number, reply)));
                }
            }
            FromClient::Ask(id, query, timeout) => {
                self.ask(slot, id, query, timeout.min(MAX_TIMEOUT));
            }
            FromClient::Release(binding) => self.release(slot, &binding),
            FromClient::Leave(id, group) => self.leave(slot, id, group),
            FromClient::Ports(ports) => self.set_ports(slot, ports),
            FromClient::InvalidatePath(link) => self.host.invalidate_path(&link),
            FromClient::StillBound(binding, listens) => {
                self.confirm_binding(slot, binding, listens)
            }
            FromClient::StillJoined(id, request) => self.confirm_group(slot, id, request),
            FromClient::Restored => self.drop_resources(slot, false),
            FromClient::Lease(wildcard, space) => self.lease(slot, wildcard, space)?,
            FromClient::Status | FromClient::Enter(..) => return Err("it spoke out of turn".into()),
        }
        Ok(Poll::Ready(()))
    }

    fn own_port(&self, slot: Slot, port: PortId) -> Result<PortId, WireError> {
        let is_own = self.clients[&slot].identity.ports.contains(&port);
        let cause =
            "that is a port which this process has not chosen, or which ibcmd does not serve";
        is_own.then_some(port).ok_or_else(|| WireError::new(ErrorKind::NoDevice, cause))
    }

    fn call(&mut self, slot: Slot, call: Call) -> Result<Reply, WireError> {
        let ports = &self.clients[&slot].identity.ports;
        Ok(match call {
            Call::Bind(address, space, sharing) => {
                Reply::Binding(self.bind(slot, address, space, sharing)?)
            }
            Call::Listen(binding) => self.listen(slot, &binding).map(|()| Reply::Nothing)?,
            Call::EffectivePeer(peer) => Reply::Address(self.host.effective_peer_on(ports, peer)),
            Call::FirstAddress(wildcard) => {
                Reply::Address(self.host.first_address_on(ports, wildcard)?)
            }
            Call::Link(paths) => {
                let link = self.host.link(&paths)?;
                self.own_port(slot, link.port.id).map(|_| Reply::Link(link))?
            }
            Call::LookUp(name) => {
                self.host.look_up(&name).map_or(Reply::Nothing, |(gid, ips)| Reply::Host(gid, ips))
            }
            Call::Losses => Reply::Losses(self.host.losses()),
            Call::DatagramParams(port, local, pkey, space) => {
                self.datagram_params(slot, port, local, pkey, space)?
            }
            Call::GidIndex(port, gid) => self
                .host
                .gid_index(self.own_port(slot, port)?, gid)
                .map_or(Reply::Nothing, Reply::GidIndex),
            Call::Join(id, request, timeout) => {
                match self.join(slot, id, request, timeout.min(MAX_TIMEOUT), self.now)? {
                    Poll::Ready(group) => Reply::Group(group),
                    Poll::Pending => Reply::Nothing,
                }
            }
            Call::Survey(port) => {
                let report = self.host.survey_of(&[self.own_port(slot, port)?]).pop();
                report.map_or(Reply::Nothing, |report| Reply::Port(report.into()))
            }
        })
    }

    fn datagram_params(
        &mut self,
        slot: Slot,
        port: PortId,
        local: Address,
        pkey: Option<Pkey>,
        space: PortSpace,
    ) -> Result<Reply, WireError> {
        let name = (self.own_port(slot, port)?, pkey);
        let begun = self.client(slot).broadcast_deadlines.remove(&name);
        let deadline = begun.unwrap_or(Instant::now() + BROADCAST_TIMEOUT);
        match self.host.poll_datagram_params(port, local, pkey, space, deadline)? {
            Poll::Ready(params) => Ok(Reply::DatagramParams(params)),
            Poll::Pending => {
                self.client(slot).broadcast_deadlines.insert(name, deadline);
                Ok(Reply::Nothing)
            }
        }
    }

    fn ask(&mut self, slot: Slot, id: IdKey, query: Query, timeout: Duration) {
        let key = IdKey::from(self.next_number());
        self.requesters.insert(key, (slot, id));
        let room = QUERIES.room(&self.clients, slot, |it| it.open_queries);
        self.client(slot).open_queries += 1;
        let abandoned = self.abandoned_by.get(&self.clients[&slot].identity.uid).map_or(0, |&n| n);
        let allowed = match room {
            Ok(_) if abandoned >= MAX_ABANDONED_QUERIES => Err(WireError::new(
                ErrorKind::OutOfResources,
                "this user's dead processes have left too many lookups open; wait for them to end",
            )),
            room => room.map(drop),
        };
        match query {
            Query::Resolve(bound, peer, pkey) => {
                let bound = self.narrowed(slot, bound, peer);
                let answer = allowed
                    .and_then(|()| Ok(self.host.resolve(key, bound, peer, pkey, timeout)?));
                settled(answer).into_iter().for_each(|answer| self.resolved(key, answer));
            }
            Query::Path(query) => {
                let allowed = allowed.and(self.own_port(slot, query.resolution.port.id));
                let answer = allowed.and_then(|_| Ok(self.host.path(key, &query, timeout)?));
                settled(answer).into_iter().for_each(|answer| self.found_paths(key, answer));
            }
        }
    }

    /// Replaces a wildcard with an address on one of the client's ports, if the peer is a GID. No
    /// route leads to a GID, so the host would otherwise pick among all of the broker's ports.
    fn narrowed(&self, slot: Slot, bound: Address, peer: Address) -> Address {
        let ports = &self.clients[&slot].identity.ports;
        let is_open = bound.is_wildcard()
            && peer.ip().is_none()
            && ports.len() < self.host.port_names().len();
        is_open.then(|| self.host.first_address_on(ports, bound).ok()).flatten().unwrap_or(bound)
    }

    /// Closes a query, and returns its client and that client's key, unless the client has died.
    fn requester(&mut self, key: IdKey) -> Option<(Slot, IdKey)> {
        if let Some(uid) = self.abandoned.remove(&key) {
            self.abandoned_by.entry(uid).and_modify(|count| *count -= 1);
        }
        let (slot, id) = self.requesters.remove(&key)?;
        self.client(slot).open_queries -= 1;
        Some((slot, id))
    }

    fn resolved(&mut self, key: IdKey, answer: Result<Arc<Resolution>, WireError>) {
        let Some((slot, id)) = self.requester(key) else { return };
        let answer = answer.and_then(|found| match self.own_port(slot, found.port.id) {
            Ok(_) => Ok(found),
            Err(_) => Err(not_its_port(found.local)),
        });
        self.send_to_client(slot, &FromBroker::Resolved(id, answer));
    }

    fn found_paths(&mut self, key: IdKey, answer: Result<FoundPaths, WireError>) {
        if let Some((slot, id)) = self.requester(key) {
            self.send_to_client(slot, &FromBroker::Path(id, answer));
        }
    }

    pub(super) fn handle_input(&mut self, input: Input) {
        match input {
            Input::Mad { via, bytes, mad, arrival } => {
                mad.iter().for_each(|mad| self.metrics.received(&mad.message));
                if self.route(via, (bytes, mad.as_ref()), arrival).is_pending() {
                    mad.iter().for_each(|request| self.router.acknowledge(via, request));
                }
            }
            Input::Stale(id) => self.router.end(id),
            Input::PortAdded(port) => self.add_port(port),
            Input::Resolved(key, answer) => self.resolved(key, answer.map_err(WireError::from)),
            Input::Path(key, answer) => self.found_paths(key, answer.map_err(WireError::from)),
            Input::Group(key, address, outcome) => {
                let Some(&(slot, id)) = self.requesters.get(&key) else { return };
                if let Some(joined) = self.client(slot).groups.get_mut(&(id, address)) {
                    joined.group = outcome.as_ref().ok().copied();
                }
                if outcome.is_err() {
                    self.leave(slot, id, address);
                }
                self.send_to_client(
                    slot,
                    &FromBroker::Group(id, address, outcome.map_err(WireError::from)),
                );
            }
            // Each client notices the other changes for itself.
            _ => {}
        }
        self.flush();
    }
}

fn settled<T>(outcome: Result<Poll<T>, WireError>) -> Option<Result<T, WireError>> {
    match outcome {
        Ok(Poll::Pending) => None,
        Ok(Poll::Ready(found)) => Some(Ok(found)),
        Err(error) => Some(Err(error)),
    }
}
