//! InfiniBand mode under a real OpenSM. Each test gets a simulated subnet of its own.

mod adapters;
mod cases;

const IS_BROKERED: bool = false;
