//! The async datagram socket's lookups and groups. Workers run the blocking socket's own futures
//! for them, so the rules are those of `crate::datagram`.

use super::Datagram;
use super::pool::{self, DropOnWorker};
use super::support::{addresses, runtime};
use crate::address::Failures;
use crate::datagram::is_group;
use crate::deadline::Deadline;
use crate::{Address, Group, Peer, Result, ToAddresses, ToPeer};

impl Datagram {
    /// Where [`send_to`](Self::send_to) sends. An address is [looked up](Self::look_up) unless it
    /// was in the last 10 s, and a group that has not been joined is joined for sending.
    ///
    /// It fails as [`look_up`](Self::look_up) or [`join`](Self::join) does.
    pub async fn peer(&self, to: impl ToPeer) -> Result<Peer> {
        let inner = &self.socket.inner;
        inner.state.require_open()?;
        let found = to.addresses_to_look_up().map(|name| addresses(inner.member.stack(), name));
        let Some(found) = found else { return to.to_peer(inner) };
        let mut failures = Failures::default();
        for address in found.await? {
            match self.peer_at(address).await {
                Err(error) => failures.add(error),
                success => return success,
            }
        }
        Err(failures.into_error())
    }

    async fn peer_at(&self, address: Address) -> Result<Peer> {
        if is_group(&address) || address.is_wildcard() {
            // The table of groups is locked while the device attaches one.
            let socket = self.socket.clone();
            let joined = pool::run(move || Ok(socket.inner.joined(address))).await?;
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
        let found = addresses(inner.member.stack(), &service);
        for address in found.await? {
            let socket = self.socket.clone();
            let asked = pool::spawn(async move { socket.inner.ask(address, deadline).await });
            match asked.await {
                Ok(peer) => return Ok(peer.into_inner()),
                Err(error) => failures.add(error.during("look up", address)),
            }
        }
        Err(failures.into_error())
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
        socket.inner.state.require_open()?;
        let turn = self.joins.clone().lock_owned().await;
        let left = pool::run(move || {
            let _joining = turn;
            socket.inner.leave(group)
        });
        left.await.map(DropOnWorker::into_inner)
    }

    async fn join_as(&self, group: Address, send_only: bool) -> Result<Group> {
        runtime()?;
        let socket = self.socket.clone();
        socket.inner.state.require_open()?;
        let turn = self.joins.clone().lock_owned().await;
        let joined = pool::spawn_to_end(async move {
            let _joining = turn;
            socket.inner.join_alone(group, send_only).await
        })
        .await;
        joined.map(DropOnWorker::into_inner).map_err(|error| error.during("join", group))
    }
}
