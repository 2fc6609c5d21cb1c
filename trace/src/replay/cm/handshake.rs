//! The REQ and REP of a captured connection. A replay has no real port, so the `Link` that each
//! endpoint needs is rebuilt from these two messages.

use ibcm_cm_core::{Link, LocalPort};
use ibcm_mad::cm::{CmMad, Reply, Request, RequestedPath};
use ibcm_mad::{Path, Timeout};

use crate::replay::choices::PEER;
use crate::replay::frame::Frame;

pub(super) type CmFrame = Frame<CmMad>;

/// What the trace says that the two ends agreed.
#[derive(Clone, Copy)]
pub(super) struct Handshake<'a> {
    pub request: &'a Request,
    pub reply: Option<&'a Reply>,
}

impl Handshake<'_> {
    /// The link of one side, on a path that the requester or that side itself has described.
    pub fn link(&self, active: bool, path: Path) -> Link {
        let (node_guid, ack_delay) = match (active, self.reply) {
            (true, _) => (self.request.node_guid, Timeout::default()),
            (false, Some(reply)) => (reply.node_guid, reply.target_ack_delay),
            (false, None) => Default::default(),
        };
        let port = LocalPort { id: PEER.port, number: 1, node_guid, ack_delay };
        Link { port, path, reverse: None, data: PEER.peer.vector, pkey_index: 0, mads: PEER.peer }
    }

    pub fn own_link(&self, active: bool, described: &RequestedPath) -> Link {
        self.link(active, self.request.path_back(described).reversed())
    }
}
