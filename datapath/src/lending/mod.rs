//! Remote keys that can be invalidated: windows on exposed memory, and loans of buffers.

mod loan;
mod table;
pub(crate) mod window;

pub(crate) use loan::Lender;
pub use loan::Loan;
pub(crate) use table::{LentBuffer, LoanId, LoanTable};
pub use window::Window;
pub(crate) use window::{WindowGuard, Windows};
