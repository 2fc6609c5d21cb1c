//! Unmodified C programs on soft devices, by `ibcmctl run`. They need no root and no RDMA in the
//! kernel, but the programs must be installed, so the tests are ignored unless asked for.

mod own;
mod programs;
mod stock;
mod symbols;
