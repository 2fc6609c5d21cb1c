//! The code that the programs `ibcmctl` and `ibcmd` share: [`manuals`] writes their man pages and
//! shell completions. The programs are in `src/bin`.

#![deny(unsafe_code)]

pub mod manuals;
