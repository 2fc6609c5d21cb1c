//! The settings of a connection. `Options` is split here into the ID's options and the handshake's
//! parameters. The queues read their own sizes from it.

use std::time::Duration;

use ibcm_cm_core::id::{CallError, ChannelKey};
use ibcm_datapath::Limits;
use ibcm_mad::cm::private_data;
use ibcm_mad::{Lid, Psn, RnrTimer, Timeout};

use crate::cm::{Id, IdKind, IdOptions, MAX_RETRIES, Parameters, QpType, at_most, check_psn};
use crate::{Address, ConnParams, Error, ErrorKind, Mtu, Pkey, PortSpace, Result, Stack};

const ACCEPT_PRIVATE_DATA: usize = 196;
const DEFAULT_READ_DEPTH: u8 = 16;
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(5);

/// The settings of a connection, or of all those that a listener takes.
///
/// Times that go on the wire are rounded up to the next that it can carry.
///
/// The setters check nothing. A value that is out of range fails the call that takes the options,
/// with [`ErrorKind::InvalidInput`].
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// let options = ibcm::Options::new().message_size(16 << 10).private_data(b"v2");
///
/// let network = ibcm::testing::Network::new(1);
/// let (client, server) = (network.add_node()?, network.add_node()?);
/// let (near, far) = network.connect(&client, &server, &options)?;
/// assert!(far.private_data().starts_with(b"v2"));
/// near.send(&[7; 10_000])?;
/// assert_eq!(far.recv()?.unwrap().len(), 10_000);
/// # Ok(())
/// # }
/// ```
#[doc(alias("rdma_set_option", "rdma_conn_param"))]
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) timeout: Duration,
    pub(crate) source: Option<Address>,
    pub(crate) backlog: usize,
    pub(crate) private_data: Vec<u8>,
    pub(crate) message_size: usize,
    pub(crate) messages: Option<u32>,
    pub(crate) send_depth: Option<u32>,
    pub(crate) keepalive: Option<Duration>,
    pub(crate) pool: u32,
    pub(crate) shared_domain: bool,
    /// Whether the private data is to follow a stream's greeting.
    pub(crate) for_stream: bool,
    pub(crate) port_space: Option<PortSpace>,
    pub(crate) qp_type: QpType,
    qkey: Option<u32>,
    reuse_address: bool,
    ipv6_only: bool,
    pkey: Option<Pkey>,
    all_paths: bool,
    type_of_service: Option<u8>,
    mtu: Option<Mtu>,
    ack_timeout: Option<Duration>,
    retry_count: u8,
    rnr_retry_count: u8,
    rnr_delay: Duration,
    responder_resources: Option<u8>,
    initiator_depth: Option<u8>,
    resend_interval: Option<Duration>,
    early_resends: Option<bool>,
    psn: Option<Psn>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(15),
            source: None,
            backlog: 0,
            private_data: Vec::new(),
            message_size: 4096,
            messages: None,
            send_depth: None,
            keepalive: Some(DEFAULT_KEEPALIVE),
            pool: 0,
            shared_domain: false,
            for_stream: false,
            port_space: None,
            qp_type: QpType::Reliable,
            qkey: None,
            reuse_address: false,
            ipv6_only: false,
            pkey: None,
            all_paths: false,
            type_of_service: None,
            mtu: None,
            ack_timeout: None,
            retry_count: 7,
            rnr_retry_count: 7,
            rnr_delay: Duration::from_millis(1),
            responder_resources: None,
            initiator_depth: None,
            resend_interval: None,
            early_resends: None,
            psn: None,
        }
    }
}

macro_rules! setters {
    ($($(#[$meta:meta])* $name:ident: $type:ty,)+) => {$(
        $(#[$meta])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = $name.into();
            self
        }
    )+};
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// How long connecting, accepting or closing may take; 15 s by default.
        timeout: Duration,
        /// The local address and port to connect from.
        source: Address,
        /// Whether other connections with this option may have the same source address and port.
        #[doc(alias = "RDMA_OPTION_ID_REUSEADDR")]
        reuse_address: bool,
        /// Whether a listener on `[::]` leaves IPv4 alone.
        #[doc(alias = "RDMA_OPTION_ID_AFONLY")]
        ipv6_only: bool,
        /// How many requests may be on their way to being established. The default and the most is
        /// 1,024, or a quarter of the process's limit of descriptors if that is less. One peer gets
        /// half of the backlog, from 1 to 256. Further requests are dropped, and their senders try
        /// again.
        backlog: usize,
        /// Bytes for the peer's application: at most 56 when connecting (by AF_IB, 92 that start
        /// with a zero), and 196 when accepting. A stream's greeting takes 14 of 56, or of 196.
        private_data: &[u8],
        /// The longest message that [`Connection::recv`](crate::Connection::recv) takes; 4,096
        /// bytes by default. A longer one ends the connection.
        message_size: usize,
        /// How many receives are posted; 8 by default. Up to 256 KiB of unread messages are kept
        /// besides, and the sender then waits. For datagrams it is 256, and more are lost.
        messages: u32,
        /// How many copying calls can be in flight; more wait. 16 by default, and 64 if they are
        /// async.
        send_depth: u32,
        /// How often an idle connection checks that its peer lives, by an empty RDMA write that the
        /// peer's application never sees; every 5 s by default. A dead peer ends the connection
        /// within four intervals plus the time of the retries. Of adopted queue pairs, it covers
        /// only a [`QueuePair`](crate::datapath::QueuePair).
        keepalive: Duration,
        /// How many queue pairs to keep ready for connections like this one; none by default. The
        /// first such connection starts the pool. Each takes a descriptor and the device's memory.
        pool: u32,
        /// Whether the connection is in its device's [shared domain](Stack::domain), where its peer
        /// can use any key of that domain. By default it has a domain of its own.
        shared_domain: bool,
        /// Which service IDs port numbers stand for; by default TCP's, or for datagrams UDP's.
        #[doc(alias = "rdma_port_space")]
        port_space: PortSpace,
        /// The Q_Key of datagrams, in place of the port space's. Linux allows that with AF_IB only.
        qkey: u32,
        /// On InfiniBand, the partition to connect in, in place of the address's.
        pkey: Pkey,
        /// Whether [`Route::paths`](crate::Route::paths) has every path, and not just the first.
        all_paths: bool,
        /// The IP type of service (DSCP × 4) of the data, in both directions. The client decides.
        /// On RoCE the default is the host's: `IBCM_TOS`, or else that of `ibcmd --tos`, or else
        /// the kernel's `default_roce_tos`.
        #[doc(alias = "RDMA_OPTION_ID_TOS")]
        type_of_service: u8,
        /// The largest MTU to offer or accept, if smaller than the port's.
        #[doc(alias = "path_mtu")]
        mtu: Mtu,
        /// How long to await an ACK before resending; about 0.5 s by default on RoCE. A server with
        /// none of its own takes the client's, up to 4.3 s.
        #[doc(alias = "RDMA_OPTION_ID_ACK_TIMEOUT")]
        ack_timeout: Duration,
        /// Resends after a missing ACK: at most 7, the default. The client decides for both ends.
        #[doc(alias = "retry_cnt")]
        retry_count: u8,
        /// How often the peer resends when we have no receive posted. 7, the default, means no
        /// limit.
        #[doc(alias = "rnr_retry")]
        rnr_retry_count: u8,
        /// How long the peer pauses before it resends when we have no receive posted; about 1 ms by
        /// default.
        #[doc(alias = "min_rnr_timer")]
        rnr_delay: Duration,
        /// How many RDMA reads and atomics we serve at once; 16 by default, if the device can.
        /// A server's is lowered to what the client asks for.
        #[doc(alias = "max_dest_rd_atomic")]
        responder_resources: u8,
        /// How many RDMA reads and atomics we have outstanding at once; 16 by default, if the
        /// device can. A server's is lowered to what the client serves.
        #[doc(alias = "max_rd_atomic")]
        initiator_depth: u8,
        /// How long either end waits to resend a lost CM message, up to 15 times. The client
        /// decides. By default it is 4.3 s on RoCE, as on Linux, and 1.1 s on InfiniBand.
        resend_interval: Duration,
        /// Whether we also resend a CM message as soon as it looks lost, which takes milliseconds.
        /// By default the [stack](crate::Builder::early_resends) decides. Lookups are never early.
        early_resends: bool,
        /// The PSN from which the peer is to send. Leave it to chance, which makes forging harder,
        /// unless the peer's library can only send from a fixed one.
        #[doc(alias = "rq_psn")]
        psn: Psn,
    }

    /// Turns the [keepalive](Self::keepalive) off, for a peer that grants no remote write, or whose
    /// soft device may be stopped in a debugger. An end that only receives then never notices a
    /// dead peer.
    pub fn no_keepalive(mut self) -> Self {
        self.keepalive = None;
        self
    }

    /// A new ID with these options.
    pub(crate) fn create_id(&self, stack: &Stack, channel: Option<ChannelKey>) -> Result<Id> {
        let usual = if self.qp_type == QpType::Datagram { PortSpace::Udp } else { PortSpace::Tcp };
        let kind = IdKind { port_space: self.port_space.unwrap_or(usual), qp_type: self.qp_type };
        Id::create(stack, channel, kind, |options| self.apply(options))
    }

    /// On InfiniBand, shortens the default interval between resends. A busy subnet drops MADs, and
    /// Linux's interval would leave a connect too few tries.
    pub(crate) fn adjust_for_link(&self, id: &Id) -> Result<()> {
        let ids = &mut id.runtime().lock().ids;
        if ids.link(id.key()).is_some_and(|link| link.path.destination_lid != Lid(0)) {
            let interval = self.resend_interval.unwrap_or(Duration::from_secs(1));
            ids.options(id.key())?.cm_timeout = Timeout::at_least(interval);
        }
        Ok(())
    }

    /// Checks the options and copies them to an ID's. If it fails, it has changed nothing.
    pub(crate) fn apply(&self, options: &mut IdOptions) -> Result<()> {
        if let Some(mtu) = self.mtu.filter(|mtu| mtu.bytes().is_none()) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("the MTU cannot be the {mtu}"),
            ));
        }
        at_most("retry_count", self.retry_count, MAX_RETRIES)?;
        at_most("rnr_retry_count", self.rnr_retry_count, MAX_RETRIES)?;
        private_data::<ACCEPT_PRIVATE_DATA>(&self.private_data).map_err(CallError::from)?;
        check_psn(self.psn)?;
        // Exponent 0 would mean no timeout at all.
        let finite = |duration| Timeout::at_least(duration).max(Timeout::from_exponent(1));
        options.type_of_service = self.type_of_service.unwrap_or(0);
        options.uses_default_tos = self.type_of_service.is_none();
        (options.pkey, options.all_paths) = (self.pkey, self.all_paths);
        options.sharing.reuse_address = self.reuse_address;
        options.sharing.ipv6_only = self.ipv6_only;
        options.qkey = self.qkey;
        options.mtu = self.mtu;
        options.psn = self.psn;
        options.early_resends = self.early_resends.unwrap_or(options.early_resends);
        options.ack_timeout = self.ack_timeout.map(finite);
        options.rnr_timer = RnrTimer::at_least(self.rnr_delay);
        options.cm_timeout = self.resend_interval.map_or(options.cm_timeout, Timeout::at_least);
        Ok(())
    }

    /// `request` is what the client asks for, if we are the server.
    pub(crate) fn parameters(&self, limits: &Limits, request: Option<&ConnParams>) -> Parameters {
        let depth = |chosen: Option<u8>, most: u8, asked: Option<u8>| {
            Some(chosen.unwrap_or(DEFAULT_READ_DEPTH.min(most)).min(asked.unwrap_or(u8::MAX)))
        };
        Parameters {
            responder_resources: depth(
                self.responder_resources,
                limits.responder_resources,
                request.map(|asked| asked.responder_resources),
            ),
            initiator_depth: depth(
                self.initiator_depth,
                limits.initiator_depth,
                request.map(|asked| asked.initiator_depth),
            ),
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry_count,
            private_data: self.private_data.clone(),
            ..Parameters::default()
        }
    }
}
