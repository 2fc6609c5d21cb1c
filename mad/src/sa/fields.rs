//! Fields that several records have.

use crate::bits::{join, split};

/// How a request compares an MTU, rate or lifetime with its own value.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub enum Selector {
    /// Above it. This is also what a field that is not named has.
    #[default]
    Greater = 0,
    /// Below it.
    Less = 1,
    /// Just that, as in every answer.
    Exactly = 2,
    /// The best that there is.
    Best = 3,
}

impl Selector {
    pub(super) fn split(byte: u8) -> (Self, u8) {
        let [selector, value] = split(byte, [2, 6]);
        ([Self::Greater, Self::Less, Self::Exactly, Self::Best][usize::from(selector)], value)
    }

    pub(super) fn join(self, value: u8) -> u8 {
        join([self as u8, value], [2, 6])
    }
}

pub(super) const FLOW_LABEL: u32 = 0x000f_ffff;

/// The Gb/s that a rate code stands for, if it is known.
pub fn gigabits(rate_code: u8) -> Option<f64> {
    const FROM_CODE_2: [f64; 23] = [
        2.5, 10., 30., 5., 20., 40., 60., 80., 120., 14., 56., 112., 168., 25., 100., 200., 300.,
        28., 50., 400., 600., 800., 1200.,
    ];
    FROM_CODE_2.get(usize::from(rate_code.checked_sub(2)?)).copied()
}
