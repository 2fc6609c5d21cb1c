//! A connected queue pair's entry in the schedule. `Schedule::link` creates it at RTR, and it is
//! replaced when the queue pair migrates.

use ibcm_sys::Timer;

use super::route::Route;

pub struct Link {
    pub route: Route,
    /// The index of its peer in the schedule.
    pub peer: usize,
    /// Its packets that count against that peer's window.
    pub in_flight: u64,
    /// Whether the queue pair is in its peer's list of those that wait for the window.
    pub awaits_turn: bool,
    /// Whether the queue pair is in `Schedule::urgent`.
    pub is_urgent: bool,
    pub timer: Option<Timer>,
}
