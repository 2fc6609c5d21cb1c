//! Keys that die: windows on exposed memory, and loans of buffers.

mod ledger;
mod loan;
mod window;

pub(crate) use ledger::{Ledger, Ticket};
pub(crate) use loan::Lender;
pub use loan::Loan;
pub use window::Window;
pub(crate) use window::{WindowGuard, Windows};
