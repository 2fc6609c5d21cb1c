//! The same tests, with each stack of the library a client of a broker.

include!("modules.rs");
