//! Sizes and times as InfiniBand encodes them: MTUs, timeouts and the RNR timer. Messages, SA
//! records and queue pair attributes all carry these codes.

use std::time::Duration;

wire_enum! {
    /// The largest payload of one packet.
    Mtu(u8) {
        Bytes256 = 1 => "256",
        Bytes512 = 2 => "512",
        Bytes1024 = 3 => "1024",
        Bytes2048 = 4 => "2048",
        Bytes4096 = 5 => "4096",
    }
}

impl Mtu {
    /// The size in bytes, unless the code is unknown.
    pub fn bytes(self) -> Option<usize> {
        let code = u8::from(self);
        (1..=5).contains(&code).then(|| 128 << code)
    }

    /// The largest MTU of at most `bytes`.
    pub fn at_most(bytes: usize) -> Option<Self> {
        (1..=5).rev().find(|code| 128 << code <= bytes).map(Self::from)
    }

    /// The largest MTU whose RoCE packets fit an Ethernet MTU (Linux: `iboe_get_mtu`).
    pub fn over_ethernet(link_mtu: usize) -> Option<Self> {
        const ROCE_HEADERS: usize = 96;
        Self::at_most(link_mtu.saturating_sub(ROCE_HEADERS))
    }

    /// The next size down.
    pub fn smaller(self) -> Option<Self> {
        Self::at_most(self.bytes()? - 1)
    }

    /// The smaller of the two.
    pub fn min(self, other: Self) -> Self {
        u8::from(self).min(other.into()).into()
    }
}

/// A time of 4.096 µs × 2ⁿ, for n from 0 to 31.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Timeout(#[serde(deserialize_with = "exponent")] u8);

fn exponent<'de, D: serde::Deserializer<'de>>(from: D) -> Result<u8, D::Error> {
    serde::Deserialize::deserialize(from).map(|exponent| Timeout::from_exponent(exponent).0)
}

impl Timeout {
    const LARGEST: u8 = 31;

    /// The time with this exponent, or the longest one if it is above 31.
    pub const fn from_exponent(exponent: u8) -> Self {
        Self(if exponent > Self::LARGEST { Self::LARGEST } else { exponent })
    }

    /// The shortest time of at least `duration`, or else the longest one.
    pub fn at_least(duration: Duration) -> Self {
        let long_enough = |&exponent: &u8| Self(exponent).duration() >= duration;
        Self((0..Self::LARGEST).find(long_enough).unwrap_or(Self::LARGEST))
    }

    /// The n of 4.096 µs × 2ⁿ.
    pub const fn exponent(self) -> u8 {
        self.0
    }

    /// The time itself.
    pub const fn duration(self) -> Duration {
        Duration::from_nanos(self.nanos())
    }

    /// The time itself, in nanoseconds.
    #[doc(hidden)]
    pub const fn nanos(self) -> u64 {
        4096 << self.0
    }

    /// How long to await an ACK from an adapter with this delay, on a path with this lifetime: the
    /// delay plus a round trip, rounded up only where the two are close. Linux's `cm_ack_timeout`
    /// rounds in the same way.
    pub fn for_ack(adapter_delay: Self, packet_lifetime: Self) -> Self {
        let round_trip = packet_lifetime.0 + 1;
        let close = adapter_delay.0.abs_diff(round_trip) <= 1;
        Self::from_exponent(adapter_delay.0.max(round_trip) + u8::from(close))
    }
}

/// The pause that a receiver with no buffer asks of the sender, in its 5-bit code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RnrTimer(u8);

impl RnrTimer {
    /// The timer with the low five bits of `code`. Code 0 is the longest, 655 ms.
    pub const fn from_code(code: u8) -> Self {
        Self(code & 0x1f)
    }

    /// The shortest pause of at least `duration`, or else the longest one.
    pub fn at_least(duration: Duration) -> Self {
        (1..32).map(Self).find(|timer| timer.duration() >= duration).unwrap_or(Self(0))
    }

    /// The code on the wire.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// The pause itself. From code 2 on, the steps are 2, 3, 4, 6, 8, 12 ... times 10 µs.
    pub fn duration(self) -> Duration {
        let step = if self.0 == 0 { 32 } else { self.0 };
        let tens_of_micros =
            if step == 1 { 1 } else { (2 + u64::from(step % 2)) << (step / 2 - 1) };
        Duration::from_micros(10 * tens_of_micros)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ethernet_mtus_leave_room_for_headers() {
        let sizes = [1500, 4191, 4192, 9000, 351].map(|mtu| Mtu::over_ethernet(mtu)?.bytes());
        assert_eq!(sizes, [Some(1024), Some(2048), Some(4096), Some(4096), None]);
    }

    #[test]
    fn ack_timeouts_round_up_only_between_close_terms() {
        let ack = |delay, life| {
            Timeout::for_ack(Timeout::from_exponent(delay), Timeout::from_exponent(life)).exponent()
        };
        assert_eq!(
            [ack(15, 16), ack(16, 16), ack(18, 16), ack(20, 16), ack(31, 31)],
            [17, 18, 19, 20, 31]
        );
    }

    #[test]
    fn rnr_codes_span_ten_microseconds_to_655_milliseconds() {
        let micros = [1, 2, 3, 13, 14, 31, 0].map(|code| RnrTimer(code).duration().as_micros());
        assert_eq!(micros, [10, 20, 30, 960, 1280, 491_520, 655_360]);
        assert_eq!(RnrTimer::at_least(Duration::from_millis(1)).code(), 14);
    }
}
