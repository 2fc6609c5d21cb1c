//! Registered memory. Every byte that the device copies passes the checks here, packet by packet.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::{io, ptr, slice};

use ibcm_datapath::seam::{Handle, Segment, Sharing, shared_memory};
use ibcm_mad::Access;
use rand::rngs::StdRng;
use rustix::io::Errno;

use super::names::Names;
use crate::packet::Remote;

/// A key, range, right or domain did not fit.
#[derive(Debug)]
pub struct Denied;

struct Region {
    domain: Handle,
    memory: *mut [u8],
    access: Access,
    sharing: Sharing,
}

// SAFETY: whoever registers memory lets the device use it from any thread.
unsafe impl Send for Region {}

impl Region {
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: a concurrent region is whole aligned words, valid while it is registered,
        // and everyone reaches it through atomics.
        unsafe { slice::from_raw_parts(self.memory.cast(), self.memory.len() / 8) }
    }
}

pub struct Memory {
    regions: HashMap<u32, Region>,
    keys: Names,
}

impl From<Remote> for Segment {
    fn from(remote: Remote) -> Self {
        Self { address: remote.address, length: remote.length, local_key: remote.key }
    }
}

impl Memory {
    pub fn new(seeds: &mut StdRng) -> Self {
        Self { regions: HashMap::new(), keys: Names::new(1..=u32::MAX, seeds) }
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
        access: Access,
        sharing: Sharing,
    ) -> io::Result<u32> {
        let peer_writes = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let whole_words = (memory.addr() | memory.len()).is_multiple_of(8);
        if peer_writes && !access.contains(Access::LOCAL_WRITE)
            || sharing == Sharing::Concurrent && !whole_words
        {
            return Err(Errno::INVAL.into());
        }
        let key = self.keys.take().ok_or(Errno::NOMEM)?;
        self.regions.insert(key, Region { domain, memory, access, sharing });
        Ok(key)
    }

    pub fn deregister(&mut self, key: u32) -> io::Result<()> {
        self.regions.remove(&key).ok_or(Errno::INVAL)?;
        self.keys.retire(key);
        Ok(())
    }

    /// The memory as a queue pair of `domain` may use it for `need`.
    pub fn view(&self, domain: Handle, need: Access) -> View<'_> {
        View { memory: self, domain, need }
    }
}

pub struct View<'a> {
    memory: &'a Memory,
    domain: Handle,
    need: Access,
}

impl View<'_> {
    /// Checks whole buffers ahead of their first packet. An empty one needs no key.
    pub fn check(&self, segments: &[Segment]) -> Result<(), Denied> {
        segments
            .iter()
            .filter(|part| part.length > 0)
            .try_for_each(|part| self.find(part).map(drop))
    }

    /// Fills `into` from byte `offset` of the buffers.
    pub fn gather(&self, segments: &[Segment], offset: u32, into: &mut [u8]) -> Result<(), Denied> {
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

    /// Copies `from` to byte `offset` of the buffers. The view's need is a right to write.
    pub fn scatter(&self, segments: &[Segment], offset: u32, from: &[u8]) -> Result<(), Denied> {
        self.walk(segments, offset, from.len(), |region, start, part| {
            let from = &from[part];
            match region.sharing {
                Sharing::Concurrent => shared_memory::write(region.words(), start, from),
                // SAFETY: as in `gather`, and the region was registered as writable.
                Sharing::Exclusive => unsafe {
                    let into = region.memory.cast::<u8>().add(start);
                    ptr::copy_nonoverlapping(from.as_ptr(), into, from.len());
                },
            }
        })
    }

    /// Calls `copy` with each piece's region, its start in there, and its place in the packet.
    fn walk(
        &self,
        segments: &[Segment],
        mut skip: u32,
        length: usize,
        mut copy: impl FnMut(&Region, usize, Range<usize>),
    ) -> Result<(), Denied> {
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
        if done == length { Ok(()) } else { Err(Denied) }
    }

    fn find(&self, segment: &Segment) -> Result<(&Region, usize), Denied> {
        let region = self.memory.regions.get(&segment.local_key).ok_or(Denied)?;
        let start = segment.address.checked_sub(region.memory.addr() as u64).ok_or(Denied)?;
        let end = start.checked_add(segment.length.into()).ok_or(Denied)?;
        let allowed = region.domain == self.domain
            && region.access.contains(self.need)
            && end <= region.memory.len() as u64;
        if allowed { Ok((region, start as usize)) } else { Err(Denied) }
    }
}
