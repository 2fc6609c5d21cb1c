//! Whole stacks on soft devices, through the public API.

mod cases;

const IS_BROKERED: bool = false;
