//! Sends the owner's CM MADs, and leaves the multicast groups when the host closes.
//!
//! MADs for hardware RoCE ports go through `sender`, which waits for the next hop.

use std::time::{Duration, Instant};

use ibcm_cm_core::PortId;
use ibcm_mad::cm::CmMad;
use ibcm_mad::port::Envelope;
use ibcm_sys::time_until;
use rustix::event::{PollFd, PollFlags, poll};

use super::LocalHost;
use crate::port::Kind;
use crate::source::Source;
use crate::types::name_of;

const FLUSH_STEP: Duration = Duration::from_millis(10);

impl LocalHost {
    /// Sends a MAD, after those that went to the same peer before it. A failure counts as a loss.
    pub fn send(&self, port: PortId, mad: &Envelope) {
        let port = match self.port(port) {
            Ok(port) => port,
            Err(cause) => return self.sender.count_unsent(cause),
        };
        tracing::debug!("{} sends {}", port.name, name_of(&CmMad::parse(&mad.bytes).ok()));
        let Some(mads) = port.claim.get().and_then(|claim| claim.mads.as_ref()) else { return };
        match &port.kind {
            Kind::Hardware(_) if !port.is_infiniband => {
                self.sender.write_or_park(&self.roce.routes, (port.id, port.tables(), mads), mad);
            }
            _ => self.sender.write(&**mads, mad),
        }
    }

    /// Leaves all groups and ends the SA subscriptions. It waits until `deadline` at most for the
    /// subnet administrator to confirm the leaves.
    pub fn flush(&self, deadline: Instant) {
        let ports = self.ports();
        for (_, subnet) in ports.subnets() {
            subnet.with(|state, now| {
                state.interfaces.clear();
                state.groups.shut_down(now);
            });
        }
        for (port, subnet) in ports.subnets() {
            // The background thread may have stopped, and a lost leave would stay at the SA.
            while subnet.with(|state, _| !state.groups.is_idle()) && Instant::now() < deadline {
                let answer = PollFd::from_borrowed_fd(subnet.mads.as_fd(), PollFlags::IN);
                let _ = poll(&mut [answer], time_until(Some(Instant::now() + FLUSH_STEP)).as_ref());
                self.read_mads(port, Source::Sa(port.id), &mut Vec::new());
                port.cache.refresh();
                port.update_subnet(subnet);
                subnet.handle_timers();
            }
            subnet.with(|state, now| state.client.shut_down(now));
        }
    }
}
