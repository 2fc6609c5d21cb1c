//! Has `cargo test` compile the Rust in the manual, as doctests.

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../docs/getting-started.md")]
mod getting_started {}

#[doc = include_str!("../../docs/rust.md")]
mod rust {}

#[doc = include_str!("../../docs/servers.md")]
mod servers {}

#[doc = include_str!("../../docs/datagrams.md")]
mod datagrams {}

#[doc = include_str!("../../docs/c-programs.md")]
mod c_programs {}

#[doc = include_str!("../../docs/deploying.md")]
mod deploying {}

#[doc = include_str!("../../docs/networks.md")]
mod networks {}

#[doc = include_str!("../../docs/troubleshooting.md")]
mod troubleshooting {}

#[doc = include_str!("../../docs/captures.md")]
mod captures {}

#[doc = include_str!("../../docs/reference.md")]
mod reference {}

#[doc = include_str!("../../docs/how-it-works.md")]
mod how_it_works {}
