//! Copies to and from memory that a peer may use at the same moment. `Exposed` and the soft device
//! both reach such memory only through these functions.
//!
//! Every access is an atomic one of a whole aligned word, so that the program and a soft device's
//! thread never race in Rust's sense. A copy as a whole is not atomic.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const WORD: usize = size_of::<u64>();
/// Words in one turn of a loop. The compiler does not unroll atomics by itself.
const LINE: usize = 8;

/// Fills `into` from byte `offset` of `words`.
///
/// # Panics
///
/// If the range is not within `words`.
pub fn read(words: &[AtomicU64], offset: usize, into: &mut [u8]) {
    let (head, rest) = into.split_at_mut(head_length(offset, into.len()));
    let read_part = |index: usize, part: Range<usize>, into: &mut [u8]| {
        if !part.is_empty() {
            into.copy_from_slice(&words[index].load(Acquire).to_ne_bytes()[part]);
        }
    };
    read_part(offset / WORD, offset % WORD..offset % WORD + head.len(), head);
    let first = offset.div_ceil(WORD);
    let (whole, tail) = rest.as_chunks_mut::<WORD>();
    let end = first + whole.len();
    let load =
        |(word, chunk): (&AtomicU64, &mut [u8; WORD])| *chunk = word.load(Acquire).to_ne_bytes();
    let ((lines, words), (into_lines, into)) =
        (words[first..end].as_chunks::<LINE>(), whole.as_chunks_mut::<LINE>());
    for (line, into) in lines.iter().zip(into_lines) {
        line.iter().zip(into).for_each(load);
    }
    words.iter().zip(into).for_each(load);
    read_part(end, 0..tail.len(), tail);
}

/// Copies `from` to byte `offset` of `words`, and leaves the bytes around it as they are.
///
/// # Panics
///
/// If the range is not within `words`.
pub fn write(words: &[AtomicU64], offset: usize, from: &[u8]) {
    let (head, rest) = from.split_at(head_length(offset, from.len()));
    let write_part = |index: usize, start: usize, part: &[u8]| {
        if !part.is_empty() {
            // The closure never declines, so the word is always stored.
            let _ = words[index].fetch_update(Release, Relaxed, |word| {
                let mut bytes = word.to_ne_bytes();
                bytes[start..start + part.len()].copy_from_slice(part);
                Some(u64::from_ne_bytes(bytes))
            });
        }
    };
    write_part(offset / WORD, offset % WORD, head);
    let first = offset.div_ceil(WORD);
    let (whole, tail) = rest.as_chunks::<WORD>();
    let end = first + whole.len();
    let store =
        |(word, chunk): (&AtomicU64, &[u8; WORD])| word.store(u64::from_ne_bytes(*chunk), Release);
    let ((lines, words), (from_lines, from)) =
        (words[first..end].as_chunks::<LINE>(), whole.as_chunks::<LINE>());
    for (line, from) in lines.iter().zip(from_lines) {
        line.iter().zip(from).for_each(store);
    }
    words.iter().zip(from).for_each(store);
    write_part(end, 0, tail);
}

/// How many of `length` bytes at `offset` come before a word boundary.
fn head_length(offset: usize, length: usize) -> usize {
    (offset.next_multiple_of(WORD) - offset).min(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_is_copied_and_its_neighbours_are_kept() {
        for offset in 0..=160 {
            for length in 0..=160 - offset {
                let words = [const { AtomicU64::new(u64::MAX) }; 20];
                let data: Vec<u8> = (0..length as u8).collect();
                write(&words, offset, &data);

                let mut expected = [0xff; 160];
                expected[offset..offset + length].copy_from_slice(&data);
                let (mut all, mut part) = ([0; 160], vec![0; length]);
                read(&words, 0, &mut all);
                read(&words, offset, &mut part);
                assert_eq!((all, part), (expected, data), "{length} bytes at {offset}");
            }
        }
    }
}
