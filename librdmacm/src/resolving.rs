//! Binding, listening and resolving.

use std::ffi::c_int;
use std::net::UdpSocket;
use std::time::Duration;

use ibcm::cm::IdState;
use ibcm::{Address, ErrorKind};
use libc::sockaddr;

use crate::abi::CmId;
use crate::addresses;
use crate::fault::{Fault, Outcome, require};
use crate::identifier::{Identifier, start, with};

fn patience(milliseconds: c_int) -> Duration {
    Duration::from_millis(milliseconds.try_into().unwrap_or(0))
}

/// Linux tells an address of another host from one of ours that has no RDMA port.
fn bind_fault(error: ibcm::Error, address: Address) -> Fault {
    let is_ours = |address| matches!(address, Address::Ip(ip) if UdpSocket::bind(ip).is_ok());
    match error.kind() {
        ErrorKind::NoGid if !is_ours(address.with_port(0)) => {
            Fault::new(libc::EADDRNOTAVAIL, error)
        }
        _ => error.into(),
    }
}

impl Identifier {
    /// See the crate's promise.
    pub unsafe fn bind(&self, address: *const sockaddr) -> Outcome<()> {
        // SAFETY: the caller's promise.
        let (wanted, blank) =
            unsafe { (addresses::read(address)?, addresses::blank_like(address)) };
        require(self.id.state() == IdState::Idle, "the ID is bound already")?;
        self.id.bind(wanted).map_err(|error| bind_fault(error, wanted))?;
        self.public.route.src_storage.set(blank);
        self.show_addresses()
    }

    /// See the crate's promise.
    pub unsafe fn resolve_address(
        &self,
        source: *const sockaddr,
        peer: *const sockaddr,
        timeout: c_int,
    ) -> Outcome<()> {
        // SAFETY: the caller's promise.
        let (wanted, blank) = unsafe { (addresses::read(peer)?, addresses::blank_like(peer)) };
        // SAFETY: as above.
        let given = (!source.is_null()).then(|| unsafe { addresses::read(source) }).transpose()?;
        let state = self.id.state();
        require(
            matches!(state, IdState::Idle | IdState::Bound),
            "the ID is past resolving an address",
        )?;
        let local = self.id.local_address().or(given);
        require(
            local.is_none_or(|local| local.wildcard() == wanted.wildcard()),
            "the two addresses are of different families",
        )?;
        match (state, given) {
            // SAFETY: as above.
            (IdState::Idle, Some(_)) => unsafe { self.bind(source) }?,
            (IdState::Idle, None) => self.public.route.src_storage.set(blank),
            _ => {}
        }
        // First, as another thread may take the event.
        self.public.route.dst_storage.set(addresses::write(wanted, self.space(), blank));
        Ok(self.id.resolve_address_if_routable(wanted, patience(timeout))?)
    }

    pub fn resolve_route(&self, timeout: c_int) -> Outcome<()> {
        require(timeout != 0, "the timeout is 0")?;
        Ok(self.id.resolve_route(patience(timeout))?)
    }
}

export! { "1.0"
    fn rdma_bind_addr(id: *const CmId, address: *const sockaddr) -> c_int {
        // SAFETY: the program's promise.
        unsafe { with("rdma_bind_addr", id, |identifier| identifier.bind(address)) }
    }

    fn rdma_listen(id: *const CmId, backlog: c_int) -> c_int {
        let listen = |identifier: &Identifier| {
            require(matches!(identifier.id.state(), IdState::Idle | IdState::Bound), "the ID is past binding")?;
            identifier.id.listen(backlog.try_into().unwrap_or(0))?;
            identifier.id.local_address().inspect(|address| tracing::info!("rdma_listen: listening on {address}"));
            identifier.show_addresses()
        };
        // SAFETY: the program's promise.
        unsafe { with("rdma_listen", id, listen) }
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
