//! The storage under the journal: a memory-mapped table of cells. The file stays consistent if the
//! broker is killed at any moment, and a write needs no system call unless the file must grow.
//!
//! After the heading, cells follow each other. A cell's length in 64-bit words is a power of two.
//! Its first word has the exponent in its low byte, and above that a serial number, which is 0 if
//! the cell is free. That word is written last, so a cell with a serial number is complete.

use ibcm_sys::Mapping;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Release};

const HEADING: &[u8; 16] = b"ibcmd journal 2\n";
const WORD: usize = size_of::<u64>();
/// The least and the most by which the file grows, in words.
const GROWTH: [usize; 2] = [8 << 10, 128 << 10];

/// The index of a cell's first word, and the power of two that is its length.
#[derive(Clone, Copy)]
pub(super) struct Cell(usize, u8);

pub(super) struct Cells {
    file: File,
    words: Mapping<AtomicU64>,
    /// The index of the first word after the last cell.
    end: usize,
    /// The free cells, indexed by the power of two that is their length.
    free: [Vec<Cell>; 32],
    last_serial: u64,
}

/// Grows the file and maps it again. It writes zeros to reserve disk space, because a store into a
/// hole raises SIGBUS if the disk is full.
fn extend(file: &File, from: usize, by: usize) -> io::Result<Mapping<AtomicU64>> {
    file.write_all_at(&vec![0; by * WORD], (from * WORD) as u64)?;
    Mapping::new(file, from + by)
}

/// The contents of a file's cells, oldest first, or `None` if it is not such a table.
pub(super) fn read(file: &[u8]) -> Option<Vec<&[u8]>> {
    let (mut rest, mut cells) = (file.strip_prefix(HEADING)?, Vec::new());
    while let Some(first @ 1..) = rest.first_chunk().copied().map(u64::from_ne_bytes)
        && let Some((cell, more)) = rest.split_at_checked(WORD << (first & 31))
    {
        cells.extend((first >> 8 != 0).then(|| (first >> 8, &cell[WORD..])));
        rest = more;
    }
    cells.sort_unstable();
    Some(cells.into_iter().map(|(_, contents)| contents).collect())
}

impl Cells {
    /// Makes an empty file a table.
    pub fn create(file: File) -> io::Result<Self> {
        let words = extend(&file, 0, GROWTH[0])?;
        file.write_all_at(HEADING, 0)?;
        let end = HEADING.len() / WORD;
        Ok(Self { file, words, end, free: Default::default(), last_serial: 0 })
    }

    /// Stores bytes in a free cell. It makes system calls only if the file must grow.
    pub fn add(&mut self, contents: &[u8]) -> io::Result<Cell> {
        let power = (2 + contents.len() / WORD).next_power_of_two().ilog2() as u8;
        let cell = self.free[usize::from(power)].pop().map_or_else(|| self.append(power), Ok)?;
        let (words, (whole, rest)) = (&self.words[cell.0..], contents.as_chunks::<WORD>());
        let mut last = [0; WORD];
        last[..rest.len()].copy_from_slice(rest);
        for (word, bytes) in words[1..].iter().zip(whole) {
            word.store(u64::from_ne_bytes(*bytes), Release);
        }
        words[1 + whole.len()].store(u64::from_ne_bytes(last), Release);
        self.last_serial += 1;
        words[0].store(self.last_serial << 8 | u64::from(power), Release);
        Ok(cell)
    }

    pub fn remove(&mut self, cell @ Cell(start, power): Cell) {
        self.words[start].store(power.into(), Release);
        self.free[usize::from(power)].push(cell);
    }

    fn append(&mut self, power: u8) -> io::Result<Cell> {
        let (cell, length, size) = (Cell(self.end, power), 1 << power, self.words.len());
        if self.end + length > size {
            self.words = extend(&self.file, size, size.min(GROWTH[1]).max(length))?;
        }
        self.end += length;
        Ok(cell)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn contents(cells: &Cells) -> Vec<u8> {
        let mut bytes = vec![0; cells.words.len() * WORD];
        cells.file.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    #[test]
    fn a_cell_whose_first_word_is_not_yet_written_is_not_read() {
        let mut cells = Cells::create(tempfile::tempfile().unwrap()).unwrap();
        let [freed, _] = [[1; 20], [2; 20]].map(|bytes| cells.add(&bytes).unwrap());
        cells.remove(freed);
        // A kill in the middle of a write to a cell that is used again, and to a new one.
        for start in [freed.0, cells.end] {
            cells.words[start + 1].store(u64::MAX, Release);
        }
        let file = contents(&cells);
        assert!(matches!(read(&file).unwrap()[..], [only] if only.starts_with(&[2; 20])));
    }

    proptest! {
        #[test]
        fn what_is_not_removed_is_read_in_order(steps in vec((0..8usize, 0..40_000usize), 0..30)) {
            let mut cells = Cells::create(tempfile::tempfile().unwrap()).unwrap();
            let mut live = BTreeMap::new();
            for (step, (name, length)) in (1u8..).zip(steps) {
                let bytes = vec![step; length >> name];
                if let Some((_, old, _)) = live.insert(name, (step, cells.add(&bytes).unwrap(), bytes)) {
                    cells.remove(old);
                }
            }
            let mut expected: Vec<_> = live.into_values().collect();
            expected.sort_by_key(|&(step, ..)| step);
            let file = contents(&cells);
            let found = read(&file).unwrap();
            prop_assert_eq!(found.len(), expected.len());
            prop_assert!(found.iter().zip(&expected).all(|(cell, (.., bytes))| cell.starts_with(bytes)));
        }

        #[test]
        fn no_file_causes_a_panic(bytes in vec(0..4u8, 0..400)) {
            prop_assert!(read(&[&HEADING[..], &bytes].concat()).is_some());
        }
    }
}
