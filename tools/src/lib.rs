//! What `ibcmctl` and `ibcmd` have in common.

#![deny(unsafe_code)]

pub mod manuals;
pub mod variables;
