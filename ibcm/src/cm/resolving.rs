//! An ID's steps up to the handshake (bind, listen, resolve), and what they find. These are the
//! public calls, and `runtime::resolve` does the work.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use ibcm_cm_core::id::{IdKind, IdOptions, IdState};
use ibcm_datapath::Domain;
use ibcm_mad::{Path, Psn};

use super::id::{EventKind, Id};
use crate::{Address, Error, ErrorKind, PathRecord, Paths, Resolved, Result, Stack};

pub(crate) fn check_psn(psn: Option<Psn>) -> Result<()> {
    match psn {
        Some(psn) if psn.0 > Psn::MASK => {
            Err(Error::new(ErrorKind::InvalidInput, "a PSN has only 24 bits"))
        }
        _ => Ok(()),
    }
}

impl Stack {
    /// The shared protection domain of the device with this address. With it, pools and shared
    /// queues can be made before the first connection.
    ///
    /// **Each peer in it can use any of its keys.** From this call on, `prepare` puts that device's
    /// connections in it, unless the program has asked their route or request for its own domain.
    /// A copying connection needs [`Options::shared_domain`](crate::Options::shared_domain).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] for a wildcard, and [`ErrorKind::NoGid`] if no RDMA port has the
    /// address.
    pub fn domain(&self, local: IpAddr) -> Result<Domain> {
        if local.is_unspecified() {
            return Err(Error::new(ErrorKind::InvalidInput, "a wildcard names no device"));
        }
        let id = Id::create(self, None, IdKind::default(), |_| Ok(()))?;
        id.bind((local, 0))?;
        id.domain().inspect(|shared| self.runtime().note_given(shared))
    }
}

impl Id {
    /// Changes its options. Each takes effect at the step that uses it.
    ///
    /// It fails with [`ErrorKind::InvalidInput`], and changes nothing, if the PSN has more than 24
    /// bits.
    #[doc(alias = "rdma_set_option")]
    pub fn configure(&self, change: impl FnOnce(&mut IdOptions)) -> Result<()> {
        let mut options = *self.runtime().lock().ids.options(self.key())?;
        change(&mut options);
        check_psn(options.psn)?;
        *self.runtime().lock().ids.options(self.key())? = options;
        Ok(())
    }

    /// Takes a local address, which may be a wildcard, and a port; 0 picks a free one.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::AddressInUse`] if another ID has the port, and [`ErrorKind::NoGid`] if no RDMA
    /// port has the address.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind(&self, address: impl Into<Address>) -> Result<()> {
        self.runtime().bind(self.key(), address.into())
    }

    /// Takes requests; with no `bind` before it, on a free port of any IPv4 address. While
    /// `backlog` of them are unread, more are dropped, and their senders try again. 0 means
    /// the most, which is 1,024.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::AddressInUse`] if the address is shared with another ID, and
    /// [`ErrorKind::DeviceBusy`] or [`ErrorKind::PermissionDenied`] if the port's CM class cannot
    /// be claimed.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, backlog: usize) -> Result<()> {
        if self.state() == IdState::Idle {
            self.bind(Ipv4Addr::UNSPECIFIED)?;
        }
        let binding = self.runtime().lock().ids.binding(self.key());
        if let Some(binding) = binding {
            let listening = self.runtime().host.listen(&binding);
            listening.map_err(|cause| Error::from(cause).during("listen on", binding.address))?;
        }
        Ok(self.runtime().lock().ids.listen(self.key(), backlog)?)
    }

    /// Starts looking for the port that leads to `peer`, binding first if need be. A wildcard or
    /// loopback address stands for this host's first.
    ///
    /// `AddressResolved` or `AddressError` follows. The call itself fails if that bind does, or
    /// with [`ErrorKind::WrongState`] if the ID is past this step.
    #[doc(alias = "rdma_resolve_addr")]
    pub fn resolve_address(&self, peer: impl Into<Address>, timeout: Duration) -> Result<()> {
        self.start_resolving(peer.into(), None, timeout, &[])
    }

    pub(super) fn start_resolving(
        &self,
        peer: Address,
        sought: Option<Address>,
        timeout: Duration,
        at_once: &[ErrorKind],
    ) -> Result<()> {
        let call = self.begin_call()?;
        self.runtime().resolve_address(self.key(), peer, sought, timeout, at_once)?;
        call.complete(|event| {
            matches!(event, EventKind::AddressResolved | EventKind::AddressError(_))
        })
    }

    /// The ports that the address has led to, from then until the connection is made.
    pub fn resolved(&self) -> Option<Resolved> {
        let resolution = self.runtime().lock().ids.resolution(self.key()).cloned()?;
        let device = self.runtime().host.device(resolution.port.id).ok()?;
        Some(Resolved::new(&device, resolution, self.peer_address()?))
    }

    /// Starts looking for a path. `RouteResolved` or `RouteError` follows. The call itself fails
    /// with [`ErrorKind::WrongState`] unless the address has been resolved.
    #[doc(alias = "rdma_resolve_route")]
    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        let call = self.begin_call()?;
        self.runtime().resolve_route(self.key(), timeout)?;
        call.complete(|event| matches!(event, EventKind::RouteResolved | EventKind::RouteError(_)))
    }

    /// What resolving the route has found, until the connection is made: one path, or with
    /// [`IdOptions::all_paths`] every one. The ID takes the first.
    pub fn paths(&self) -> Vec<PathRecord> {
        let records = self.runtime().lock().ids.records(self.key());
        records.map_or(Vec::new(), |records| records.to_vec())
    }

    /// Takes paths of your own, once the address is resolved, in place of resolving the route or of
    /// what that found. The alternate travels with the request. No event follows.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if a path is malformed or does not join the resolved ports.
    pub fn set_paths(&self, primary: impl Into<Paths>, alternate: Option<Paths>) -> Result<()> {
        let primary = self.runtime().link(&primary.into())?;
        let alternate = alternate.map(|paths| self.runtime().link(&paths)).transpose()?;
        Ok(self.runtime().lock().ids.set_links(self.key(), primary, alternate)?)
    }

    /// Our address and port, once bound.
    #[doc(alias("rdma_get_local_addr", "rdma_get_src_port"))]
    pub fn local_address(&self) -> Option<Address> {
        self.runtime().lock().ids.local_address(self.key())
    }

    /// The peer's address and port.
    #[doc(alias("rdma_get_peer_addr", "rdma_get_dst_port"))]
    pub fn peer_address(&self) -> Option<Address> {
        self.runtime().lock().ids.peer_address(self.key())
    }

    /// The path from us to the peer, once the route is resolved or a request has come.
    pub fn path(&self) -> Option<Path> {
        Some(self.runtime().lock().ids.link(self.key())?.path)
    }

    /// The shared protection domain of the ID's device, once it has one. Each peer of a queue pair
    /// in it can use any of its keys.
    ///
    /// It fails with [`ErrorKind::WrongState`] until the ID has a device.
    pub fn domain(&self) -> Result<Domain> {
        self.runtime().domain(self.key())
    }
}
