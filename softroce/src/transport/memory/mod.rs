//! Registered memory: regions, windows and their keys. The transport reaches registered memory only
//! through a `View`, which checks the key, protection domain, rights and bounds for every packet.

mod windows;

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::{io, ptr, slice};

use foldhash::HashMap;
use ibcm_datapath::backend::{Handle, Segment, Sharing, shared_memory};
use ibcm_mad::Access;
use rand::rngs::StdRng;
use rustix::io::Errno;

use super::ids::IdAllocator;
use crate::packet::{ATOMIC_SIZE, Remote};

const PEER_WRITES: Access = Access::REMOTE_WRITE.union(Access::REMOTE_ATOMIC);
const PEER_RIGHTS: Access = PEER_WRITES.union(Access::REMOTE_READ);

/// An access failed the check of its key, range, rights or protection domain.
#[derive(Debug)]
pub struct AccessDenied;

/// The queue pair on whose behalf memory is accessed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Accessor {
    pub domain: Handle,
    /// Identifies the queue pair. It is never reused, and it changes at a reset, so that a later
    /// peer cannot use a window that was bound for an earlier one.
    pub generation: u64,
}

struct Region {
    domain: Handle,
    memory: *mut [u8],
    /// The address by which requests name its first byte.
    iova: u64,
    access: Access,
    sharing: Sharing,
    bound_windows: Cell<usize>,
}

// SAFETY: whoever registers memory lets the device use it from any thread.
unsafe impl Send for Region {}

impl Region {
    fn new(
        domain: Handle,
        memory: *mut [u8],
        iova: u64,
        access: Access,
        sharing: Sharing,
    ) -> Result<Self, Errno> {
        let whole_words = (memory.addr() | memory.len()).is_multiple_of(8);
        if access.intersects(PEER_WRITES) && !access.contains(Access::LOCAL_WRITE)
            || sharing == Sharing::Concurrent && !whole_words
            || iova.checked_add(memory.len() as u64).is_none()
        {
            return Err(Errno::INVAL);
        }
        Ok(Self { domain, memory, iova, access, sharing, bound_windows: Cell::new(0) })
    }

    /// The offset of a range in the region. Fails unless the region holds the whole range.
    fn offset_of(&self, address: u64, length: u64) -> Result<usize, AccessDenied> {
        let start = address.checked_sub(self.iova).ok_or(AccessDenied)?;
        let end = start.checked_add(length).ok_or(AccessDenied)?;
        if end <= self.memory.len() as u64 { Ok(start as usize) } else { Err(AccessDenied) }
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: a concurrent region is whole aligned words, valid while it is registered,
        // and everyone reaches it through atomics.
        unsafe { slice::from_raw_parts(self.memory.cast(), self.memory.len() / 8) }
    }
}

/// The type of a memory window (`ibv_mw_type`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// Type 1 serves every queue pair of its protection domain. It cannot be invalidated, only
    /// bound again.
    One,
    /// Type 2 serves only the queue pair that bound it, until it is invalidated.
    Two,
}

struct MemoryWindow {
    domain: Handle,
    kind: WindowType,
    /// The key of the latest bind, or the initial key if there has been none.
    key: Cell<u32>,
    binding: Cell<Option<Binding>>,
}

#[derive(Clone, Copy)]
struct Binding {
    accessor: Accessor,
    region: u32,
    start: u64,
    end: u64,
    access: Access,
}

pub struct Memory {
    /// By key.
    regions: HashMap<u32, Region>,
    /// By their key's index.
    windows: HashMap<u32, MemoryWindow>,
    ids: IdAllocator,
}

/// The upper 24 bits of a key, which no two regions or windows share.
fn key_index(key: u32) -> u32 {
    key >> 8
}

impl From<Remote> for Segment {
    fn from(remote: Remote) -> Self {
        Self { address: remote.address, length: remote.length, local_key: remote.key }
    }
}

impl Memory {
    pub fn new(seeds: &mut StdRng) -> Self {
        let ids = IdAllocator::new(1..=key_index(u32::MAX), seeds);
        Self { regions: HashMap::default(), windows: HashMap::default(), ids }
    }

    /// Returns the region's key.
    ///
    /// # Safety
    ///
    /// `memory` is valid for `access` until it is deregistered, on the terms of `sharing`.
    pub unsafe fn register(
        &mut self,
        domain: Handle,
        memory: *mut [u8],
        iova: u64,
        access: Access,
        sharing: Sharing,
    ) -> io::Result<u32> {
        let region = Region::new(domain, memory, iova, access, sharing)?;
        let key = self.new_key()?;
        self.regions.insert(key, region);
        Ok(key)
    }

    /// Changes a region's range, domain and rights, and keeps its key. Fails with `EBUSY` while a
    /// window is bound to the region.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register), for memory that is not shared.
    pub unsafe fn reregister(
        &mut self,
        key: u32,
        domain: Handle,
        memory: *mut [u8],
        iova: u64,
        access: Access,
    ) -> io::Result<()> {
        let region = self.regions.get_mut(&key).ok_or(Errno::INVAL)?;
        if region.bound_windows.get() > 0 {
            return Err(Errno::BUSY.into());
        }
        *region = Region::new(domain, memory, iova, access, Sharing::Exclusive)?;
        Ok(())
    }

    pub fn deregister(&mut self, key: u32) -> io::Result<()> {
        if self.regions.get(&key).ok_or(Errno::INVAL)?.bound_windows.get() > 0 {
            return Err(Errno::BUSY.into());
        }
        self.regions.remove(&key);
        self.ids.retire(key_index(key));
        Ok(())
    }

    /// A view of the memory that `accessor` may use with the rights `need`. A window's key is
    /// accepted only for remote rights.
    pub fn view(&self, accessor: Accessor, need: Access) -> View<'_> {
        View { memory: self, accessor, need }
    }

    fn new_key(&mut self) -> io::Result<u32> {
        Ok(self.ids.take().ok_or(Errno::NOMEM)? << 8 | u32::from(self.ids.salt()))
    }

    fn region(&self, accessor: Accessor, key: u32, need: Access) -> Result<&Region, AccessDenied> {
        let allows =
            |region: &&Region| region.domain == accessor.domain && region.access.contains(need);
        self.regions.get(&key).filter(allows).ok_or(AccessDenied)
    }
}

pub struct View<'a> {
    memory: &'a Memory,
    accessor: Accessor,
    need: Access,
}

impl View<'_> {
    /// Checks whole buffers before their first packet is handled. An empty buffer needs no valid
    /// key.
    pub fn check(&self, segments: &[Segment]) -> Result<(), AccessDenied> {
        segments
            .iter()
            .filter(|part| part.length > 0)
            .try_for_each(|part| self.find(part).map(drop))
    }

    /// Fills `into` from byte `offset` of the buffers.
    pub fn gather(
        &self,
        segments: &[Segment],
        offset: u32,
        into: &mut [u8],
    ) -> Result<(), AccessDenied> {
        self.walk(segments, offset, into.len(), |region, start, part| {
            let into = &mut into[part];
            match region.sharing {
                Sharing::Concurrent => shared_memory::read(region.words(), start, into),
                // SAFETY: `walk` keeps within the live region, whose bytes are ours for now.
                Sharing::Exclusive => unsafe {
                    let from = region.memory.cast::<u8>().add(start);
                    ptr::copy_nonoverlapping(from, into.as_mut_ptr(), into.len());
                },
            }
        })
    }

    /// Copies `from` to byte `offset` of the buffers. The view must have been made for a right to
    /// write.
    pub fn scatter(
        &self,
        segments: &[Segment],
        offset: u32,
        from: &[u8],
    ) -> Result<(), AccessDenied> {
        self.walk(segments, offset, from.len(), |region, start, part| {
            let from = &from[part];
            match region.sharing {
                Sharing::Concurrent => shared_memory::write(region.words(), start, from),
                // SAFETY: as in `gather`, and the region was registered as writable.
                Sharing::Exclusive => unsafe {
                    let into = region.memory.cast::<u8>().add(start);
                    // C programs poll a message's last byte, because adapters write it last.
                    let last = from.len() - 1;
                    ptr::copy_nonoverlapping(from.as_ptr(), into, last);
                    AtomicU8::from_ptr(into.add(last)).store(from[last], Release);
                },
            }
        })
    }

    /// The aligned word that an atomic targets. The view must have been made for `REMOTE_ATOMIC`.
    pub fn word(&self, remote: Remote) -> Result<&AtomicU64, AccessDenied> {
        let (region, start) = self.find(&Remote { length: ATOMIC_SIZE, ..remote }.into())?;
        let word = region.memory.cast::<u8>().wrapping_add(start).cast::<u64>();
        if !word.cast::<AtomicU64>().is_aligned() {
            return Err(AccessDenied);
        }
        // SAFETY: it is aligned and within a live, writable region, whose bytes are either ours
        // for now or reached by everyone as atomic words.
        Ok(unsafe { AtomicU64::from_ptr(word) })
    }

    /// Splits a packet's data over the buffers. For each piece, `copy` gets the region, the offset
    /// in the region, and the range in the packet.
    fn walk(
        &self,
        segments: &[Segment],
        mut skip: u32,
        length: usize,
        mut copy: impl FnMut(&Region, usize, Range<usize>),
    ) -> Result<(), AccessDenied> {
        let mut done = 0;
        for segment in segments {
            let size = (segment.length.saturating_sub(skip) as usize).min(length - done);
            if size > 0 {
                let (region, start) = self.find(segment)?;
                copy(region, start + skip as usize, done..done + size);
                done += size;
            }
            skip = skip.saturating_sub(segment.length);
        }
        if done == length { Ok(()) } else { Err(AccessDenied) }
    }

    fn find(&self, segment: &Segment) -> Result<(&Region, usize), AccessDenied> {
        let Self { memory, accessor, need } = *self;
        let region = match memory.region(accessor, segment.local_key, need) {
            Err(AccessDenied) if need.intersects(PEER_RIGHTS) => {
                memory.behind_window(accessor, segment, need)
            }
            found => found,
        }?;
        Ok((region, region.offset_of(segment.address, segment.length.into())?))
    }
}
