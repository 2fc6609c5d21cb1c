//! The sizes that a program asks of a queue pair, and their check against the device's limits
//! before it is made.

use crate::backend::{Capacity, Limits};
use crate::{Error, MAX_SEGMENTS, Result};

/// Bounds on what we allocate for a queue, whatever the device claims.
pub(super) const MAX_DEPTH: u32 = 1 << 20;
const MAX_LOANS: u32 = 1 << 16;
const MAX_INLINE: u32 = 4096;

/// The sizes of a queue pair (`ibv_qp_cap`). The default is 64 requests each way, of one buffer,
/// with no inline data and no loans.
///
/// ```
/// # use ibcm_datapath::*;
/// let sizes = QueueSizes::default().sends(128).inline_bytes(64);
/// assert_eq!(sizes.completions(), 128 + 64);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_cap")]
pub struct QueueSizes {
    /// Sends, writes and reads outstanding at once.
    #[doc(alias = "max_send_wr")]
    pub sends: u32,
    /// Receives outstanding at once.
    #[doc(alias = "max_recv_wr")]
    pub receives: u32,
    /// Buffers in one send, write or read; at most [`MAX_SEGMENTS`].
    #[doc(alias = "max_send_sge")]
    pub send_segments: u32,
    /// Buffers in one receive; at most [`MAX_SEGMENTS`].
    #[doc(alias = "max_recv_sge")]
    pub receive_segments: u32,
    /// Bytes in one inline request, at most 4,096. Devices allow a few hundred or none, and where
    /// they allow fewer, such requests are copied to registered memory instead.
    #[doc(alias = "max_inline_data")]
    pub inline_bytes: u32,
    /// Buffers [lent](crate::Batch::lend) at once. Each takes a window, made with the queue pair.
    pub loans: u32,
}

impl Default for QueueSizes {
    fn default() -> Self {
        Self {
            sends: 64,
            receives: 64,
            send_segments: 1,
            receive_segments: 1,
            inline_bytes: 0,
            loans: 0,
        }
    }
}

macro_rules! setters {
    ($($field:ident)+) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(self, $field: u32) -> Self {
            Self { $field, ..self }
        }
    )+};
}

impl QueueSizes {
    setters!(sends receives send_segments receive_segments inline_bytes loans);

    /// The entries of a completion queue that such a queue pair takes.
    pub fn completions(&self) -> u32 {
        self.sends.saturating_add(self.receives).max(1)
    }

    /// Adds one send to `capacity`, for a keepalive probe, if the device has room. Returns whether
    /// it has.
    pub(super) fn add_probe(&self, capacity: &mut Capacity, limits: &Limits) -> bool {
        let fits = self.sends < limits.queue_depth && self.completions() < limits.completions;
        capacity.sends = capacity.sends.max(self.sends + u32::from(fits));
        fits
    }

    /// What to ask of a device with these limits.
    pub(super) fn capacity(&self, limits: &Limits) -> Result<Capacity> {
        let depth = limits.queue_depth.min(MAX_DEPTH);
        let segments = limits.segments.min(MAX_SEGMENTS as u32);
        let check = |what, value: u32, min, max| {
            Error::check_range(what, value.into(), min, max).map(|()| value)
        };
        check("the number of loans", self.loans, 0, MAX_LOANS)?;
        // Not every device makes a queue of no requests.
        Ok(Capacity {
            sends: check("the depth of the send queue", self.sends, 0, depth)?.max(1),
            receives: check("the depth of the receive queue", self.receives, 0, depth)?.max(1),
            send_segments: check("the number of send segments", self.send_segments, 1, segments)?,
            receive_segments: check(
                "the number of receive segments",
                self.receive_segments,
                1,
                segments,
            )?,
            inline_bytes: check("the size of inline data", self.inline_bytes, 0, MAX_INLINE)?,
        })
    }
}
