//! A connected queue pair's entry in the schedule.

use ibcm_sys::Timer;

use super::route::Route;

pub struct Link {
    pub route: Route,
    /// The index of its peer in the schedule.
    pub peer: usize,
    /// Its packets that count against that peer's window.
    pub in_flight: u64,
    pub awaits_turn: bool,
    pub is_urgent: bool,
    pub timer: Option<Timer>,
}
