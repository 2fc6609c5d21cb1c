//! Automatic path migration: arming a queue pair with the alternate path, and following it there.
//!
//! The path comes from the handshake or from a LAP (`alternate`). The device moves the queue pair
//! by itself, and the owner reports that with `Endpoint::migrated`.

use ibcm_mad::{CommId, Migration, QpAttributes, QpState};

use crate::paths::{Alternate, LapState};
use crate::{Endpoint, Link, WrongState};

fn rearming(alternate: &Alternate) -> QpAttributes {
    let mut attributes = QpAttributes::for_state(QpState::ReadyToSend);
    attributes.alternate = Some(alternate.for_queue_pair());
    attributes.migration = Some(Migration::Rearm);
    attributes
}

impl Endpoint {
    /// A connection's primary link, and its alternate.
    pub fn links(&self, id: CommId) -> Option<(Link, Option<Link>)> {
        let connection = self.connections.get(&id)?;
        Some((connection.primary(), connection.alternate().map(|alternate| alternate.link)))
    }

    /// The attributes that give the alternate path to a queue pair in RTS, and rearm it (Linux:
    /// `cm_init_qp_rts_attr`).
    pub fn alternate_attributes(&self, id: CommId) -> Result<QpAttributes, WrongState> {
        Ok(rearming(&self.usable_alternate(id)?))
    }

    /// The same attributes for a path that the peer has proposed, and that awaits our answer.
    pub fn proposed_attributes(&mut self, id: CommId, link: Link) -> Option<QpAttributes> {
        let laps = &mut self.connections.get_mut(&id)?.extra_paths.as_deref_mut()?.laps;
        let ack_timeout = laps.theirs_in(LapState::Reported)?.path.ack_timeout;
        Some(rearming(&Alternate::requested(link, ack_timeout)))
    }

    /// Follows a queue pair that has moved to its alternate: that becomes the primary, for MADs
    /// too, and the connection has no alternate until another is loaded.
    pub fn migrated(&mut self, id: CommId) -> Result<(), WrongState> {
        let Alternate { mut link, ack_timeout } = self.usable_alternate(id)?;
        self.remove_peer_keys(id);
        let connection = self.connection(id);
        let former = connection.primary();
        // A queue pair has one MTU, whichever path it is on.
        link.path.mtu = former.path.mtu;
        (connection.link, connection.ack_timeout) = (link.into(), ack_timeout);
        let extra_paths = connection.extra_paths();
        (extra_paths.reverse, extra_paths.alternate, extra_paths.former) =
            (link.reverse, None, Some(former));
        self.connections[&id]
            .for_each_peer_key(|key| _ = self.by_peer_key.entry(key).or_insert(id));
        Ok(())
    }

    /// Forgets the alternate path, because the queue pair has refused it and will never move to it.
    pub fn drop_alternate(&mut self, id: CommId) {
        if self.usable_alternate(id).is_ok() {
            self.connection(id).extra_paths().alternate = None;
        }
    }

    fn usable_alternate(&self, id: CommId) -> Result<Alternate, WrongState> {
        let connection = self.connections.get(&id);
        connection.and_then(|it| it.usable_alternate()).ok_or(WrongState(self.state(id)))
    }
}
