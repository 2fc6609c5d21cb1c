//! Remote keys that can be invalidated: windows on exposed memory, and loans of buffers.
//!
//! A *loan* opens one buffer to the peer under a key of its own, and gives the buffer back once
//! that key is invalid. This module holds the state. The calls that post binds and invalidations
//! are in `queue_pair/loans.rs` and `queue_pair/windows.rs`.

mod loan;
mod table;
pub(crate) mod window;

pub(crate) use loan::Lender;
pub use loan::Loan;
pub(crate) use table::{LentBuffer, LoanId, LoanTable};
pub use window::Window;
pub(crate) use window::{WindowGuard, Windows};
