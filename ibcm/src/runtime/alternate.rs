//! A connection's alternate path. The state machines exchange LAP and APR. This file decides
//! whether to take a path that the peer proposes, and gives an agreed path to the queue pair.

use ibcm_cm_core::Link;
use ibcm_cm_core::id::{Event, IdKey};
use ibcm_host::Input;
use ibcm_mad::cm::Message;
use ibcm_mad::{Lid, Migration, Path, QpAttributes};

use super::entry::RawEvent;
use super::step::Runtime;
use crate::{Error, ErrorKind, Paths, Result};

impl Runtime {
    /// Checks paths that the user or the peer has given, and has the host make a link of them.
    pub fn link(&self, paths: &Paths) -> Result<Link> {
        let mut all = [Some(paths.forward), paths.reverse, paths.cm].into_iter().flatten();
        if all.any(|path| path.mtu.bytes().is_none() || path.service_level > 15) {
            let fault = "a path needs an MTU from 256 to 4096 and a service level below 16";
            return Err(Error::new(ErrorKind::InvalidInput, fault));
        }
        Ok(self.host.link(paths)?)
    }

    /// Answers a proposal, and gives the attached queue pair whatever path was agreed.
    pub fn follow_alternate(&self, key: IdKey, event: &RawEvent) -> Result<()> {
        match *event {
            Event::AlternateRefused(None) => {
                let cause =
                    "the peer never answered; Linux takes an alternate path only with the request";
                return Err(Error::new(ErrorKind::TimedOut, cause));
            }
            Event::AlternateRefused(Some(status)) => {
                let cause = format!("the peer refused the path: {status}");
                return Err(Error::new(ErrorKind::Rejected, cause));
            }
            Event::AlternateProposed(path) => {
                self.follow_migration(key);
                // The queue pair is armed first, as the peer may migrate as soon as it has our APR.
                let is_allowed = self.allows_alternate(key, &path);
                let link = is_allowed.then(|| self.link(&path.into()).ok()).flatten();
                let link = link.filter(|link| self.try_alternate(key, link));
                if !self.step(|core, now| core.ids.answer_alternate(now, key, link))? {
                    let cause = match is_allowed {
                        true => "the peer proposed a path that this device cannot take",
                        false => "the peer proposed a path that may lead to another host",
                    };
                    return Err(Error::new(ErrorKind::NoRoute, cause));
                }
                return Ok(());
            }
            _ => {}
        }
        let attributes = self.lock().ids.alternate_attributes(key)?;
        self.modify(key, &attributes).inspect_err(|_| self.lock().ids.drop_alternate(key))
    }

    /// Follows an open connection's event, and tells whoever has proposed the path.
    pub(super) fn settle_alternate(&self, key: IdKey, event: &RawEvent) {
        let outcome = self.follow_alternate(key, event);
        if let Event::AlternateProposed(_) = event {
            return outcome.unwrap_or_else(|error| tracing::info!("{error}"));
        }
        self.report(|core| {
            if let Ok(entry) = core.entry(key) {
                entry.alternate = Some(outcome);
                core.wake(key);
            }
        });
    }

    /// Whether a proposed path is known to lead to the peer, or the application approves it.
    /// Without this check a peer could aim our queue pair at a third host.
    fn allows_alternate(&self, key: IdKey, path: &Path) -> bool {
        let core = self.lock();
        let (is_peers, primary) = (core.ids.leads_to_peer(key, path), core.ids.link(key).copied());
        drop(core);
        let approval = self.approve_alternate.get().zip(primary);
        is_peers || approval.is_some_and(|(approve, primary)| approve(&primary.path, path))
    }

    /// Puts to the application each request's alternate path that the host has declined.
    pub(super) fn approve_requested_alternates(&self, inputs: &mut [Input]) {
        let Some(approve) = self.approve_alternate.get() else { return };
        for input in inputs {
            if let Input::Mad { mad: Some(mad), arrival: Ok(arrival), .. } = input
                && let Message::Request(request) = &mad.message
                // On RoCE, a request's alternate is always declined.
                && arrival.alternate.is_none() && arrival.link.path.source_lid != Lid(0)
                && let Some(path) = request.alternate_path().map(|it| request.path_back(it))
                && approve(&arrival.link.path, &path)
            {
                arrival.alternate = self.link(&path.into()).ok();
            }
        }
    }

    /// Whether the link is of the connection's device, and the attached queue pair takes it.
    fn try_alternate(&self, key: IdKey, link: &Link) -> bool {
        let attributes = self.lock().ids.proposed_attributes(key, *link);
        attributes.is_some_and(|attributes| self.modify(key, &attributes).is_ok())
    }

    /// Tells the state machines if the queue pair has moved to its alternate path. A device
    /// migrates by itself, on a fault or after the peer, so we look before we send a CM message.
    pub fn follow_migration(&self, key: IdKey) {
        let is_armed = self.lock().ids.has_alternate(key);
        let state = is_armed.then(|| self.attached(key)?.query().ok()?.migration).flatten();
        if state == Some(Migration::Migrated) {
            // It is too late once the connection is closed.
            let _ = self.step(|core, _| core.ids.migrated(key));
        }
    }

    /// Changes the attached queue pair, if there is one.
    pub fn modify(&self, key: IdKey, attributes: &QpAttributes) -> Result<()> {
        Ok(self.attached(key).map_or(Ok(()), |queue_pair| queue_pair.modify(attributes))?)
    }
}
