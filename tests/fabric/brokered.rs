//! The same tests, with each stack of the library a client of a broker.

mod cases;

const IS_BROKERED: bool = true;
