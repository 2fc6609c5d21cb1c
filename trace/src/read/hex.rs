//! Hex dumps, of MADs or of whole Ethernet frames.

use std::io::{BufRead, Read};
use std::mem;

use super::Error;

const MAX_LINE: u64 = 4 << 20;
const MAX_FRAME: usize = 1 << 16;
/// What `*` may stand for. More than this is no dump of MADs.
const MAX_REPEAT: u64 = 1 << 16;
const ROW: usize = 16;

pub struct HexDump<R> {
    input: R,
    line_number: u64,
    /// Read, and from `taken` on not yet handed out.
    bytes: Vec<u8>,
    taken: usize,
    /// The first row of the next dump, which ended this one.
    held: Vec<u8>,
    is_at_break: bool,
    /// Where the next row starts, in a dump that has offsets.
    offset: Option<u64>,
    last_row: Vec<u8>,
    is_repeating: bool,
}

/// Base version 1 and a class. An Ethernet address that starts with 01 is a group's: 01:00:5e.
pub fn starts_a_mad(bytes: &[u8]) -> bool {
    matches!(bytes, [1, 1..=0x4f | 0x81, ..])
}

/// Adds the bytes of a word, or nothing if it is not hex.
fn push_word(word: &str, bytes: &mut Vec<u8>) -> bool {
    let word = word.strip_prefix("0x").unwrap_or(word);
    let is_hex = word.len().is_multiple_of(2) && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_hex {
        let pairs = (0..word.len()).step_by(2).map(|at| &word[at..at + 2]);
        bytes.extend(pairs.flat_map(|pair| u8::from_str_radix(pair, 16)));
    }
    is_hex
}

/// A row that starts with its offset. What follows its bytes shows them as text.
fn offset_row(line: &str) -> Option<(u64, Vec<u8>)> {
    let (first, rest) = line.split_once([' ', '\t'])?;
    let digits = first.trim_start_matches("0x").trim_end_matches(':');
    let offset = u64::from_str_radix(digits, 16).ok()?;
    let has_single_bytes = rest.split_whitespace().next()?.len() == 2;
    if !(first.ends_with(':') || digits.len() >= 4 && has_single_bytes) {
        return None;
    }
    // hexdump and Wireshark leave two spaces in the middle of a row; xxd only before the text.
    let gap = if first.ends_with(':') { "  " } else { "   " };
    let mut row = Vec::new();
    for word in rest.trim_start().split(gap).next()?.split_whitespace() {
        if !first.ends_with(':') && row.len() == ROW || !push_word(word, &mut row) {
            break;
        }
    }
    (!row.is_empty()).then_some((offset, row))
}

impl<R: BufRead> HexDump<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            line_number: 0,
            bytes: Vec::new(),
            taken: 0,
            held: Vec::new(),
            is_at_break: false,
            offset: None,
            last_row: Vec::new(),
            is_repeating: false,
        }
    }

    /// The next MAD, or else everything up to the next break.
    pub fn next_record(&mut self) -> Result<Option<Vec<u8>>, Error> {
        loop {
            let ready = &self.bytes[self.taken..];
            if let Some(mad) = ready.get(..256).filter(|mad| starts_a_mad(mad)) {
                self.taken += mad.len();
                return Ok(Some(mad.to_vec()));
            }
            self.bytes.drain(..mem::take(&mut self.taken));
            if mem::take(&mut self.is_at_break) || self.bytes.len() > MAX_FRAME {
                let record = mem::replace(&mut self.bytes, mem::take(&mut self.held));
                if !record.is_empty() {
                    return Ok(Some(record));
                }
                continue;
            }
            let mut line = Vec::new();
            if (&mut self.input).take(MAX_LINE).read_until(b'\n', &mut line)? == 0 {
                return Ok(Some(mem::take(&mut self.bytes)).filter(|rest| !rest.is_empty()));
            }
            self.line_number += 1;
            if self.take_line(String::from_utf8_lossy(&line).trim()).is_none() {
                return Err(Error::NotHex(self.line_number));
            }
        }
    }

    fn take_line(&mut self, line: &str) -> Option<()> {
        if line.is_empty() || line.starts_with('#') {
            (self.is_at_break, self.offset) = (true, None);
        } else if line == "*" {
            self.is_repeating = true;
        } else if let Some((offset, row)) = offset_row(line) {
            if offset == 0 || self.offset.is_none() {
                (self.held, self.is_at_break) = (row.clone(), true);
            } else {
                self.fill_to(offset)?;
                self.bytes.extend(&row);
            }
            (self.offset, self.last_row) = (offset.checked_add(row.len() as u64), row);
        } else if self.offset.is_some() && line.len() <= 8 {
            // hexdump ends with the length.
            self.fill_to(u64::from_str_radix(line, 16).ok()?)?;
            (self.is_at_break, self.offset) = (true, None);
        } else {
            let mut words = line.split([' ', '\t', ',', ':']).peekable();
            self.is_at_break = words.next_if(|word| matches!(*word, "tx" | "rx")).is_some();
            if !words.all(|word| push_word(word, &mut self.bytes)) {
                return None;
            }
        }
        Some(())
    }

    /// Puts in the rows that `*` stands for. Without one, no rows may be missing.
    fn fill_to(&mut self, offset: u64) -> Option<()> {
        let limit = if mem::take(&mut self.is_repeating) { MAX_REPEAT } else { 0 };
        let missing = offset.checked_sub(self.offset?).filter(|missing| *missing <= limit)?;
        self.bytes.extend(self.last_row.iter().cycle().take(missing as usize));
        Some(())
    }
}
