//! Numbers and times a file's frames, and counts those that cannot be used.
//!
//! `binary` and `hex` both pass their frames here. This module turns each frame that has a MAD into
//! a `Captured`, and turns the counts into warnings.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::frame::{self, Found};
use super::headers::Miss;
use super::problems::{Error, Warning};
use crate::{Captured, Endpoint, Observation, Time};

#[derive(Default)]
pub struct Frames {
    pub count: u64,
    pub mads: u64,
    /// The first frame's time, since 1970.
    pub start: Option<Time>,
    /// How many file headers there have been. Files that were joined have several.
    pub headers: u32,
    pub is_truncated: bool,
    pub unknown_pieces: u64,
    /// The latest frame's time, since the first.
    pub time: Time,
    /// How far `editcap -t` has moved the latest frame.
    shift: Time,
    /// The shift of the latest frame that was moved at all.
    known_shift: Time,
    snapped: u64,
    snap_length: usize,
    short_mads: u64,
    too_deep: u64,
    unknown_link_type: Option<u32>,
}

/// Whether the bytes start with base version 1 and a management class. An Ethernet multicast
/// address such as 01:00:5e does not match, as there is no class 0.
pub fn starts_a_mad(bytes: &[u8]) -> bool {
    matches!(bytes, [1, 1..=0x4f | 0x81, ..])
}

impl Frames {
    /// Takes a frame of a pcap or pcapng, which was `length` bytes long on the wire. Its time comes
    /// with the resolution of the file's clock.
    pub fn captured(
        &mut self,
        link_type: u32,
        time: Option<(Time, Time)>,
        data: &[u8],
        length: u32,
    ) -> Option<Captured> {
        let own = frame::own_time(link_type, data);
        self.shift = time.zip(own).map_or(Time(0), |(time, own)| self.find_shift(time, own));
        let time = own.map(|own| own + self.shift).or(time.map(|(time, _)| time));
        match frame::dissect(link_type, data) {
            Err(Miss::ShortHeaders | Miss::ShortMad) if data.len() < length as usize => {
                (self.snapped, self.snap_length) = (self.snapped + 1, data.len());
                self.take(time, Err(Miss::OtherTraffic))
            }
            found => self.take(time, found),
        }
    }

    /// How far a tool has shifted a frame's time. Such tools change the file's timestamp and leave
    /// the ERF record's own alone. The record's is the finer one, as mergecap may keep only whole
    /// seconds in the file's.
    fn find_shift(&mut self, (time, resolution): (Time, Time), own: Time) -> Time {
        let unit = resolution.0.max(1000);
        let is_within = |shift: Time, units: u64| {
            (time - own - shift).0.unsigned_abs() / unit.unsigned_abs() < units
        };
        if self.known_shift == Time(0) || !is_within(self.known_shift, 2) {
            if is_within(Time(0), 1) {
                return Time(0);
            }
            self.known_shift = Time((time.0 / unit - own.0 / unit).saturating_mul(unit));
        }
        self.known_shift
    }

    /// Takes a bare MAD, or a frame of an unknown link type.
    pub fn dumped(&mut self, time: Option<Time>, data: &[u8]) -> Option<Captured> {
        let ends = [Endpoint::Unknown; 2];
        let bare = |bytes| Found { bytes, ends, packet_id: None, direction: None };
        match starts_a_mad(data) {
            true => self.take(time, data.try_into().map(bare).map_err(|_| Miss::ShortMad)),
            false => self.take(time, frame::dissect_any(data)),
        }
    }

    fn take(&mut self, time: Option<Time>, found: Result<Found<'_>, Miss>) -> Option<Captured> {
        self.count += 1;
        if let Some(time) = time {
            self.time = time - *self.start.get_or_insert(time);
        }
        match found {
            Ok(found) => return Some(self.mad(found)),
            Err(Miss::ShortMad) => self.short_mads += 1,
            Err(Miss::TooManyTunnels) => self.too_deep += 1,
            Err(Miss::LinkType(unknown)) => self.unknown_link_type = Some(unknown),
            Err(Miss::ShortHeaders | Miss::OtherTraffic) => {}
        }
        None
    }

    fn mad(&mut self, Found { bytes, ends, packet_id, direction }: Found<'_>) -> Captured {
        self.mads += 1;
        // A MAD is sent at one point and received at another, whichever files hold the two.
        let place = direction.map(|direction| direction as u8).ok_or(self.headers);
        let point = FixedState::default().hash_one((place, self.shift.0)) as u32;
        let observation = Observation { point, packet_id, direction, ..Observation::default() };
        let [source, destination] = ends;
        Captured {
            frame: self.count,
            time: self.time,
            source,
            destination,
            observation,
            bytes: *bytes,
        }
    }

    pub fn damaged(&self, cause: impl ToString) -> Error {
        Error::Damaged { frame: self.count, cause: cause.to_string() }
    }

    pub fn warnings(&self) -> Vec<Warning> {
        let counted = |count: u64, warning: fn(u64) -> Warning| (count > 0).then(|| warning(count));
        let snap = Warning::SnapLength { length: self.snap_length, frames: self.snapped };
        let warnings = [
            (self.snapped > 0).then_some(snap),
            counted(self.short_mads, Warning::ShortMads),
            counted(self.too_deep, Warning::TooManyTunnels),
            counted(self.unknown_pieces, Warning::UnknownPieces),
            self.unknown_link_type.map(Warning::LinkType),
            self.is_truncated.then_some(Warning::Truncated(self.count)),
        ];
        warnings.into_iter().flatten().collect()
    }
}
