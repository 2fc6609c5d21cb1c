//! Finding where datagrams go: services and groups.

use std::ops::ControlFlow::Continue;

use super::Datagram;
use super::events::{Events, addresses, runtime};
use super::pool::{Kept, Lane};
use crate::address::Failures;
use crate::datagram::groups::is_group;
use crate::deadline::Deadline;
use crate::{Address, Error, Group, Peer, Result, ToAddresses, ToPeer};

impl Datagram {
    /// Where [`send_to`](Self::send_to) sends. An address is [looked up](Self::look_up) unless it
    /// was in the last 10 s, and a group that has not been joined is joined for sending.
    pub async fn peer(&self, to: impl ToPeer) -> Result<Peer> {
        let inner = &self.socket.inner;
        inner.life.require_open()?;
        let found = to.addresses_to_look_up().map(|name| addresses(&inner.stack, name));
        let Some(found) = found else { return to.to_peer(inner) };
        let mut failures = Failures::default();
        for address in found.await? {
            if let Some(peer) = failures.note(self.peer_at(address).await) {
                return Ok(peer);
            }
        }
        Err(failures.verdict())
    }

    async fn peer_at(&self, address: Address) -> Result<Peer> {
        if is_group(&address) || address.is_wildcard() {
            // The table of groups is locked while the device attaches one.
            let socket = self.socket.clone();
            let joined = Lane::Verbs.run(move || Ok(socket.inner.joined(address))).await?;
            match joined.into_inner() {
                Some(group) => return Ok(Peer::of_group(group)),
                None if address.is_wildcard() => {}
                None => return self.join_send_only(address).await.map(Peer::of_group),
            }
        }
        match self.socket.inner.cached(address) {
            Some(peer) => Ok(peer),
            None => self.look_up(address).await,
        }
    }

    /// Asks a host which queue pair serves a port (SIDR), within the options' timeout.
    pub async fn look_up(&self, service: impl ToAddresses) -> Result<Peer> {
        let inner = &self.socket.inner;
        let (deadline, mut failures) =
            (Deadline::after(inner.options.timeout), Failures::default());
        let found = addresses(&inner.stack, &service);
        for address in found.await? {
            let (events, socket) = (Events::new(inner.stack.event_channel())?, self.socket.clone());
            let asked = events
                .follow(move |channel| socket.inner.ask(channel, address, deadline).map(Continue));
            let outcome = asked.await.map_err(|error| error.during("look up", address));
            if let Some(peer) = failures.note(outcome) {
                inner.remember(address, &peer);
                return Ok(peer.into_inner());
            }
        }
        Err(failures.verdict())
    }

    /// Joins a group as [`crate::Datagram::join`] does. Once begun, it goes on without its future.
    pub async fn join(&self, group: impl Into<Address>) -> Result<Group> {
        self.join_as(group.into().with_port(0), false).await
    }

    /// Joins a group for sending only, as the first [`send_to`](Self::send_to) would.
    pub async fn join_send_only(&self, group: impl Into<Address>) -> Result<Group> {
        self.join_as(group.into().with_port(0), true).await
    }

    /// Leaves a group, however it was joined.
    pub async fn leave(&self, group: impl Into<Address>) -> Result<()> {
        let (socket, group) = (self.socket.clone(), group.into());
        socket.inner.life.require_open()?;
        let turn = self.joins.clone().lock_owned().await;
        let left = Lane::Verbs.run(move || {
            let _no_join_meanwhile = turn;
            socket.inner.leave(group)
        });
        left.await.map(Kept::into_inner)
    }

    async fn join_as(&self, group: Address, send_only: bool) -> Result<Group> {
        let (runtime, socket) = (runtime()?, self.socket.clone());
        socket.inner.life.require_open()?;
        let events = self.joins.clone().lock_owned().await;
        let joining = runtime.spawn(async move {
            events.follow(move |_| socket.inner.start_join(group, send_only)).await
        });
        let joined = joining.await.unwrap_or_else(|_| Err(Error::stopped()));
        joined.map(Kept::into_inner).map_err(|error| error.during("join", group))
    }
}
