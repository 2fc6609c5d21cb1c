//! The code that the programs `ibcmctl` and `ibcmd` share. The programs are in `src/bin`.
//!
//! - [`manuals`] writes their man pages and shell completions.
//! - [`variables`] reads the `IBCM_*` variables that stand in for their flags.

#![deny(unsafe_code)]

pub mod manuals;
pub mod variables;
