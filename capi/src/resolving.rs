//! `rdma_bind_addr`, `rdma_listen`, `rdma_resolve_addr` and `rdma_resolve_route`. Each checks its
//! arguments, lets `loopback` translate a soft device's address, and calls the stack's ID. `routes`
//! then shows the result in the ID's public fields.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use ibcm::cm::{Id, IdState};
use ibcm::{Address, ErrorKind};
use libc::sockaddr;

use crate::abi::CmId;
use crate::addresses;
use crate::calls::{start, with};
use crate::error::{Error, Result, require};
use crate::identifier::Identifier;

fn duration(milliseconds: c_int) -> Duration {
    Duration::from_millis(milliseconds.try_into().unwrap_or(0))
}

fn lacks_scope(address: Address) -> bool {
    matches!(address, Address::Ip(SocketAddr::V6(it)) if it.ip().is_unicast_link_local() && it.scope_id() == 0)
}

impl Identifier {
    /// Picks Linux's `errno` for a failed bind. It is `EADDRNOTAVAIL` for an address that is not
    /// this host's. It is also `EADDRNOTAVAIL` if the port is taken and either address is a
    /// wildcard, as in `cma_check_port`.
    fn bind_error(&self, error: ibcm::Error, address: Address) -> Error {
        let Address::Ip(address) = address else { return error.into() };
        let mut any_port = address;
        any_port.set_port(0);
        let is_unavailable = match error.kind() {
            ErrorKind::NoGid => UdpSocket::bind(any_port).is_err(),
            ErrorKind::AddressInUse => {
                address.ip().is_unspecified() || self.is_held_by_wildcard(address)
            }
            _ => false,
        };
        if is_unavailable { Error::new(libc::EADDRNOTAVAIL, error) } else { error.into() }
    }

    /// Whether a wildcard bind, perhaps in another process, holds this port. A wildcard also holds
    /// the port on the loopback address, so we probe that.
    fn is_held_by_wildcard(&self, address: SocketAddr) -> bool {
        let loopback: IpAddr =
            if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
        let bind = |probe: Id| probe.bind(SocketAddr::new(loopback, address.port()));
        let probe = || self.channel().events.create_id_of(self.space().into());
        address.ip() != loopback
            && probe().and_then(bind).is_err_and(|error| error.kind() == ErrorKind::AddressInUse)
    }

    /// Binds the ID to a program's address. The program's pointers must be valid.
    pub unsafe fn bind(&self, address: *const sockaddr) -> Result<()> {
        // SAFETY: the caller's promise.
        let (wanted, blank) =
            unsafe { (addresses::read(address)?, addresses::blank_like(address)) };
        require(self.id.state() == IdState::Idle, "the ID is bound already")?;
        require(!lacks_scope(wanted), "a link-local address needs a scope")?;
        self.bind_on_host(wanted)?.map_err(|error| self.bind_error(error, wanted))?;
        self.public.route.src_storage.set(blank);
        self.update_addresses()
    }

    /// Starts to resolve `peer`, after binding to `source` if that is given. The program's pointers
    /// must be valid.
    pub unsafe fn resolve_address(
        &self,
        source: *const sockaddr,
        peer: *const sockaddr,
        timeout: c_int,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let (wanted, blank) = unsafe { (addresses::read(peer)?, addresses::blank_like(peer)) };
        // SAFETY: the caller's promise.
        let given = (!source.is_null()).then(|| unsafe { addresses::read(source) }).transpose()?;
        let state = self.id.state();
        require(
            matches!(state, IdState::Idle | IdState::Bound),
            "the ID is past resolving an address",
        )?;
        let alias = self.state.lock().local_alias;
        let local = alias.or(self.id.local_address()).or(given);
        require(
            local.is_none_or(|local| local.wildcard() == wanted.wildcard()),
            "the two addresses are of different families",
        )?;
        match (state, given) {
            // SAFETY: the caller's promise.
            (IdState::Idle, Some(_)) => unsafe { self.bind(source) }?,
            (IdState::Idle, None) => self.public.route.src_storage.set(blank),
            _ => {}
        }
        // Set this before resolving, as another thread may take the event at once.
        self.public.route.dst_storage.set(addresses::write(wanted, self.space(), blank));
        Ok(self.id.resolve_address_if_routable(self.peer_on_host(wanted)?, duration(timeout))?)
    }

    fn listen(&self, backlog: c_int) -> Result<()> {
        require(
            matches!(self.id.state(), IdState::Idle | IdState::Bound),
            "the ID is past binding",
        )?;
        if self.id.state() == IdState::Idle {
            self.bind_on_host(Ipv4Addr::UNSPECIFIED.into())??;
        }
        let address =
            self.id.local_address().ok_or_else(|| Error::invalid("the ID has no address"))?;
        self.listen_on_host(|| {
            self.id
                .listen(backlog.try_into().unwrap_or(0))
                .map_err(|error| self.bind_error(error, address))
        })?;
        tracing::info!("rdma_listen: listening on {address}");
        self.update_addresses()
    }

    pub fn resolve_route(&self, timeout: c_int) -> Result<()> {
        require(timeout != 0, "the timeout is 0")?;
        Ok(self.id.resolve_route(duration(timeout))?)
    }
}

export! { "1.0"
    fn rdma_bind_addr(id: *const CmId, address: *const sockaddr) -> c_int {
        // SAFETY: the program's promise.
        unsafe { with("rdma_bind_addr", id, |identifier| identifier.bind(address)) }
    }

    fn rdma_listen(id: *const CmId, backlog: c_int) -> c_int {
        // SAFETY: the program's promise.
        unsafe { with("rdma_listen", id, |identifier| identifier.listen(backlog)) }
    }

    fn rdma_resolve_addr(id: *const CmId, source: *const sockaddr, peer: *const sockaddr, timeout: c_int) -> c_int {
        // SAFETY: the program's promise.
        unsafe { start("rdma_resolve_addr", id, |identifier| identifier.resolve_address(source, peer, timeout)) }
    }

    fn rdma_resolve_route(id: *const CmId, timeout: c_int) -> c_int {
        // SAFETY: the program's promise.
        unsafe { start("rdma_resolve_route", id, |identifier| identifier.resolve_route(timeout)) }
    }
}
