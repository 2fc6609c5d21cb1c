//! The same tests, with each stack a client of a broker.

mod cases;

const IS_BROKERED: bool = true;
