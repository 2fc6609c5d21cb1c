//! A client's errands: resolving, requesting, and both in turn.

use std::ops::ControlFlow::{Break, Continue};
use std::time::Duration;

use ibcm_cm_core::id::request_private_data;
use ibcm_datapath::QpControl;
use ibcm_mad::Lid;

use crate::cm::{EventChannel, EventKind, Id, IdState};
use crate::connection::Handshake;
use crate::deadline::Deadline;
use crate::errand::{Errand, Progress};
use crate::{Address, Connection, Error, ErrorKind, Options, Pending, RejectReason, Result, Route};

/// How long a request goes unanswered before we ask whether its path still holds.
const DOUBT_AFTER: Duration = Duration::from_secs(5);

/// The one event that ends a step, with a bad one as its error.
pub(crate) fn outcome(event: Option<EventKind>) -> Result<EventKind> {
    event.ok_or_else(Error::unanswered)?.into_result()
}

/// Finds the port and then the path to a peer.
pub(crate) struct Resolving {
    pub id: Id,
    options: Options,
    deadline: Deadline,
}

impl Resolving {
    pub fn start(
        channel: &EventChannel,
        peer: Address,
        options: &Options,
        deadline: Deadline,
    ) -> Result<Self> {
        let id = options.create_id(channel)?;
        options.source.map(|source| id.bind(source)).transpose()?;
        id.resolve_address(peer, deadline.left())?;
        Ok(Self { id, options: options.clone(), deadline })
    }

    /// Likewise, once it is clear that the options' private data fits a request.
    pub fn for_request(
        channel: &EventChannel,
        peer: Address,
        options: &Options,
        deadline: Deadline,
    ) -> Result<Self> {
        request_private_data(peer, peer, &options.private_data)?;
        Self::start(channel, peer, options, deadline)
    }
}

impl Errand for Resolving {
    type Output = Id;

    fn advance(self, event: Option<EventKind>) -> Progress<Self> {
        if let EventKind::AddressResolved = outcome(event)? {
            self.id.resolve_route(self.deadline.left())?;
            return Ok(Continue(self));
        }
        if self.id.path().is_some_and(|path| path.destination_lid != Lid(0)) {
            self.options.suit_infiniband(&self.id)?;
        }
        Ok(Break(self.id))
    }
}

/// Sends a request, and follows its answer.
pub(crate) struct Requesting<Q> {
    handshake: Handshake,
    queues: Q,
    deadline: Deadline,
}

impl<Q> Requesting<Q> {
    pub fn start(Pending { side: route, queues }: Pending<Route, Q>) -> Result<Self> {
        let Route { handshake, patience, .. } = route;
        handshake.id.connect(&handshake.parameters(None))?;
        Ok(Self { handshake, queues, deadline: Deadline::after(patience) })
    }

    fn queue_pair(&self) -> Option<QpControl> {
        let id = &self.handshake.id;
        id.runtime().with(|state, _| state.queue_pairs.get(&id.key()).cloned())
    }
}

impl<Q> Errand for Requesting<Q> {
    type Output = Connection<Q>;

    fn deadline(&self) -> Deadline {
        self.deadline.or_sooner(Deadline::after(DOUBT_AFTER))
    }

    fn advance(self, event: Option<EventKind>) -> Progress<Self> {
        let id = &self.handshake.id;
        match outcome(event) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                if self.deadline.has_passed() || id.state() == IdState::Closed {
                    id.runtime().doubt(id.key());
                    return Err(error);
                }
                id.recheck_route(self.deadline.left());
                Ok(Continue(self))
            }
            answer => match answer? {
                EventKind::Established(Some(terms)) => {
                    self.handshake.into_connection(terms, true, self.queues).map(Break)
                }
                _ => Err(Error::unanswered()),
            },
        }
    }
}

/// Makes the queues for a route.
pub(crate) type Prepare<Q> = fn(Route) -> Result<Pending<Route, Q>>;

/// Connects to one address, and does so again if the first request is refused as stale.
pub(crate) struct Dialing<Q> {
    stage: Stage<Q>,
    plan: Plan<Q>,
}

enum Stage<Q> {
    Resolving(Box<Resolving>),
    Requesting(Box<Requesting<Q>>),
}

struct Plan<Q> {
    channel: EventChannel,
    peer: Address,
    options: Options,
    deadline: Deadline,
    prepare: Prepare<Q>,
    /// The queue pair that was refused. While it lives, the device cannot give its number again.
    stale: Option<QpControl>,
}

impl<Q> Dialing<Q> {
    pub fn start(
        channel: &EventChannel,
        peer: Address,
        options: &Options,
        deadline: Deadline,
        prepare: Prepare<Q>,
    ) -> Result<Self> {
        let (channel, options) = (channel.clone(), options.clone());
        Plan { channel, peer, options, deadline, prepare, stale: None }.dial()
    }
}

impl<Q> Plan<Q> {
    fn dial(self) -> Result<Dialing<Q>> {
        let first = Resolving::for_request(&self.channel, self.peer, &self.options, self.deadline)?;
        Ok(Dialing { stage: Stage::Resolving(Box::new(first)), plan: self })
    }

    fn request(&self, id: Id) -> Result<Requesting<Q>> {
        let route = Route::new(id, &self.channel, &self.options, self.deadline)?;
        Requesting::start((self.prepare)(route)?)
    }
}

impl<Q> Errand for Dialing<Q> {
    type Output = Connection<Q>;

    fn deadline(&self) -> Deadline {
        match &self.stage {
            Stage::Resolving(resolving) => resolving.deadline(),
            Stage::Requesting(requesting) => requesting.deadline(),
        }
    }

    fn advance(self, event: Option<EventKind>) -> Progress<Self> {
        let Self { stage, mut plan } = self;
        let is_stale = matches!(&event, Some(EventKind::Rejected(rejection))
            if rejection.reason == RejectReason::StaleConnection);
        let stage = match stage {
            Stage::Resolving(resolving) => match resolving.advance(event)? {
                Continue(resolving) => Stage::Resolving(Box::new(resolving)),
                Break(id) => Stage::Requesting(Box::new(plan.request(id)?)),
            },
            Stage::Requesting(refused) if is_stale && plan.stale.is_none() => {
                plan.stale = Some(refused.queue_pair().ok_or_else(Error::stopped)?);
                // First, as the options may name its port.
                drop(refused);
                return plan.dial().map(Continue);
            }
            Stage::Requesting(requesting) => match requesting.advance(event)? {
                Continue(requesting) => Stage::Requesting(Box::new(requesting)),
                Break(connection) => return Ok(Break(connection)),
            },
        };
        Ok(Continue(Self { stage, plan }))
    }
}
