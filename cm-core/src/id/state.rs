//! One ID, the counterpart of an `rdma_cm_id`: its state, its options and what it has learnt.
//!
//! This file has only the data. The manager's calls, in the other files of `id`, change it.

use std::collections::HashMap;
use std::sync::Arc;

use crate::{Link, Origin, PortId, ReadDepths, ReqParams, Versions};
use ibcm_mad::cm::{Ece, PortSpace, PrivateDataTooLong, Transport};
use ibcm_mad::sa::PathRecord;
use ibcm_mad::{CommId, Gid, Lid, Mtu, Pkey, Psn, QpAttributes, RnrTimer, Timeout};

use ibcm_sidr::LookupId;
use smallvec::SmallVec;

use crate::id::{Address, Binding, ChannelKey, Event, IdKey, Rejection, Resolution, Sharing};

/// The kind of queue pair that an ID is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpType {
    /// A reliable connection.
    Reliable,
    /// Unreliable datagrams, whose services are looked up by SIDR.
    Datagram,
    /// An unreliable connection (UC), for a queue pair of your own.
    Unreliable,
    /// The sending end of XRC, which connects, for a queue pair of your own.
    XrcInitiator,
    /// The receiving end of XRC, which listens, for a queue pair of your own.
    XrcTarget,
}

impl QpType {
    /// The transport type that a REQ for this kind of queue pair names.
    pub(crate) fn transport(self) -> Transport {
        match self {
            Self::Unreliable => Transport::UnreliableConnected,
            Self::XrcInitiator | Self::XrcTarget => Transport::ExtendedReliable,
            Self::Reliable | Self::Datagram => Transport::ReliableConnected,
        }
    }

    /// The kind of listener that takes a request.
    pub(crate) fn serving(transport: Transport) -> Option<Self> {
        [Self::Reliable, Self::Unreliable, Self::XrcTarget]
            .into_iter()
            .find(|kind| kind.transport() == transport)
    }
}

/// What is fixed when an ID is made. The default is TCP's port space, with reliable connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdKind {
    /// Which service IDs its port numbers stand for.
    pub port_space: PortSpace,
    /// The kind of its queue pair.
    pub qp_type: QpType,
}

impl From<PortSpace> for IdKind {
    /// With the port space's own kind of queue pair: datagrams for UDP and IPoIB.
    fn from(port_space: PortSpace) -> Self {
        let is_for_datagrams = matches!(port_space, PortSpace::Udp | PortSpace::IpOverIb);
        Self {
            port_space,
            qp_type: if is_for_datagrams { QpType::Datagram } else { QpType::Reliable },
        }
    }
}

impl Default for IdKind {
    fn default() -> Self {
        Self { port_space: PortSpace::Tcp, qp_type: QpType::Reliable }
    }
}

/// How far an ID has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IdState {
    /// It is new.
    Idle,
    /// It has a local address and port.
    Bound,
    /// It takes requests.
    Listening,
    /// The peer's address is being resolved.
    ResolvingAddress,
    /// Both GIDs are known.
    AddressResolved,
    /// A path is being looked for.
    ResolvingRoute,
    /// It can connect.
    RouteResolved,
    /// Its request awaits an answer.
    Connecting,
    /// A REP has come, and the ID has yet to send RTU.
    Responded,
    /// It stands for a peer's request, to accept or reject.
    Requested,
    /// Its REP awaits RTU.
    Accepting,
    /// Both ends may send.
    Connected,
    /// Its DREQ awaits DREP.
    Disconnecting,
    /// Its connection has ended, or failed to begin.
    Closed,
    /// It was refused or given up on this side, or by a requester; it gets no more events.
    Abandoned,
    /// Its device has been removed. All that is left is to destroy it.
    Removed,
}

/// Settings of an ID. A request's ID starts with its listener's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IdOptions {
    /// How its address and port are shared. It takes effect when binding.
    pub sharing: Sharing,
    /// The IP type of service (DSCP × 4) of the data, in both directions. The requester decides.
    pub type_of_service: u8,
    /// Whether a type of service of 0 stands for the host's default, as it does unless this is
    /// cleared.
    pub uses_default_tos: bool,
    /// On InfiniBand, the partition to connect in, in place of the address's.
    pub pkey: Option<Pkey>,
    /// The Q_Key of its datagrams, in place of the port space's. Linux allows that with AF_IB only.
    pub qkey: Option<u32>,
    /// Whether resolving the route finds every path, to choose among.
    pub all_paths: bool,
    /// Whether a peer's LAP is refused at once, with no event.
    pub refuses_alternates: bool,
    /// The largest MTU to offer or accept, if smaller than the port's.
    pub mtu: Option<Mtu>,
    /// How long our queue pair awaits an ACK, in place of what the path implies.
    pub ack_timeout: Option<Timeout>,
    /// The pause that we ask for when no receive is posted: about 1 ms, where Linux asks for 655.
    pub rnr_timer: RnrTimer,
    /// The PSN that we announce, from which the peer then sends. Leave it to chance, unless a queue
    /// pair of another library can only expect a fixed one.
    pub psn: Option<Psn>,
    /// How long either end waits to resend a CM message. As on Linux, 4.3 s. The requester decides.
    pub cm_timeout: Timeout,
    /// How often either end may resend a CM message, at most 15. The requester decides.
    pub max_cm_retries: u8,
    /// Whether we also resend a REQ, REP or DREQ as soon as it looks lost. It takes effect when
    /// connecting or accepting, and is on by default. Lookups are never resent early.
    pub early_resends: bool,
}

impl IdOptions {
    /// The attributes that a handshake has agreed, with the application's own timers.
    #[inline(always)]
    pub(crate) fn applied_to(&self, mut agreed: QpAttributes) -> QpAttributes {
        agreed.rnr_timer = agreed.rnr_timer.and(Some(self.rnr_timer));
        agreed.ack_timeout = agreed.ack_timeout.map(|path| self.ack_timeout.unwrap_or(path));
        agreed
    }

    pub(crate) fn resend_policy(&self) -> crate::ResendPolicy {
        use crate::ResendPolicy::{Announced, Early};
        if self.early_resends { Early } else { Announced }
    }
}

impl Default for IdOptions {
    fn default() -> Self {
        Self {
            sharing: Sharing::default(),
            type_of_service: 0,
            uses_default_tos: true,
            pkey: None,
            qkey: None,
            all_paths: false,
            refuses_alternates: false,
            mtu: None,
            ack_timeout: None,
            rnr_timer: RnrTimer::from_code(14),
            psn: None,
            // Linux's `CMA_CM_RESPONSE_TIMEOUT` and `CMA_MAX_CM_RETRIES`.
            cm_timeout: Timeout::from_exponent(20),
            max_cm_retries: 15,
            early_resends: true,
        }
    }
}

/// A call that cannot be made. It has changed nothing and sent nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// The ID's state does not allow the call.
    #[error("not possible while the ID is in state {0:?}")]
    WrongState(IdState),
    /// The requester gave up, or the request was already refused.
    #[error("the connection was given up before it began")]
    Abandoned,
    /// The ID has been destroyed.
    #[error("the ID has been destroyed")]
    Destroyed,
    /// Linux takes the first byte of an AF_IB request's private data for a version.
    #[error("the private data of an AF_IB request must start with a zero byte")]
    FirstByte,
    /// A path is not between the ID's device and its peer.
    #[error("{0}")]
    WrongPath(&'static str),
    /// The private data does not fit.
    #[error(transparent)]
    PrivateData(#[from] PrivateDataTooLong),
}

pub(crate) struct Id<F, T> {
    /// All that the manager's owner keeps for it.
    pub data: T,
    /// Tells the order in which IDs were made.
    pub serial: u64,
    pub state: IdState,
    pub channel: Option<ChannelKey>,
    /// The unread events, each with the serial number that its channel knows it by.
    pub events: SmallVec<[(u64, Event<F>); 1]>,
    pub kind: IdKind,
    pub options: IdOptions,
    pub binding: Option<Binding>,
    pub local: Option<Address>,
    pub peer: Option<Address>,
    pub resolution: Option<Arc<Resolution>>,
    pub link: Option<Link>,
    /// The alternate link, until the connection takes it over.
    pub alternate: Option<Box<Link>>,
    pub records: Option<Arc<[PathRecord]>>,
    pub connection: Option<CommId>,
    pub lookup: Option<LookupId>,
    /// Kept while connecting, to ask again with a smaller MTU.
    pub req: Option<Box<ReqParams>>,
    /// The class versions that it has yet to ask in.
    pub versions: Versions,
    pub skips_standard_version: bool,
    /// The REJ in version 2 that made the ID ask in our own version. It is reported unless the
    /// second request gets a real answer.
    pub first_refusal: Option<Box<Rejection>>,
    /// The vendor options of the peer's request or acceptance.
    pub peer_ece: Ece,
    /// The read depths that would agree with a request.
    pub asked_depths: ReadDepths,
    pub backlog: usize,
    /// How many of a listener's requests nobody has read yet.
    pub unread_requests: usize,
    /// The counts of a listener whose backlog includes requests until they are established.
    pub unconfirmed: Option<Box<Unconfirmed>>,
    /// For a request in those counts: its listener and its sender.
    pub counted: Option<(IdKey, Origin)>,
    /// Where the peer's latest LAP leads, if that is known to be a port of the peer's node.
    pub peers_other_port: Option<(Gid, Lid)>,
}

/// A listener's requests that are neither established nor over.
#[derive(Default)]
pub(crate) struct Unconfirmed {
    pub total: usize,
    pub by_sender: HashMap<Origin, usize>,
}

impl<F, T: Default> Id<F, T> {
    pub fn new(
        serial: u64,
        channel: Option<ChannelKey>,
        kind: IdKind,
        options: IdOptions,
    ) -> Box<Self> {
        Box::new(Self {
            data: T::default(),
            serial,
            state: IdState::Idle,
            channel,
            events: SmallVec::new(),
            kind,
            options,
            binding: None,
            local: None,
            peer: None,
            resolution: None,
            link: None,
            alternate: None,
            records: None,
            connection: None,
            lookup: None,
            req: None,
            versions: Versions::Standard,
            skips_standard_version: false,
            first_refusal: None,
            peer_ece: Ece::default(),
            backlog: 0,
            unread_requests: 0,
            unconfirmed: None,
            counted: None,
            peers_other_port: None,
            asked_depths: ReadDepths::default(),
        })
    }

    /// If it stands for a request that nobody has read yet, its listener.
    pub fn unread_request(&self) -> Option<IdKey> {
        match self.events.first()? {
            (_, Event::ConnectRequest { listener, .. }) => Some(*listener),
            _ => None,
        }
    }

    /// The RDMA port that it is tied to by now.
    pub fn port(&self) -> Option<PortId> {
        let resolved = || self.resolution.as_ref().map(|resolution| resolution.port.id);
        self.link.as_ref().map(|link| link.port.id).or_else(resolved).or_else(|| self.binding?.port)
    }

    /// The error for a call that this state does not allow.
    pub fn refusal(&self) -> CallError {
        match self.state {
            IdState::Abandoned => CallError::Abandoned,
            state => CallError::WrongState(state),
        }
    }
}
