//! The signed time of a frame in a capture. Its arithmetic saturates, since a file may hold any
//! timestamp.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::Duration;

/// Nanoseconds since a capture's first frame. In files that were joined, some frames are older.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub i64);

impl Time {
    /// How long after `earlier` it is, or zero if it is before.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos((self - earlier).0.max(0).unsigned_abs())
    }
}

impl From<Duration> for Time {
    fn from(span: Duration) -> Self {
        Self(span.as_nanos().try_into().unwrap_or(i64::MAX))
    }
}

impl<T: Into<Self>> Add<T> for Time {
    type Output = Self;

    fn add(self, other: T) -> Self {
        Self(self.0.saturating_add(other.into().0))
    }
}

impl<T: Into<Self>> Sub<T> for Time {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        Self(self.0.saturating_sub(other.into().0))
    }
}

/// In seconds, with nine decimals unless fewer are asked for.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, nanos) = (if self.0 < 0 { "-" } else { "" }, self.0.unsigned_abs());
        let decimals = f.precision().unwrap_or(9).min(9);
        // The leading 1 keeps the fraction's zeros.
        let (mut whole, mut fraction) = (itoa::Buffer::new(), itoa::Buffer::new());
        let fraction = &fraction.format(1_000_000_000 + nanos % 1_000_000_000)[1..][..decimals];
        [sign, whole.format(nanos / 1_000_000_000), ".", fraction]
            .into_iter()
            .try_for_each(|part| f.write_str(part))
    }
}
