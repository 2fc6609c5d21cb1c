//! Enhanced connection establishment (ECE): a vendor's options, such as its congestion control,
//! which two queue pairs agree on in the handshake.
//!
//! The connection manager calls these methods around the REQ and the REP. They follow `init_ece`
//! and `set_local_ece` in librdmacm's cma.c.

use std::io::ErrorKind;

use ibcm_mad::cm::Ece;

use super::QpControl;
use crate::{Error, Result};

impl QpControl {
    /// The vendor options to offer in a request.
    #[doc(hidden)]
    pub fn ece_to_offer(&self) -> Ece {
        *self.offered_ece().get_or_init(|| self.ece())
    }

    /// The vendor options that the device has settled on.
    #[doc(hidden)]
    pub fn ece(&self) -> Ece {
        // SAFETY: we keep the queue pair alive.
        unsafe { self.device().backend().query_ece(self.handle()) }.unwrap_or_default()
    }

    /// Passes the peer's options to the device, which takes those that it has at the next
    /// transition. Another vendor's options are replaced by none.
    #[doc(hidden)]
    pub fn follow_ece(&self, theirs: Ece) -> Result<()> {
        let vendor = self.ece_to_offer().vendor;
        if vendor == 0 {
            return Ok(());
        }
        let ece = Ece { vendor, options: if theirs.vendor == vendor { theirs.options } else { 0 } };
        // SAFETY: we keep the queue pair alive.
        match unsafe { self.device().backend().set_ece(self.handle(), ece) } {
            // mlx5 names its vendor even if its firmware has no options.
            Err(cause) if cause.kind() == ErrorKind::Unsupported => Ok(()),
            outcome => outcome.map_err(|cause| Error::system("set the vendor options", cause)),
        }
    }
}
