//! A socket for datagrams, and how it is bound. It has two IDs: one listens for SIDR requests,
//! which the runtime answers, and the other holds the queue pair and the groups.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use ibcm_cm_core::PortId;
use ibcm_host::DatagramParams;
use ibcm_mad::Qpn;
use ibcm_sys::{Cache, Mutex};

use super::peer::Peer;
use super::queues::Queues;
use crate::address::try_each;
use crate::cm::{Id, QpType};
use crate::runtime::{ConnState, Phase};
use crate::{Address, ConnParams, Error, Options, Result, Stack, ToAddresses};

const MAX_CACHED_PEERS: usize = 4096;
const DEFAULT_RECEIVES: u32 = 256;

/// A socket for unreliable datagrams, on one RDMA port. Any number of threads may share it.
///
/// A datagram is at most one packet, and may be lost or reordered. The stack answers lookups of the
/// socket's address by itself. Dropping the socket leaves its groups.
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// use ibcm::{Datagram, Stack};
///
/// let server = Datagram::bind(&Stack::on("soft")?, "0.0.0.0:7471")?;
/// let client = Datagram::bind(&Stack::on("soft")?, "0.0.0.0:0")?;
/// let mut bytes = vec![0; server.mtu()];
///
/// client.send_to(b"ping", server.reachable_address())?;
/// let (_, sender) = server.recv_from(&mut bytes)?;
/// server.send_to(b"pong", &sender)?;
/// let (length, _) = client.recv_from(&mut bytes)?;
/// assert_eq!(&bytes[..length], b"pong");
/// # Ok(())
/// # }
/// ```
#[doc(alias("IBV_QPT_UD", "RDMA_PS_UDP"))]
pub struct Datagram {
    /// The ID that has the address, which may be a wildcard.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code, reason = "it is kept for its drop"))]
    listener: Id,
    /// The ID that has the RDMA port, the queue pair and the groups.
    pub(crate) member: Id,
    /// Lets one join at a time wait for that ID's events.
    pub(super) joining: Mutex<()>,
    pub(super) sends_only_to: Mutex<HashSet<Address>>,
    pub(crate) queues: Arc<Queues>,
    /// Ends with the stack, or with the device.
    pub(crate) state: Arc<ConnState>,
    /// The services that have been looked up.
    pub(super) peers: Mutex<Cache<Address, Peer>>,
    pub(super) address: Address,
    pub(super) port: PortId,
    pub(crate) params: DatagramParams,
    pub(crate) options: Options,
}

/// Ties an ID to the RDMA port of a socket at `address`. In the IPoIB port space it waits for the
/// subnet administrator, unless the host knows the broadcast group already.
fn bind_member(member: &Id, address: Address) -> Result<(PortId, DatagramParams)> {
    let runtime = member.runtime();
    member.bind(if address.is_wildcard() {
        runtime.host.first_address(address)?
    } else {
        address.with_port(0)
    })?;
    runtime.datagram_params(member.key()).map(|(port, _, params)| (port, params))
}

/// Waits for the subnet administrator as `bind_member` would, so that a later bind need not. Gives
/// the first address for which that has succeeded.
#[cfg(feature = "tokio")]
pub(crate) fn first_with_params(
    stack: &Stack,
    addresses: &[Address],
    options: &Options,
) -> Result<Address> {
    try_each(stack, addresses, |address| {
        let bound = bind_member(&options.create_id(stack, None)?, address);
        bound.map(|_| address).map_err(|error| error.during("bind to", address))
    })
}

impl Datagram {
    /// Takes an address in the UDP port space; port 0 picks a free one. With a wildcard, the socket
    /// is on the first usable RDMA port, at all of its addresses.
    ///
    /// It fails as [`Stack::listen`] does, or with
    /// [`OutOfResources`](crate::ErrorKind::OutOfResources) if the queues cannot be made.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind(stack: &Stack, address: impl ToAddresses) -> Result<Self> {
        Self::bind_with(stack, address, &Options::default())
    }

    /// Takes an address, with options. Its private data goes with each lookup and each answer to
    /// one.
    ///
    /// It fails as [`bind`](Self::bind) does, or with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if an option is out of range or the private
    /// data has more than 136 bytes.
    pub fn bind_with(stack: &Stack, address: impl ToAddresses, options: &Options) -> Result<Self> {
        let mut options = options.clone();
        options.qp_type = QpType::Datagram;
        try_each(stack, address, |address| {
            Self::open(stack, address, options.clone())
                .map_err(|error| error.during("bind to", address))
        })
    }

    fn open(stack: &Stack, address: Address, options: Options) -> Result<Self> {
        ibcm_mad::cm::private_data::<136>(&options.private_data)
            .map_err(ibcm_cm_core::id::CallError::from)?;
        let (listener, member) = (options.create_id(stack, None)?, options.create_id(stack, None)?);
        listener.bind(address)?;
        let (port, params) = bind_member(&member, address)?;
        let (queues, control, bell) =
            Queues::new(&member.domain()?, &params, options.messages.unwrap_or(DEFAULT_RECEIVES))?;
        let queues = Arc::new(queues);
        member.attach(control)?;
        queues.post_receives()?;

        let mut answer = ConnParams::default();
        (answer.qpn, answer.qkey) = (queues.qpn, params.qkey);
        answer.private_data = options.private_data.clone();
        let state = Arc::new(ConnState::new(Some(bell)));
        let mut core = stack.runtime().lock();
        core.require_running()?;
        core.entry(listener.key())?.phase = Phase::Service(Box::new((port, answer)));
        // The port's usual partition may change, and the socket's must not.
        core.ids.options(member.key())?.pkey = Some(params.pkey);
        let entry = core.entry(member.key())?;
        entry.phase = Phase::Socket(Box::new(Arc::<Queues>::downgrade(&queues)));
        entry.state = Some(state.clone());
        drop(core);
        listener.listen(options.backlog)?;
        let address = listener.local_address().ok_or_else(Error::stopped)?;
        let peers = Mutex::new(Cache::new(MAX_CACHED_PEERS));
        let (joining, sends_only_to) = Default::default();
        Ok(Self {
            listener,
            member,
            joining,
            sends_only_to,
            queues,
            state,
            peers,
            address,
            port,
            params,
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
            .member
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
        self.params.mtu.bytes().unwrap_or(0)
    }
}

impl fmt::Debug for Datagram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Datagram({}, QP {})", self.address, self.qpn())
    }
}
