//! A connection's paths: which it has, whose MADs count, and the move from one to another.

use ibcm_mad::{AlternatePath, CommId, Migration, Path, QpAttributes, QpState, Timeout};

use crate::alternate::Exchanges;
use crate::connection::Connection;
use crate::link::round_trip;
use crate::{Endpoint, Link, State, Via, WrongState};

/// An alternate path, and how long our queue pair awaits an ACK on it.
#[derive(Clone, Copy)]
pub(crate) struct Alternate {
    pub link: Link,
    pub ack_timeout: Timeout,
}

impl Alternate {
    /// One that the peer described, with the ACK timeout that it asked for.
    pub fn described(link: Link, ack_timeout: Timeout) -> Self {
        Self { link, ack_timeout: ack_timeout.max(round_trip(&link.path)) }
    }

    pub fn for_queue_pair(&self) -> AlternatePath {
        AlternatePath {
            address: self.link.data,
            port: self.link.port.number,
            pkey_index: self.link.pkey_index,
            ack_timeout: self.ack_timeout,
        }
    }
}

/// What only a connection with more than one path needs.
#[derive(Clone, Default)]
pub(crate) struct MorePaths {
    /// The primary's.
    pub reverse: Option<Path>,
    pub alternate: Option<Alternate>,
    /// The primary before the last migration, which the peer may not have noticed.
    pub former: Option<Link>,
    pub exchanges: Exchanges,
}

impl MorePaths {
    #[inline]
    pub fn if_needed(primary: &Link, alternate: Option<Alternate>) -> Option<Box<Self>> {
        (primary.reverse.is_some() || alternate.is_some())
            .then(|| Box::new(Self { reverse: primary.reverse, alternate, ..Self::default() }))
    }
}

impl Connection {
    pub fn primary(&self) -> Link {
        self.link.with_reverse(self.more.as_ref().and_then(|more| more.reverse))
    }

    pub fn alternate(&self) -> Option<&Alternate> {
        self.more.as_ref()?.alternate.as_ref()
    }

    pub fn more(&mut self) -> &mut MorePaths {
        self.more.get_or_insert_default()
    }

    /// For a path of our own choice.
    pub fn with_ack_timeout(&self, link: Link) -> Alternate {
        let delay = self.peer.map(|peer| peer.ack_delay).unwrap_or_default();
        if self.active {
            Alternate { link, ack_timeout: Timeout::for_ack(delay, link.path.packet_lifetime) }
        } else {
            Alternate::described(link, delay)
        }
    }

    /// Whether a MAD that came this way is from our peer.
    #[inline]
    pub fn hears(&self, via: &Via) -> bool {
        via.comes_from(self.link.origin()) || self.hears_on_other_path(via)
    }

    #[cold]
    fn hears_on_other_path(&self, via: &Via) -> bool {
        self.primary().hears(via)
            || self.more.as_ref().is_some_and(|more| {
                [more.alternate.map(|it| it.link), more.former, more.exchanges.proposed]
                    .iter()
                    .flatten()
                    .any(|link| link.hears(via))
            })
    }

    fn usable_alternate(&self) -> Option<Alternate> {
        let over = matches!(self.state, State::TimeWait | State::Idle);
        self.alternate().copied().filter(|_| self.peer.is_some() && !over)
    }
}

impl Endpoint {
    /// A connection's primary link, and its alternate.
    pub fn links(&self, id: CommId) -> Option<(Link, Option<Link>)> {
        let connection = self.connections.get(&id)?;
        Some((connection.primary(), connection.alternate().map(|alternate| alternate.link)))
    }

    /// What gives the alternate to a queue pair in RTS, and rearms it.
    pub fn alternate_attributes(&self, id: CommId) -> Result<QpAttributes, WrongState> {
        let mut attributes = QpAttributes::for_state(QpState::ReadyToSend);
        attributes.alternate = Some(self.usable_alternate(id)?.for_queue_pair());
        attributes.migration = Some(Migration::Rearm);
        Ok(attributes)
    }

    /// Follows a queue pair that has moved to its alternate: that becomes the primary, for MADs
    /// too, and the connection has no alternate until another is loaded.
    pub fn migrated(&mut self, id: CommId) -> Result<(), WrongState> {
        let Alternate { mut link, ack_timeout } = self.usable_alternate(id)?;
        self.forget_peer_names(id);
        let connection = self.connection(id);
        let former = connection.primary();
        // A queue pair has one MTU, whichever path it is on.
        link.path.mtu = former.path.mtu;
        (connection.link, connection.ack_timeout) = (link.into(), ack_timeout);
        let more = connection.more();
        (more.reverse, more.alternate, more.former) = (link.reverse, None, Some(former));
        self.connections[&id]
            .for_peer_names(|name| _ = self.by_peer_name.entry(name).or_insert(id));
        Ok(())
    }

    /// For when the queue pair has not taken the alternate, and so will never move to it.
    pub fn drop_alternate(&mut self, id: CommId) {
        if self.usable_alternate(id).is_ok() {
            self.connection(id).more().alternate = None;
        }
    }

    fn usable_alternate(&self, id: CommId) -> Result<Alternate, WrongState> {
        let connection = self.connections.get(&id);
        connection.and_then(|it| it.usable_alternate()).ok_or(WrongState(self.state(id)))
    }
}
