//! Reads several captures as one, in the order of time.
//!
//! Their clocks need not agree: packets that appear in two captures give the offset between them.
//! The start of each file is read ahead to find such packets.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};

use crate::{Captured, Endpoint, Error, Reader, Time, Warning};

/// How many MADs of all files together are read ahead, to compare their clocks.
const READ_AHEAD: usize = 40_000;

/// The MADs of several captures. Times count from the earliest first frame.
///
/// An error comes with the index of its capture, and ends that one only.
pub struct Merged<'a> {
    files: Vec<File<'a>>,
}

struct File<'a> {
    reader: Reader<'a>,
    number: u8,
    ahead: VecDeque<Captured>,
    error: Option<Error>,
    /// When its first frame was, by the common clock.
    start: Time,
    /// Files that have MADs in common are in one group.
    group: Option<usize>,
    /// Between which ends it has traffic, as far as it was read ahead.
    pairs: HashSet<[Endpoint; 2]>,
}

/// All of a MAD but the half of its transaction ID that umad changes.
type Content<'a> = ([Endpoint; 2], &'a [u8], &'a [u8]);

fn content(mad: &Captured) -> Content<'_> {
    ([mad.source, mad.destination], &mad.bytes[..8], &mad.bytes[12..])
}

fn pair(mad: &Captured) -> [Endpoint; 2] {
    [mad.source.min(mad.destination), mad.source.max(mad.destination)]
}

impl File<'_> {
    fn read_ahead(&mut self, count: usize) {
        while self.ahead.len() < count {
            match self.reader.next() {
                Some(Ok(mut mad)) => {
                    mad.observation.file = self.number;
                    if mad.observation.direction.is_none() {
                        mad.observation.point ^= u32::from(self.number);
                    }
                    self.ahead.push_back(mad);
                }
                Some(Err(error)) => self.error = Some(error),
                None => break,
            }
        }
    }

    /// The last copy of each message, which is the one that most likely arrived.
    fn last_copies(&self) -> HashMap<Content<'_>, &Captured> {
        self.ahead.iter().map(|mad| (content(mad), mad)).collect()
    }

    /// How long after this file's first frame the other's was, if they have packets in common.
    fn lead_over(&self, other: &Self) -> Option<Time> {
        if self.pairs.is_disjoint(&other.pairs) {
            return None;
        }
        let (ours, mut leads) = (self.last_copies(), [Vec::new(), Vec::new()]);
        for (content, theirs) in other.last_copies() {
            let is_same = |ours: &&&Captured| {
                ours.is_same_packet(theirs, ours.observation.point != theirs.observation.point)
            };
            if let Some(ours) = ours.get(&content).filter(is_same) {
                leads[usize::from(ours.source < ours.destination)].push(ours.time - theirs.time);
            }
        }
        // The transit time adds to the lead in one direction, and subtracts from it in the other.
        let medians = leads.into_iter().filter(|leads| !leads.is_empty()).map(|mut leads| {
            leads.sort_unstable();
            leads[leads.len() / 2]
        });
        medians.reduce(|one, other| Time(one.0.midpoint(other.0)))
    }
}

impl<'a> Merged<'a> {
    /// The most captures that can be read together.
    pub const MAX_FILES: usize = u8::MAX as usize;

    /// Reads the start of each capture, unless there is only one.
    ///
    /// # Panics
    /// With more than [`MAX_FILES`](Self::MAX_FILES).
    pub fn new(readers: Vec<Reader<'a>>) -> Self {
        let count = u8::try_from(readers.len()).expect("there are at most MAX_FILES");
        let file = |(reader, number)| {
            let (ahead, error, start, group, pairs) = Default::default();
            let number = if count > 1 { number } else { 0 };
            File { reader, number, ahead, error, start, group, pairs }
        };
        let mut merged = Self { files: readers.into_iter().zip(1..=count).map(file).collect() };
        if count > 1 {
            merged.align();
        }
        merged
    }

    /// Sets each file's `start` on a common clock. Files that share no packets keep their own
    /// clocks.
    fn align(&mut self) {
        let (share, files) = (READ_AHEAD / self.files.len(), &mut self.files);
        for file in &mut *files {
            file.read_ahead(share);
            (file.start, file.pairs) = (file.reader.start(), file.ahead.iter().map(pair).collect());
        }
        while let Some(first) = files.iter().position(|file| file.group.is_none()) {
            files[first].group = Some(first);
            let mut aligned = vec![first];
            while let Some(known) = aligned.pop() {
                for other in first..files.len() {
                    if files[other].group.is_none()
                        && let Some(lead) = files[known].lead_over(&files[other])
                    {
                        (files[other].start, files[other].group) =
                            (files[known].start + lead, Some(first));
                        aligned.push(other);
                    }
                }
            }
        }
        let with_mads = files.iter().filter(|file| !file.ahead.is_empty());
        let earliest = with_mads.map(|file| file.start).min().unwrap_or_default();
        files.iter_mut().for_each(|file| file.start = file.start - earliest);
    }

    /// What each capture has lacked so far, with its index. Ask after the last MAD.
    pub fn warnings(&self) -> impl Iterator<Item = (usize, Warning)> {
        let all = self.files.iter().map(|file| file.reader.warnings()).enumerate();
        all.flat_map(|(index, warnings)| warnings.into_iter().map(move |it| (index, it)))
    }
}

impl Iterator for Merged<'_> {
    type Item = Result<Captured, (usize, Error)>;

    fn next(&mut self) -> Option<Self::Item> {
        if let [File { reader, .. }] = &mut self.files[..] {
            return reader.next().map(|mad| mad.map_err(|error| (0, error)));
        }
        for (index, file) in self.files.iter_mut().enumerate() {
            file.read_ahead(1);
            if let Some(error) = file.error.take() {
                return Some(Err((index, error)));
            }
        }
        let heads = self
            .files
            .iter_mut()
            .filter_map(|file| Some((file.start + file.ahead.front()?.time, file)));
        let (time, file) = heads.min_by_key(|(time, _)| *time)?;
        let (group, number, mut mad) = (file.group, file.number, file.ahead.pop_front()?);
        let was_recording = |other: &&File<'_>| {
            other.number != number
                && other.group == group
                && other.start < time
                && other.start + other.reader.latest() > time
                && other.pairs.contains(&pair(&mad))
        };
        mad.observation.other_files = self.files.iter().filter(was_recording).count() as u8;
        Some(Ok(Captured { time, ..mad }))
    }
}
