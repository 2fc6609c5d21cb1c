//! An ID's handshake and its disconnect: the public calls. `runtime::handshake` and
//! `runtime::teardown` do the work, and a synchronous ID then waits here for the event.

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
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the queue pair is of another device or
    /// type than the ID, and [`WrongState`](crate::ErrorKind::WrongState) if the ID has a queue
    /// pair already or no device.
    #[doc(alias = "rdma_create_qp")]
    pub fn attach(&self, queue_pair: QpControl) -> Result<()> {
        self.runtime().attach(self.key(), &queue_pair)
    }

    /// Sends a request (REQ), or for datagrams a lookup (SIDR_REQ), once the route is resolved.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a parameter is past its limit, or if a
    /// connection has neither an attached queue pair nor [`Parameters::qpn`].
    #[doc(alias = "rdma_connect")]
    pub fn connect(&self, parameters: &Parameters) -> Result<()> {
        let call = self.begin_call()?;
        self.runtime().connect(self.key(), parameters)?;
        call.complete(ends_handshake)
    }

    /// Accepts a request. An attached queue pair is moved to RTS first; if that fails, the request
    /// is refused. Without one, move yours beforehand.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) as for [`connect`](Self::connect), and
    /// [`Closed`](crate::ErrorKind::Closed) if the client has given up.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self, parameters: &Parameters) -> Result<()> {
        let call = self.begin_call()?;
        self.runtime().accept(self.key(), parameters)?;
        // The answer to a lookup has no event.
        if call.waits() && self.runtime().lock().ids.is_for_datagrams(self.key()) {
            return Ok(());
        }
        call.complete(ends_handshake)
    }

    /// Refuses a request, or the peer's acceptance, by a REJ. It fails with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the private data has more than 148
    /// bytes.
    #[doc(alias = "rdma_reject")]
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.reject_for(RejectReason::Consumer, private_data)
    }

    /// Refuses as [`reject`](Self::reject) does, but with another reason than
    /// [`RejectReason::Consumer`].
    #[doc(alias = "rdma_reject_ece")]
    pub fn reject_for(&self, reason: RejectReason, private_data: &[u8]) -> Result<()> {
        let _call = self.begin_call()?;
        self.runtime()
            .step(|core, now| core.ids.reject_for(now, self.key(), reason, private_data))?;
        self.runtime().attached(self.key()).iter().for_each(flush);
        Ok(())
    }

    /// Confirms the peer's acceptance, once your own queue pair is in RTS. No event follows.
    ///
    /// It fails with [`WrongState`](crate::ErrorKind::WrongState) if no acceptance awaits our
    /// confirmation.
    #[doc(alias = "rdma_establish")]
    pub fn establish(&self) -> Result<()> {
        Ok(self.runtime().quick_step(|core, now| core.ids.establish(now, self.key()))?)
    }

    /// Says that data has arrived on an accepted connection, which establishes it even if the
    /// peer's confirmation was lost.
    ///
    /// It fails with [`WrongState`](crate::ErrorKind::WrongState) if no confirmation is awaited.
    #[doc(alias = "rdma_notify")]
    pub fn notify(&self) -> Result<()> {
        Ok(self.runtime().step(|core, now| core.ids.notify(now, self.key()))?)
    }

    /// Flushes the attached queue pair, and ends the connection or confirms that the peer has.
    /// There is one `Disconnected` event in all.
    ///
    /// It fails with [`WrongState`](crate::ErrorKind::WrongState) if the ID has never had a
    /// connection.
    #[doc(alias = "rdma_disconnect")]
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

    /// The attributes that move a queue pair of your own to INIT, RTR or RTS. Apply INIT again
    /// before RTR: only then are the peer's rights known.
    ///
    /// For datagrams they are known once the ID has a device, the Q_Key too. In the IPoIB port
    /// space, the first ID of a partition waits here for the subnet administrator.
    ///
    /// It fails with [`WrongState`](crate::ErrorKind::WrongState) if the ID has not come far enough
    /// to know them.
    #[doc(alias = "rdma_init_qp_attr")]
    pub fn qp_attributes(&self, state: QpState) -> Result<QpAttributes> {
        self.runtime().qp_attributes(self.key(), state)
    }
}
