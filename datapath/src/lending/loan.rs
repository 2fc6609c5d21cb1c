//! Lending a buffer to the peer for one operation.

use std::sync::Arc;

use ibcm_mad::Qpn;

use super::{LoanId, LoanTable, Windows};
use crate::backend::Handle;
use crate::{Domain, Remote, Result};

/// Names a buffer that is lent to the peer under a remote key (`rkey`) of its own.
/// The queue pair owns the buffer, so this may be copied or forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias("ibv_mw", "rkey"))]
pub struct Loan {
    pub(crate) remote: Remote,
    pub(crate) has_window: bool,
    pub(crate) qpn: Qpn,
    pub(crate) loan_id: LoanId,
}

impl Loan {
    /// What the peer needs to reach the buffer.
    pub fn remote(&self) -> Remote {
        self.remote
    }

    /// Whether the peer can end it by a send with invalidate. If not, the device has no windows,
    /// and only [`Batch::revoke`](crate::Batch::revoke) does.
    pub fn peer_can_invalidate(&self) -> bool {
        self.has_window
    }
}

/// A queue pair's side of its loan table.
pub(crate) struct Lender<T> {
    pub loan_table: Arc<LoanTable<T>>,
    /// Each entry's window and its latest key; none on a device without windows.
    pub windows: Vec<(Handle, u32)>,
    /// The version of each entry's latest loan whose invalidation is staged or posted.
    pub revoked: Vec<Option<u64>>,
    pub last_index: u32,
    pub serial: u32,
}

impl<T> Lender<T> {
    pub fn new(domain: &Domain, all: &Windows, count: u32) -> Result<Self> {
        let needed = if domain.device().limits().windows { count } else { 0 };
        let made =
            (0..needed).map(|_| all.allocate(domain, None).map(|(_, handle, key)| (handle, key)));
        let windows: Vec<_> = made.collect::<Result<_>>()?;
        let loan_table = Arc::new(LoanTable::new(count, windows.iter().map(|&(_, key)| key)));
        Ok(Self {
            loan_table,
            revoked: vec![None; windows.len()],
            windows,
            last_index: 0,
            serial: 0,
        })
    }
}
