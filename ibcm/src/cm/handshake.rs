//! An ID's handshake, and its end.

use ibcm_cm_core::id::IdState;
use ibcm_datapath::QpControl;
use ibcm_mad::{QpAttributes, QpState};

use super::id::{EventKind, Id};
use super::parameters::Parameters;
use crate::runtime::flush;
use crate::{RejectReason, Result};

fn ends_handshake(event: &EventKind) -> bool {
    use EventKind::*;
    matches!(
        event,
        ConnectResponse(_)
            | Established(_)
            | ConnectError(_)
            | Unreachable
            | ServiceFound(_)
            | LookupError(_)
    )
}

impl Id {
    /// Moves a new queue pair to INIT, where it takes receives, and has the ID make its other
    /// transitions; one for datagrams goes on to RTS at once. The ID must have a device, and the
    /// queue pair must be of that device.
    pub fn attach(&self, queue_pair: QpControl) -> Result<()> {
        self.runtime().attach(self.key(), &queue_pair)
    }

    /// Sends a request, once the route is resolved.
    pub fn connect(&self, parameters: &Parameters) -> Result<()> {
        let call = self.begin_call()?;
        self.runtime().connect(self.key(), parameters)?;
        call.complete(ends_handshake)
    }

    /// Accepts a request. An attached queue pair is moved to RTS first; if that fails, the request
    /// is refused. Without one, move yours beforehand.
    pub fn accept(&self, parameters: &Parameters) -> Result<()> {
        let call = self.begin_call()?;
        self.runtime().accept(self.key(), parameters)?;
        // The answer to a lookup has no event.
        if call.waits() && self.runtime().lock().ids.is_for_datagrams(self.key()) {
            return Ok(());
        }
        call.complete(ends_handshake)
    }

    /// Refuses a request, or an acceptance, with at most 148 bytes.
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.reject_for(RejectReason::Consumer, private_data)
    }

    /// Refuses for another reason than the application's own.
    pub fn reject_for(&self, reason: RejectReason, private_data: &[u8]) -> Result<()> {
        let _call = self.begin_call()?;
        self.runtime()
            .step(|core, now| core.ids.reject_for(now, self.key(), reason, private_data))?;
        self.runtime().attached(self.key()).iter().for_each(flush);
        Ok(())
    }

    /// Confirms the peer's acceptance, once your own queue pair is in RTS. No event follows.
    pub fn establish(&self) -> Result<()> {
        Ok(self.runtime().quick_step(|core, now| core.ids.establish(now, self.key()))?)
    }

    /// Says that data has arrived on an accepted connection, which establishes it even if the
    /// peer's confirmation was lost.
    pub fn notify(&self) -> Result<()> {
        Ok(self.runtime().step(|core, now| core.ids.notify(now, self.key()))?)
    }

    /// Flushes the attached queue pair, and ends the connection or confirms that the peer has.
    /// There is one `Disconnected` event in all.
    pub fn disconnect(&self) -> Result<()> {
        let call = self.begin_call()?;
        let has_event =
            call.waits() && matches!(self.state(), IdState::Accepting | IdState::Connected);
        self.runtime().disconnect(self.key())?;
        if has_event {
            call.complete(|event| matches!(event, EventKind::Disconnected))
        } else {
            Ok(())
        }
    }

    /// What moves a queue pair of your own to INIT, RTR or RTS. Apply INIT again before RTR:
    /// only then are the peer's rights known.
    ///
    /// For datagrams they are known once the ID has a device, the Q_Key too. In the IPoIB port
    /// space, the first ID of a partition waits here for the subnet administrator.
    pub fn qp_attributes(&self, state: QpState) -> Result<QpAttributes> {
        self.runtime().qp_attributes(self.key(), state)
    }
}
