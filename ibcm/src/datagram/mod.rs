//! Datagrams and multicast, as with a UDP socket.

pub(crate) mod groups;
mod peer;
pub(crate) mod queues;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ibcm_cm_core::PortId;
use ibcm_host::DatagramTerms;
use ibcm_mad::Qpn;
use ibcm_sys::Mutex;
pub use peer::{Peer, ToPeer};
use queues::Queues;

use crate::address::try_each;
use crate::cm::{EventChannel, Id, QpType};
use crate::connection::Life;
use crate::deadline::Deadline;
use crate::{Address, ConnParams, Error, ErrorKind, Options, Result, Stack, ToAddresses};

const DEFAULT_RECEIVES: u32 = 256;

/// A socket for unreliable datagrams, on one RDMA port. Any number of threads may share it.
///
/// A datagram is at most one packet, and may be lost or reordered. The stack answers lookups of the
/// socket's address by itself. Dropping the socket leaves its groups.
pub struct Datagram {
    /// Has the address, which may be a wildcard.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code, reason = "it is kept for its drop"))]
    listener: Id,
    /// Has the port, the queue pair and the groups.
    pub(crate) home: Id,
    /// Where joins end. The lock lets one at a time wait there.
    pub(crate) channel: Mutex<EventChannel>,
    sends_only_to: Mutex<HashSet<Address>>,
    pub(crate) queues: Queues,
    /// Ends with the stack, or with the device.
    pub(crate) life: Arc<Life>,
    /// Those looked up, each until it is to be looked up again.
    peers: Mutex<HashMap<Address, (Peer, Deadline)>>,
    pub(crate) stack: Stack,
    address: Address,
    port: PortId,
    pub(crate) terms: DatagramTerms,
    pub(crate) options: Options,
}

/// Ties an ID to the RDMA port of a socket at `address`. In the IPoIB port space it waits for the
/// subnet administrator, unless the host knows the broadcast group already.
fn settle(home: &Id, address: Address) -> Result<(PortId, DatagramTerms)> {
    let runtime = home.runtime();
    home.bind(if address.is_wildcard() {
        runtime.host.first_address(address)?
    } else {
        address.with_port(0)
    })?;
    runtime.datagram_terms(home.key()).map(|(port, _, terms)| (port, terms))
}

/// Does that waiting ahead of a bind, and gives the first address for which it has succeeded.
#[cfg(feature = "tokio")]
pub(crate) fn first_with_terms(
    stack: &Stack,
    addresses: &[Address],
    options: &Options,
) -> Result<Address> {
    try_each(stack, addresses, |address| {
        let settled = settle(&options.create_id(&stack.event_channel())?, address);
        settled.map(|_| address).map_err(|error| error.during("bind to", address))
    })
}

impl Datagram {
    /// Takes an address in the UDP port space; port 0 picks a free one. With a wildcard, the socket
    /// is on the first usable RDMA port, at all of its addresses.
    pub fn bind(stack: &Stack, address: impl ToAddresses) -> Result<Self> {
        Self::bind_with(stack, address, &Options::default())
    }

    /// Likewise with options. Its private data goes with each lookup and each answer to one.
    pub fn bind_with(stack: &Stack, address: impl ToAddresses, options: &Options) -> Result<Self> {
        let mut options = options.clone();
        options.qp_type = QpType::Datagram;
        try_each(stack, address, |address| {
            Self::open(stack, address, options.clone())
                .map_err(|error| error.during("bind to", address))
        })
    }

    fn open(stack: &Stack, address: Address, options: Options) -> Result<Self> {
        let (runtime, channel) = (stack.runtime(), stack.event_channel());
        ibcm_mad::cm::private_data::<136>(&options.private_data)
            .map_err(ibcm_cm_core::id::CallError::from)?;
        let (listener, home) = (options.create_id(&channel)?, options.create_id(&channel)?);
        listener.bind(address)?;
        let (port, terms) = settle(&home, address)?;
        let (queues, control, bell) =
            Queues::new(&home.domain()?, &terms, options.messages.unwrap_or(DEFAULT_RECEIVES))?;
        home.attach(control)?;
        queues.post_receives()?;

        let mut answer = ConnParams::default();
        (answer.qpn, answer.qkey, answer.private_data) =
            (queues.qpn, terms.qkey, options.private_data.clone());
        let life = Arc::new(Life::new(true, Some(bell)));
        runtime.with(|state, _| {
            state.manager.migrate(listener.key(), runtime.housekeeping)?;
            state.services.insert(listener.key(), (port, answer));
            state.lives.insert(home.key(), life.clone());
            if state.stopped { Err(Error::stopped()) } else { Ok(()) }
        })?;
        listener.listen(options.backlog)?;
        let address = listener.local_address().ok_or_else(Error::stopped)?;
        let (stack, channel, peers) = (stack.clone(), Mutex::new(channel), Mutex::default());
        Ok(Self {
            listener,
            home,
            channel,
            sends_only_to: Mutex::default(),
            queues,
            life,
            peers,
            stack,
            address,
            port,
            terms,
            options,
        })
    }

    /// Frees the port now, whoever still has the socket.
    #[cfg(feature = "tokio")]
    pub(crate) fn unbind(&self) {
        self.listener.destroy();
    }

    /// The address and port that it is bound to.
    pub fn local_address(&self) -> Address {
        self.address
    }

    /// An address at which peers can look it up, even if it is bound to a wildcard.
    pub fn reachable_address(&self) -> Address {
        let own = self
            .home
            .local_address()
            .filter(|own| self.address.is_wildcard() && self.address.covers(own));
        own.map_or(self.address, |own| own.with_port(self.address.port()))
    }

    /// The number of its queue pair.
    pub fn qpn(&self) -> Qpn {
        self.queues.qpn
    }

    /// The longest datagram on its port. A path or a group may allow less.
    pub fn mtu(&self) -> usize {
        self.terms.mtu.bytes().unwrap_or(0)
    }

    /// Sends one datagram, and waits until it has left. An address is [looked up](Self::look_up)
    /// first, and a group that has not been joined is joined for sending.
    pub fn send_to(&self, bytes: &[u8], to: impl ToPeer) -> Result<()> {
        self.send(bytes, &to.to_peer(self)?, None)
    }

    /// Likewise, with immediate data. Linux's `udaddy` replies to the queue pair that it names.
    pub fn send_to_with_immediate(
        &self,
        bytes: &[u8],
        to: impl ToPeer,
        immediate: u32,
    ) -> Result<()> {
        self.send(bytes, &to.to_peer(self)?, Some(immediate))
    }

    pub(crate) fn require_fit(&self, bytes: &[u8], to: &Peer) -> Result<()> {
        let limit = to.mtu.min(self.terms.mtu).bytes().unwrap_or(0);
        if bytes.len() > limit {
            let cause = format!(
                "a datagram of {} bytes exceeds the MTU of {limit}; split it, or use a connection",
                bytes.len()
            );
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        Ok(())
    }

    fn send(&self, bytes: &[u8], to: &Peer, immediate: Option<u32>) -> Result<()> {
        self.require_fit(bytes, to)?;
        let deadline = Deadline::after(self.options.timeout);
        let sent =
            self.queues.send(&self.life, deadline, bytes, (&self.way_to(to), to.qpn), immediate);
        sent.map_err(|error| error.during("send from", self.address))
    }

    /// Waits for a datagram, and gives its length and a peer to reply to. What does not fit in
    /// `into` is lost, as with UDP; [`mtu`](Self::mtu) bytes always suffice.
    pub fn recv_from(&self, into: &mut [u8]) -> Result<(usize, Peer)> {
        self.recv_from_timeout(into, Duration::MAX)
    }

    /// Likewise, but fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn recv_from_timeout(&self, into: &mut [u8], timeout: Duration) -> Result<(usize, Peer)> {
        let received = self.queues.receive(&self.life, Deadline::after(timeout), into);
        let (length, sender) =
            received.map_err(|error| error.during("receive on", self.address))?;
        Ok((length, Peer::of_sender(sender, self.terms.mtu)))
    }
}

impl fmt::Debug for Datagram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Datagram({}, QP {})", self.address, self.qpn())
    }
}
