//! The same tests, with each stack a client of a broker.

include!("modules.rs");
