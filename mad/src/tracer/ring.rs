//! The reading end of the BPF ring buffer into which the program writes its records. `Tracer::take`
//! reads it through shared memory, with no system call.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use ibcm_sys::{Mapping, Mutex, Private, ReadOnlyMapping};
use zerocopy::{FromZeros, IntoBytes};

use super::bpf;
use super::record::Record;

/// In the length that precedes each record: its writer has not finished.
const BUSY: u32 = 1 << 31;

/// The kernel maps a page with our position, a page with its own, and then the records twice over,
/// so that none is split. Positions count bytes, and never wrap.
pub(super) struct Ring {
    pub map: Private<OwnedFd>,
    consumer: Mutex<Mapping<AtomicU64>>,
    producer: ReadOnlyMapping,
    size: usize,
}

impl Ring {
    pub fn new(size: usize) -> io::Result<Self> {
        let (map, page) = (bpf::ring(size)?, rustix::param::page_size());
        let consumer = Mutex::new(Mapping::new(&map, 1)?);
        let producer = ReadOnlyMapping::new(&map, page, (page + 2 * size) / 8)?;
        Ok(Self { map, consumer, producer, size })
    }

    /// The next record. The short ones that only wake us are skipped.
    pub fn take(&self) -> Option<Record> {
        let consumer = self.consumer.lock();
        loop {
            let position =
                Some(consumer[0].load(Relaxed)).filter(|&it| it != self.producer.load(0))?;
            let header = (rustix::param::page_size() + position as usize % self.size) / 8;
            let [length, _]: [u32; 2] = zerocopy::transmute!(self.producer.load(header));
            if length & BUSY != 0 {
                return None;
            }
            let mut record = (length as usize == size_of::<Record>()).then(Record::new_zeroed);
            let words = record.iter_mut().flat_map(|it| it.as_mut_bytes().as_chunks_mut().0);
            for (word, index) in words.zip(header + 1..) {
                *word = self.producer.load(index).to_ne_bytes();
            }
            // The kernel wakes us only if it sees that we have caught up.
            consumer[0].store(position + 8 + u64::from(length.next_multiple_of(8)), SeqCst);
            std::sync::atomic::fence(SeqCst);
            if record.is_some() {
                return record;
            }
        }
    }
}
