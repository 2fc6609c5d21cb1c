//! Puts the rows of a hex dump together, into MADs or whole frames.
//!
//! `row` parses each line. A dump has no framing, so this module tells where a record ends from
//! offsets, blank lines and the lengths in the headers. It takes times from the text between rows.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::mem;
use std::time::Duration;

use encoding_rs_io::DecodeReaderBytes;

use super::binary::has_magic_number;
use super::frame::{dissect_any, stated_length};
use super::frames::{Frames, starts_a_mad};
use super::problems::Error;
use super::row::{Row, is_damaged_row, time_in};
use crate::{Captured, Time};

const MAX_LINE: u64 = 4 << 20;
/// Fewer bytes than an Ethernet header come from a title that happens to be hex, such as a date.
const MIN_FRAME: usize = 14;
const MAX_FRAME: usize = 1 << 17;
/// The most bytes that a `*` line may stand for. A dump of MADs never repeats more.
const MAX_REPEAT: u64 = 1 << 16;
const MAX_NULS: usize = 16;
const FRAME_CHECK: usize = 4;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub struct HexDump<R> {
    input: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    /// The lines last read, and how much of them has been parsed.
    text: String,
    parsed: usize,
    records: Records,
}

#[derive(Default)]
struct Records {
    line_number: u64,
    /// The latest time that a line has given, and the days that times of day have run through.
    time: Option<Time>,
    days: Time,
    is_from_zero: bool,
    has_intervals: bool,
    /// The record so far, and the time when it began.
    bytes: Vec<u8>,
    began: Option<Time>,
    /// The size of the words whose bytes are reversed in it, or 0.
    swapped_word: usize,
    /// Where the next row starts, in a dump that has offsets.
    offset: Option<u64>,
    has_octal_offsets: bool,
    last_row: Vec<u8>,
    /// Whether a `*` line has come since the last row.
    is_repeating: bool,
    /// Whether a blank line, a comment or text has come since the last row.
    is_at_break: bool,
    /// The number of the first line of text since the last row.
    text_line: Option<u64>,
    ready: VecDeque<Captured>,
}

impl<R: Read> HexDump<R> {
    pub fn new(input: R) -> Self {
        let input = BufReader::new(DecodeReaderBytes::new(input));
        Self { input, text: String::new(), parsed: 0, records: Records::default() }
    }

    pub fn next_mad(&mut self, frames: &mut Frames) -> Result<Option<Captured>, Error> {
        while self.records.ready.is_empty() {
            if self.parsed >= self.text.len() && !self.read_lines(frames)? {
                self.records.end_record(frames)?;
                if frames.count + frames.unknown_pieces == 0 {
                    return Err(Error::NotACapture);
                }
                break;
            }
            let line = self.text[self.parsed..].split(['\r', '\n']).next().unwrap_or_default();
            self.parsed += line.len() + 1;
            self.records.take_line(line.trim_start_matches(['>', ' ', '\t']).trim_end(), frames)?;
        }
        Ok(self.records.ready.pop_front())
    }

    /// Reads up to a line feed, and takes out what a terminal or a web page has put in.
    fn read_lines(&mut self, frames: &Frames) -> Result<bool, Error> {
        let mut bytes = Vec::new();
        (&mut self.input).take(MAX_LINE).read_until(b'\n', &mut bytes)?;
        // A terminal's log may have a stray NUL, but only a binary file has many.
        if bytes.iter().filter(|byte| **byte == 0).count() > MAX_NULS {
            let line = self.records.line_number + 1;
            return Err(if frames.count == 0 { Error::NotACapture } else { Error::NotHex(line) });
        }
        let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n");
        let plain =
            anstream::adapter::strip_str(&text).flat_map(str::chars).filter_map(|it| match it {
                '\u{feff}' | '\u{200b}' => None,
                // A non-breaking space that was saved in Latin-1 is no UTF-8.
                '\u{a0}' | '\u{2007}' | '\u{202f}' | char::REPLACEMENT_CHARACTER => Some(' '),
                other => Some(other),
            });
        (self.text, self.parsed) = (plain.collect(), 0);
        Ok(!bytes.is_empty())
    }
}

/// Whether these are surely the first bytes of a CM or SA MAD, and not some in its middle.
fn starts_cm_or_sa(bytes: &[u8]) -> bool {
    matches!(bytes, [1, 7, 1 | 2 | 0x42, 3, ..] | [1, 3, 2, 1..=0x15 | 0x81..=0x95, ..])
}

fn reverse_words(bytes: &mut [u8], size: usize) {
    bytes.chunks_exact_mut(size.max(1)).for_each(<[u8]>::reverse);
}

impl Records {
    fn take_line(&mut self, line: &str, frames: &mut Frames) -> Result<(), Error> {
        self.line_number += 1;
        if line == "*" {
            self.is_repeating = true;
        } else if line.is_empty() || line.starts_with('#') {
            self.is_at_break = true;
        } else if line.len() <= 8 && self.go_to(line) {
            // hexdump ends with the length.
            self.cut_mads(frames);
            self.end_record(frames)?;
        } else if let Some(row) = Row::parse(line).filter(|row| !self.is_stray_number(row)) {
            if row.is_in_log {
                self.note_time(line);
            }
            self.take_row(row, frames)?;
        } else if is_damaged_row(line) {
            return Err(Error::NotHex(self.line_number));
        } else {
            // The summaries of tcpdump and tshark start with a time, a date or a frame's number.
            self.note_time(
                line.split(|it: char| it.is_alphabetic() && it != 'T').next().unwrap_or(line),
            );
            self.is_at_break = true;
            self.text_line.get_or_insert(self.line_number);
        }
        Ok(())
    }

    /// Whether a row is only a number in other text, as in "CPUs online: 16".
    fn is_stray_number(&self, row: &Row<'_>) -> bool {
        let length = self.bytes.len() + row.bytes.len();
        let ends_frame = |stated: usize| [stated, stated + FRAME_CHECK].contains(&length);
        row.offset.is_none()
            && row.bytes.len() < 8
            && (self.offset.is_some()
                || row.is_in_log && !stated_length(&self.bytes).is_some_and(ends_frame))
    }

    fn note_time(&mut self, line: &str) {
        let Some(time) = time_in(line) else { return };
        // `tcpdump -ttt` gives the time since the frame before. Such times begin at 0, and soon fall.
        self.is_from_zero |= self.time.is_none() && time == Time(0);
        if let Some(last) = self.time {
            self.has_intervals |= self.is_from_zero && time.0 < last.0 / 2;
            if self.has_intervals {
                self.time = Some(last + time);
                return;
            }
        }
        let is_after_midnight =
            self.time.is_some_and(|last| last.since(time + self.days) > DAY / 2);
        if is_after_midnight && time < DAY.into() {
            self.days = self.days + DAY;
        }
        self.time = Some(time + self.days);
    }

    fn take_row(&mut self, mut row: Row<'_>, frames: &mut Frames) -> Result<(), Error> {
        let goes_on = match row.offset {
            Some(digits) if self.go_to(digits) => true,
            Some(digits)
                if self.is_at_break
                    || self.offset.is_none()
                    || digits.bytes().all(|it| it == b'0') =>
            {
                false
            }
            Some(_) => return Err(Error::NotHex(self.line_number)),
            None => self.goes_on_with(&row)?,
        };
        if !goes_on {
            self.end_record(frames)?;
            self.offset = row.offset.and_then(|digits| u64::from_str_radix(digits, 16).ok());
            let mut reversed = row.bytes[..row.bytes.len().min(8)].to_vec();
            reverse_words(&mut reversed, row.word);
            let is_swapped =
                row.is_swapped || starts_cm_or_sa(&reversed) && !starts_cm_or_sa(&row.bytes);
            (self.swapped_word, self.began) = (if is_swapped { row.word } else { 0 }, self.time);
        }
        reverse_words(&mut row.bytes, self.swapped_word);
        self.bytes.extend(&row.bytes);
        self.offset = self.offset.map(|offset| offset + row.bytes.len() as u64);
        (self.is_repeating, self.is_at_break, self.text_line) = (false, false, None);
        self.last_row = row.bytes;
        self.cut_mads(frames);
        if self.bytes.len() > MAX_FRAME { self.end_record(frames) } else { Ok(()) }
    }

    /// Moves to an offset, if the record can go on there.
    fn go_to(&mut self, digits: &str) -> bool {
        let Some(expected) = self.offset else { return false };
        let [octal, hex] = [8, 16].map(|radix| u64::from_str_radix(digits, radix).ok());
        // `od` counts in octal, which shows at its second row.
        if expected == self.last_row.len() as u64 {
            self.has_octal_offsets = octal == Some(expected) && hex != octal;
        }
        let Some(offset) = (if self.has_octal_offsets { octal } else { hex }) else { return false };
        if let Some(missing) = offset.checked_sub(expected) {
            if missing > if self.is_repeating { MAX_REPEAT } else { 0 } {
                return false;
            }
            self.bytes.extend(self.last_row.iter().cycle().take(missing as usize));
        } else if expected - offset < self.last_row.len() as u64 {
            // The last row ended in padding, or in text that looked like hex.
            self.bytes.truncate(self.bytes.len().saturating_sub((expected - offset) as usize));
        } else {
            return false;
        }
        self.offset = Some(offset);
        true
    }

    /// Whether a row with no offset belongs to the record so far.
    fn goes_on_with(&self, row: &Row<'_>) -> Result<bool, Error> {
        let (length, starts_mad) = (row.bytes.len(), starts_cm_or_sa(&row.bytes));
        if row.is_first || self.bytes.is_empty() || self.offset.is_some() {
            return Ok(false);
        }
        let is_title = (self.last_row.len()..MIN_FRAME).contains(&self.bytes.len())
            && length > self.bytes.len();
        if is_title && !starts_cm_or_sa(&self.bytes) {
            return Ok(false);
        }
        if starts_a_mad(&self.bytes) {
            return match self.text_line {
                _ if starts_mad && (self.is_at_break || length > 64) => Ok(false),
                // A log has other lines in between. Elsewhere, such a line is a damaged row.
                Some(line) if !row.is_in_log => Err(Error::NotHex(line)),
                _ => Ok(true),
            };
        }
        let is_whole =
            |stated: usize| stated > 40 && [stated, stated + FRAME_CHECK].contains(&length);
        Ok(match stated_length(&self.bytes) {
            _ if self.is_at_break || stated_length(&row.bytes).is_some_and(is_whole) => false,
            Some(stated) => self.bytes.len() < stated || length <= FRAME_CHECK,
            None => !starts_mad,
        })
    }

    /// Moves the whole MADs at the start of the record to `ready`.
    fn cut_mads(&mut self, frames: &mut Frames) {
        let mads = self.bytes.chunks_exact(256).take_while(|mad| starts_a_mad(mad));
        let before = self.ready.len();
        self.ready.extend(mads.filter_map(|mad| frames.dumped(self.began, mad)));
        if self.ready.len() > before {
            self.bytes.drain(..256 * (self.ready.len() - before));
            self.began = self.time;
        }
    }

    fn end_record(&mut self, frames: &mut Frames) -> Result<(), Error> {
        let (bytes, has_offsets) = (mem::take(&mut self.bytes), self.offset.take().is_some());
        if bytes.len() < MIN_FRAME && !starts_cm_or_sa(&bytes) {
            return Ok(());
        }
        let is_known =
            starts_a_mad(&bytes) || stated_length(&bytes).is_some() || dissect_any(&bytes).is_ok();
        if !is_known && has_magic_number(&bytes) {
            return Err(Error::DumpOfAFile);
        } else if is_known || has_offsets {
            self.ready.extend(frames.dumped(self.began, &bytes));
        } else {
            frames.unknown_pieces += 1;
        }
        Ok(())
    }
}
