//! Whole stacks on soft devices, through the public API.

include!("modules.rs");
