//! An ID's alternate path: loading one, and migrating to it.
//!
//! These calls check that a path fits the ID, and leave LAP and APR to the `Endpoint`.

use std::time::Instant;

use crate::{Link, Via};
use ibcm_mad::cm::{AlternatePathStatus, LoadAlternatePath};
use ibcm_mad::{Lid, Path, QpAttributes};

use crate::id::{CallError, IdKey, IdState, Manager};

/// Checks that both links start on one device, as a queue pair cannot move to another.
pub(crate) fn check(primary: &Link, alternate: &Link) -> Result<(), CallError> {
    let fault = CallError::WrongPath("the alternate path must start on the primary's device");
    (primary.port.node_guid == alternate.port.node_guid).then_some(()).ok_or(fault)
}

impl<F, T: Default, C: Default> Manager<F, T, C> {
    /// The link to fail over to, if there is one.
    pub fn alternate(&self, key: IdKey) -> Option<Link> {
        let id = self.ids.get(key.0)?;
        id.connection.map_or(id.alternate.as_deref().copied(), |open| self.endpoint.links(open)?.1)
    }

    /// Whether there is a link to fail over to.
    #[inline]
    pub fn has_alternate(&self, key: IdKey) -> bool {
        self.ids.get(key.0).is_some_and(|id| match &id.connection {
            Some(open) => {
                self.endpoint.connections.get(open).is_some_and(|it| it.alternate().is_some())
            }
            None => id.alternate.is_some(),
        })
    }

    /// Proposes an alternate path to the peer. One event follows, unless the connection ends first.
    pub fn load_alternate(
        &mut self,
        now: Instant,
        key: IdKey,
        link: Link,
    ) -> Result<(), CallError> {
        let id = self.in_state(key, IdState::Connected)?;
        check(&id.link.ok_or(id.refusal())?, &link)?;
        let link = id.tuned(link);
        if id.link.is_some_and(|primary| primary.path.mtu.min(link.path.mtu) != primary.path.mtu) {
            return Err(CallError::WrongPath("the alternate path must carry the connection's MTU"));
        }
        self.step(key, &[IdState::Connected], IdState::Connected, |endpoint, connection| {
            endpoint.load_alternate(now, connection, link)
        })
    }

    /// Whether a path that the peer has proposed is known to lead to the peer: to the same port as
    /// the primary, or to one that the host has found on the same node.
    pub fn leads_to_peer(&self, key: IdKey, path: &Path) -> bool {
        let Some((id, primary)) = self.ids.get(key.0).zip(self.link(key)) else { return false };
        // On InfiniBand the LID decides where packets go, whatever the GID.
        let (primary, end) = (&primary.path, (path.destination, path.destination_lid));
        let is_same_lid = primary.source_lid == Lid(0) || primary.destination_lid == end.1;
        primary.destination == end.0 && is_same_lid || id.peers_other_port == Some(end)
    }

    /// Records that a LAP's path leads to the node that sent the LAP, as the host has found.
    pub(crate) fn note_peers_port(&mut self, via: &Via, lap: &LoadAlternatePath, path: &Path) {
        if self.endpoint.find(via, lap.receiver, Some(lap.sender)).is_ok()
            && let Some(key) = self.ids.key_at(self.endpoint.connection(lap.receiver).owner)
            && let Some(id) = self.ids.get_mut(key).filter(|id| id.connection == Some(lap.receiver))
        {
            id.peers_other_port = Some((path.destination, path.destination_lid));
        }
    }

    /// Answers the peer's proposal, with the link that the host has made of it, if any.
    /// Returns whether it was taken.
    pub fn answer_alternate(
        &mut self,
        now: Instant,
        key: IdKey,
        link: Option<Link>,
    ) -> Result<bool, CallError> {
        let primary = self.id(key)?.link;
        let link = link.filter(|link| primary.is_some_and(|primary| check(&primary, link).is_ok()));
        self.step(key, &[IdState::Connected], IdState::Connected, |endpoint, connection| {
            endpoint.answer_alternate(now, connection, link.ok_or(AlternatePathStatus::InvalidGid))
        })?;
        Ok(link.is_some())
    }

    /// The attributes that give the alternate path to a queue pair in RTS.
    pub fn alternate_attributes(&mut self, key: IdKey) -> Result<QpAttributes, CallError> {
        let id = self.ids.get(key.0).ok_or(CallError::Destroyed)?;
        let attributes =
            id.connection.and_then(|open| self.endpoint.alternate_attributes(open).ok());
        attributes.ok_or(CallError::WrongPath("the connection has no alternate path"))
    }

    /// The same attributes for the link of a peer's proposal, if that fits the connection.
    pub fn proposed_attributes(&mut self, key: IdKey, link: Link) -> Option<QpAttributes> {
        let id = self.ids.get(key.0)?;
        check(id.link.as_ref()?, &link).ok()?;
        self.endpoint.proposed_attributes(id.connection?, link)
    }

    /// Notes that the queue pair has refused the alternate path.
    pub fn drop_alternate(&mut self, key: IdKey) {
        if let Some(open) = self.ids.get(key.0).and_then(|id| id.connection) {
            self.endpoint.drop_alternate(open);
        }
    }

    /// Notes that the queue pair has moved to the alternate path, so that MADs take it too.
    pub fn migrated(&mut self, key: IdKey) -> Result<(), CallError> {
        let link = self
            .alternate(key)
            .ok_or(CallError::WrongPath("the connection has no alternate path"))?;
        self.step(key, &[IdState::Connected], IdState::Connected, |endpoint, connection| {
            endpoint.migrated(connection)
        })?;
        self.id(key)?.link = Some(link);
        Ok(())
    }
}
