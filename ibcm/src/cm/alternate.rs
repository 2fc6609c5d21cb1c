//! An ID's alternate path, and what its queue pair needs for it.

use ibcm_cm_core::Link;
use ibcm_cm_core::id::Event;
use ibcm_mad::{AlternatePath, Migration, Path, QpAttributes, Timeout};

use super::{EventKind, Id, IdKey};
use crate::runtime::Runtime;
use crate::{Error, ErrorKind, Paths, Result};

impl Id {
    /// The path to fail over to, if there is one.
    pub fn alternate_path(&self) -> Option<Path> {
        self.look(|manager| Some(manager.alternate(self.key())?.path))
    }

    /// Proposes an alternate path for an open connection. `AlternateLoaded` or `AlternateError`
    /// follows; Linux never answers, so against it the error comes once the retries are used up.
    pub fn load_alternate(&self, paths: impl Into<Paths>) -> Result<()> {
        let turn = self.take_turn()?;
        turn.skip_unread()?;
        let link = self.runtime().link(&paths.into())?;
        self.runtime().follow_migration(self.key());
        self.call(|manager, now| manager.load_alternate(now, self.key(), link))?;
        turn.complete(|event| {
            matches!(event, EventKind::AlternateLoaded | EventKind::AlternateError(_))
        })
    }

    /// What gives the alternate path to a queue pair of your own that is in RTS.
    pub fn alternate_attributes(&self) -> Result<QpAttributes> {
        Ok(self.call(|manager, _| manager.alternate_attributes(self.key()))?)
    }

    /// Makes the alternate path the primary, for the attached queue pair and for the CM's messages.
    /// Call it too when a queue pair of your own has migrated.
    pub fn migrate_path(&self) -> Result<()> {
        self.alternate_attributes()?;
        let mut attributes = QpAttributes::default();
        attributes.migration = Some(Migration::Migrated);
        self.runtime().modify(self.key(), &attributes)?;
        Ok(self.call(|manager, _| manager.migrated(self.key()))?)
    }
}

impl Runtime {
    /// The link along paths of the user's or the peer's.
    pub(crate) fn link(&self, paths: &Paths) -> Result<Link> {
        let all = [Some(paths.forward), paths.reverse, paths.cm].into_iter().flatten();
        if all.into_iter().any(|path| path.mtu.bytes().is_none() || path.service_level > 15) {
            let fault = "a path needs an MTU from 256 to 4096 and a service level below 16";
            return Err(Error::new(ErrorKind::InvalidInput, fault));
        }
        Ok(self.host.link(paths)?)
    }

    /// Answers a proposal, and gives the attached queue pair whatever path was agreed.
    pub(crate) fn follow_alternate(
        &self,
        key: IdKey,
        event: &Event<ibcm_host::Error>,
    ) -> Result<()> {
        match *event {
            Event::AlternateRefused(None) => {
                let cause =
                    "the peer never answered; Linux takes an alternate path only with the request";
                return Err(Error::new(ErrorKind::TimedOut, cause));
            }
            Event::AlternateRefused(Some(status)) => {
                return Err(Error::new(
                    ErrorKind::Rejected,
                    format!("the peer refused the path: {status}"),
                ));
            }
            Event::AlternateProposed(path) => {
                self.follow_migration(key);
                // First, so that the peer is never told of a path that our queue pair lacks.
                let link =
                    self.link(&path.into()).ok().filter(|link| self.try_alternate(key, link));
                if !self.with(|state, now| state.manager.answer_alternate(now, key, link))? {
                    let cause = "the peer proposed a path that this device cannot take";
                    return Err(Error::new(ErrorKind::NoRoute, cause));
                }
            }
            _ => {}
        }
        let attributes = self.with(|state, _| state.manager.alternate_attributes(key))?;
        self.modify(key, &attributes)
            .inspect_err(|_| self.with(|state, _| state.manager.drop_alternate(key)))
    }

    /// Whether the link is of the connection's device, and the attached queue pair takes it.
    fn try_alternate(&self, key: IdKey, link: &Link) -> bool {
        let primary = self.with(|state, _| state.manager.link(key));
        let mut attributes = QpAttributes::default();
        let (address, port, pkey_index) = (link.data, link.port.number, link.pkey_index);
        let ack_timeout = Timeout::for_ack(link.port.ack_delay, link.path.packet_lifetime);
        attributes.alternate = Some(AlternatePath { address, port, pkey_index, ack_timeout });
        primary.is_some_and(|primary| primary.port.node_guid == link.port.node_guid)
            && self.modify(key, &attributes).is_ok()
    }

    /// A device migrates by itself, on a fault or after the peer, so we look before we send.
    pub(crate) fn follow_migration(&self, key: IdKey) {
        let armed = self
            .look(|state| state.manager.alternate(key).and(state.queue_pairs.get(&key).cloned()));
        let state = armed.and_then(|queue_pair| queue_pair.query().ok()?.migration);
        if state == Some(Migration::Migrated) {
            let _too_late_once_closed = self.with(|state, _| state.manager.migrated(key));
        }
    }

    /// Has the host drop what it has cached about a link on which nothing answers.
    pub(crate) fn doubt(&self, key: IdKey) {
        self.with(|state, _| state.manager.link(key)).inspect(|link| self.host.doubt(link));
    }

    fn modify(&self, key: IdKey, attributes: &QpAttributes) -> Result<()> {
        let attached = self.with(|state, _| state.queue_pairs.get(&key).cloned());
        Ok(attached.map_or(Ok(()), |queue_pair| queue_pair.modify(attributes))?)
    }
}
