//! Parses one line of a hex dump for `hex`: the output of tools such as xxd, hexdump, od and
//! tcpdump, a row in a log, bare hex, or part of a C array.

use crate::Time;

/// How many words a log may put before a row, such as a date, a host and a driver.
const MAX_PREFIX_WORDS: usize = 24;
const USUAL_BYTES: usize = 16;

/// A line that has bytes.
#[derive(Default)]
pub struct Row<'a> {
    /// The digits of the offset that it starts with.
    pub offset: Option<&'a str>,
    pub bytes: Vec<u8>,
    /// The bytes in its first word.
    pub word: usize,
    /// Plain `hexdump` and `od -x` print words of 16 bits, the low byte last.
    pub is_swapped: bool,
    /// It starts with `tx`, `rx` or `{`, and so starts a frame.
    pub is_first: bool,
    /// Other words come before it, which may give a time.
    pub is_in_log: bool,
}

impl<'a> Row<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        if let Some(("tx" | "rx" | "TX" | "RX", rest)) = line.split_once([' ', '\t', ',', ':']) {
            return plain(rest, true).map(|row| Self { is_first: true, ..row });
        }
        let in_log = || {
            let gaps = line.match_indices([' ', '\t']).map(|(at, _)| line.split_at(at));
            let gaps = gaps.filter(|(prefix, _)| !prefix.ends_with([' ', '\t']));
            gaps.take(MAX_PREFIX_WORDS)
                .find_map(|(prefix, rest)| {
                    let is_label = prefix.ends_with([':', ']']);
                    with_offset(rest.trim_start(), true)
                        .or_else(|| is_label.then(|| plain(rest, true))?)
                })
                .map(|row| Self { is_in_log: true, ..row })
        };
        with_offset(line, false)
            .or_else(|| plain(line, false))
            .or_else(in_log)
            .or_else(|| of_c(line))
    }

    /// Adds the bytes of a word, and says whether it is hex.
    fn push(&mut self, word: &str) -> bool {
        let word = word.strip_prefix("0x").or(word.strip_prefix("0X")).unwrap_or(word);
        if !word.len().is_multiple_of(2) || !is_hex(word) {
            return false;
        }
        let pairs = (0..word.len()).step_by(2).map(|at| &word[at..at + 2]);
        self.bytes.extend(pairs.flat_map(|pair| u8::from_str_radix(pair, 16)));
        if self.word == 0 {
            self.word = self.bytes.len();
        }
        true
    }
}

fn is_hex(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A row that starts with its offset. What follows its bytes shows them as text.
fn with_offset(line: &str, is_in_log: bool) -> Option<Row<'_>> {
    /// An "offset" this long is an address, and the kernel scrambles those.
    const ADDRESS_DIGITS: usize = 12;
    let (first, rest) = line.split_once([' ', '\t'])?;
    let (digits, rest) = (first.trim_start_matches("0x").trim_end_matches(':'), rest.trim_start());
    let (has_colon, width) = (first.ends_with(':'), rest.split_whitespace().next()?.len());
    let is_swapped = !has_colon && width == 4 && matches!(digits.len(), 6 | 7);
    let is_offset = match is_in_log {
        true => has_colon && digits.len() >= 4,
        false => has_colon && !digits.is_empty() || digits.len() >= 4 && width == 2 || is_swapped,
    };
    if !is_offset || !is_hex(digits) {
        return None;
    }
    let offset = (digits.len() < ADDRESS_DIGITS).then_some(digits);
    let mut row = Row { offset, is_swapped, ..Row::default() };
    let mut spaces = 0;
    for word in rest.split([' ', '\t']) {
        spaces += 1;
        if word.is_empty() {
            continue;
        }
        // Some tools leave two spaces in the middle of a row, and all leave more than one at its end.
        let is_middle = spaces == 2 && (!has_colon || width == 2 && row.bytes.len() % 16 == 8);
        if spaces > 1 && !is_middle && !is_swapped || !has_colon && row.bytes.len() == USUAL_BYTES {
            break;
        }
        if word.len() > width || !row.push(word) {
            // A sentence such as "Frame 1000: 1082 bytes on wire" is no row.
            return (row.bytes.len() >= if is_in_log { 8 } else { 1 }).then_some(row);
        }
        spaces = 0;
    }
    (!row.bytes.is_empty()).then_some(row)
}

/// Bytes alone, or before a column that shows them as text.
fn plain(line: &str, is_labelled: bool) -> Option<Row<'_>> {
    let mut row = Row::default();
    for group in line.trim().split("  ") {
        let (before, mut words) = (row.bytes.len(), group.split([' ', '\t', ',', ':', '-', ';']));
        if !words.all(|word| row.push(word)) {
            row.bytes.truncate(before);
            let has_column = before >= if is_labelled { 1 } else { 8 } && row.word <= 8;
            let is_too_wide =
                line.rsplit("  ").next().is_some_and(|column| column.len() > before + 2);
            return (has_column && !is_too_wide).then_some(row);
        }
    }
    (!row.bytes.is_empty()).then_some(row)
}

/// Part of an array or a string in C.
fn of_c(line: &str) -> Option<Row<'_>> {
    let code = match line.strip_prefix("/*") {
        Some(comment) => comment.split_once("*/")?.1,
        None => line,
    };
    let code = code.split("/*").next()?.split("//").next()?;
    let values = code.rsplit_once('=').map_or(code, |(_, values)| values);
    let mut row = Row { is_first: values.contains('{'), word: 1, ..Row::default() };
    let words = values.split([' ', '\t', ',', '{', '}', ';', '"', '\\']);
    for word in words.filter(|word| !word.is_empty()) {
        let digits = ["0x", "0X", "x"].into_iter().find_map(|prefix| word.strip_prefix(prefix))?;
        row.bytes.push(u8::from_str_radix(digits, 16).ok()?);
    }
    (!row.bytes.is_empty()).then_some(row)
}

/// Whether a line that is no row has so much hex that it must be a damaged one.
pub fn is_damaged_row(line: &str) -> bool {
    let words: Vec<&str> = line.split([' ', '\t', ',']).filter(|word| !word.is_empty()).collect();
    let is_short_hex =
        |word: &&str| matches!(word.len(), 2 | 4) && is_hex(word.trim_start_matches("0x"));
    words.split(|word| !is_short_hex(word)).any(|run| run.len() >= 8)
        || line.split(|it: char| !it.is_ascii_hexdigit()).any(|digits| digits.len() >= 80)
}

/// The time near the start of a line of tcpdump, tshark or a log: `12:34:56.789` or `56.789`.
pub fn time_in(line: &str) -> Option<Time> {
    line.split([' ', '\t', '[', ']', 'T', 'Z', '+', '-'])
        .filter(|word| !word.is_empty())
        .take(5)
        .find_map(|word| {
            let (whole, fraction) =
                word.split_once(['.', ',']).filter(|(_, it)| (3..=9).contains(&it.len()))?;
            let mut parts = whole.splitn(3, ':').map(|part| part.parse::<u32>().ok());
            let seconds = parts.try_fold(0, |sum: i64, part| Some(60 * sum + i64::from(part?)))?;
            let nanos =
                i64::from(fraction.parse::<u32>().ok()?) * 10_i64.pow(9 - fraction.len() as u32);
            Some(Time(seconds.checked_mul(1_000_000_000)?) + Time(nanos))
        })
}
