//! The program's handle to a lent buffer, and what a send queue keeps in order to lend.
//!
//! `Batch::lend` makes a loan. The buffer itself waits in the `LoanTable`.

use std::sync::Arc;

use ibcm_mad::Qpn;

use super::{LoanId, LoanTable, Windows};
use crate::backend::Handle;
use crate::{Domain, Remote, Result};

/// Names a buffer that is lent to the peer under a remote key (`rkey`) of its own.
/// The queue pair owns the buffer, so this may be copied or forgotten.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(queue_pair: &mut QueuePair<u32>, pool: &Pool) -> Result<()> {
/// let mut batch = queue_pair.batch();
/// let loan = batch.lend(pool.take()?, Access::REMOTE_WRITE, 1)?;
/// let mut request = pool.take()?;
/// let remote = loan.remote();
/// request.fill_from(format!("write to {} {}", remote.address(), remote.key()).as_bytes())?;
/// batch.send(request, 2)?;
/// batch.submit()?;
/// # Ok(())
/// # }
/// ```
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

    /// Whether the peer can end the loan by a send with invalidate. On a device without windows it
    /// cannot, and the program must call [`Batch::revoke`](crate::Batch::revoke).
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
    /// The entry of the latest loan, after which the search for a free one starts.
    pub last_index: u32,
    /// Counts loans, to tell apart those that get the same entry and key.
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
