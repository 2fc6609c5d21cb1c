//! Copies to and from memory that a peer may use at the same moment.
//!
//! Every access is an atomic one of a whole aligned word, so that the program and a soft device's
//! thread never race in Rust's sense. A copy as a whole is not atomic.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const WORD: usize = size_of::<u64>();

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
    for (word, chunk) in words[first..end].iter().zip(whole) {
        *chunk = word.load(Acquire).to_ne_bytes();
    }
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
            let _always_stored = words[index].fetch_update(Release, Relaxed, |word| {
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
    for (word, chunk) in words[first..end].iter().zip(whole) {
        word.store(u64::from_ne_bytes(*chunk), Release);
    }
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
        for offset in 0..=32 {
            for length in 0..=32 - offset {
                let words = [const { AtomicU64::new(u64::MAX) }; 4];
                let data: Vec<u8> = (0..length as u8).collect();
                write(&words, offset, &data);

                let mut expected = [0xff; 32];
                expected[offset..offset + length].copy_from_slice(&data);
                let (mut all, mut part) = ([0; 32], vec![0; length]);
                read(&words, 0, &mut all);
                read(&words, offset, &mut part);
                assert_eq!((all, part), (expected, data), "{length} bytes at {offset}");
            }
        }
    }
}
