//! Fields that several SA records have: selectors, flow labels and rate codes.

use crate::bits::{join, split};

/// How a request compares an MTU, rate or lifetime with its own value.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub enum Selector {
    /// Greater than the value. A field that a request does not name has this selector too.
    #[default]
    Greater = 0,
    /// Less than the value.
    Less = 1,
    /// Exactly the value. Every answer has this selector.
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

/// The Gb/s that a rate code stands for, if it is known. The codes are those of `enum ib_rate`.
pub fn gigabits(rate_code: u8) -> Option<f64> {
    const FROM_CODE_2: [f64; 23] = [
        2.5, 10., 30., 5., 20., 40., 60., 80., 120., 14., 56., 112., 168., 25., 100., 200., 300.,
        28., 50., 400., 600., 800., 1200.,
    ];
    FROM_CODE_2.get(usize::from(rate_code.checked_sub(2)?)).copied()
}
