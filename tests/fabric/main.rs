//! InfiniBand mode under a real OpenSM. Each test gets a simulated subnet of its own.

include!("modules.rs");
