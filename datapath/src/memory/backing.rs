//! Memory that is about to be registered: the program's own bytes, or an anonymous mapping.
//!
//! A `Region` owns its `Memory`, so the bytes outlive their registration.

use std::{fmt, ptr};

use ibcm_mad::Access;
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::owned::DropGuard;
use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Bytes for [`Domain::pool_in`](crate::Domain::pool_in) or
/// [`Domain::expose_memory`](crate::Domain::expose_memory), together with their owner. The owner is
/// dropped once neither the device nor any buffer can reach the bytes.
///
/// ```
/// # use ibcm_datapath::*;
/// let own = Memory::new(vec![7; 4096]);
/// let mapped = Memory::aligned(1 << 20, 1 << 16)?;
/// assert_eq!((own.len(), mapped.len()), (4096, 1 << 20));
/// # Ok::<(), Error>(())
/// ```
pub struct Memory {
    bytes: *mut [u8],
    /// The length to register, which includes the rest of the last huge page. After
    /// `ibv_fork_init`, libibverbs cannot register part of such a page.
    registered: usize,
    /// The access flags to register it with, besides its remote rights.
    pub(super) flags: Access,
    _owner: DropGuard,
}

// SAFETY: it never touches its bytes, and any thread may drop their owner.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// Takes anything that owns bytes, such as a `Vec<u8>` or a mapping of a file.
    pub fn new<Owner: AsMut<[u8]> + Send + 'static>(owner: Owner) -> Self {
        let owner = Pinned(Box::into_raw(Box::new(owner)));
        // SAFETY: the owner is neither moved nor touched again before its drop, so this borrow
        // lasts.
        let bytes = ptr::from_mut(unsafe { &mut *owner.0 }.as_mut());
        Self::owned_by(bytes, owner)
    }

    /// Takes bytes by their address. `owner` is dropped when they are free again.
    ///
    /// # Safety
    ///
    /// The bytes are initialised and writable, and nothing else touches them, until `owner` is
    /// dropped.
    pub unsafe fn from_raw(bytes: *mut [u8], owner: impl Send + 'static) -> Self {
        Self::owned_by(bytes, owner)
    }

    /// Zeroed memory that starts on a page.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the kernel cannot map that much memory.
    pub fn zeroed(length: usize) -> Result<Self> {
        Self::aligned(length, 1)
    }

    /// Zeroed memory that starts on a page and on a multiple of `alignment`, a power of two.
    ///
    /// # Errors
    ///
    /// [`Error::Misaligned`] if `alignment` is not a power of two, and [`Error::Device`] if the
    /// kernel cannot map that much memory.
    pub fn aligned(length: usize, alignment: usize) -> Result<Self> {
        if !alignment.is_power_of_two() {
            return Err(Error::Misaligned { need: "the alignment must be a power of two" });
        }
        // A mapping starts on a page, so a larger alignment needs spare bytes to skip.
        let slack = alignment.saturating_sub(rustix::param::page_size());
        let mapping = Mapping::new(length.max(1).saturating_add(slack), MapFlags::empty())
            .map_err(|cause| Error::system("map memory", cause))?;
        let start = mapping.0.cast::<u8>().map_addr(|start| start.next_multiple_of(alignment));
        Ok(Self::owned_by(ptr::slice_from_raw_parts_mut(start, length), mapping))
    }

    /// Zeroed memory in pages of 2 MiB, which the system must have set aside.
    ///
    /// # Errors
    ///
    /// [`Error::NoHugePages`] if the kernel cannot map that many huge pages.
    pub fn huge_pages(length: usize) -> Result<Self> {
        let pages = length.max(1).div_ceil(HUGE_PAGE);
        let flags = MapFlags::HUGETLB | MapFlags::HUGE_2MB;
        let mapping = Mapping::new(pages.saturating_mul(HUGE_PAGE), flags)
            .map_err(|cause| Error::NoHugePages { pages, cause: cause.into() })?;
        let bytes = ptr::slice_from_raw_parts_mut(mapping.0.cast(), length);
        Ok(Self { registered: mapping.0.len(), ..Self::owned_by(bytes, mapping) })
    }

    fn owned_by(bytes: *mut [u8], owner: impl Send + 'static) -> Self {
        Self {
            bytes,
            registered: bytes.len(),
            flags: Access::empty(),
            _owner: DropGuard::new(owner),
        }
    }

    /// Lets the device write to the memory with PCIe's relaxed ordering, which on some processors
    /// gives far more bandwidth. A pool's buffer still has all its bytes when its request
    /// completes. In exposed memory, the last byte of a write may arrive before the others.
    #[doc(alias = "IBV_ACCESS_RELAXED_ORDERING")]
    #[must_use]
    pub fn with_relaxed_ordering(self) -> Self {
        Self { flags: Access::RELAXED_ORDERING, ..self }
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    #[inline]
    pub(super) fn bytes(&self) -> *mut [u8] {
        self.bytes
    }

    pub(super) fn range_to_register(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.bytes.cast(), self.registered)
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes)", self.len())
    }
}

/// A box that may move without ending the borrows of its content.
struct Pinned<Owner>(*mut Owner);

// SAFETY: it only drops its content.
unsafe impl<Owner: Send> Send for Pinned<Owner> {}

impl<Owner> Drop for Pinned<Owner> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and the bytes that it lent are no longer used.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// An anonymous mapping, which is unmapped when it is dropped.
struct Mapping(*mut [u8]);

// SAFETY: any thread may unmap it.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(length: usize, flags: MapFlags) -> Result<Self, Errno> {
        let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | flags);
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), length, rights, flags) }?;
        Ok(Self(ptr::slice_from_raw_parts_mut(start.cast(), length)))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and neither a region nor a buffer outlives it.
        let _ = unsafe { munmap(self.0.cast(), self.0.len()) };
    }
}
