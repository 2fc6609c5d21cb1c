//! Memory windows, each of which gives a peer a key for part of a region. The requester binds and
//! invalidates them, and the responder invalidates one for a send with invalidate.

use std::cell::Cell;
use std::io;

use ibcm_datapath::backend::{Bind, Handle, Segment};
use ibcm_mad::Access;
use rustix::io::Errno;

use super::{AccessDenied, Accessor, Binding, Memory, MemoryWindow, Region, WindowType, key_index};

impl Memory {
    /// Returns the window's first key.
    pub fn create_window(&mut self, domain: Handle, kind: WindowType) -> io::Result<u32> {
        let key = self.new_key()?;
        let window = MemoryWindow { domain, kind, key: Cell::new(key), binding: Cell::new(None) };
        self.windows.insert(key_index(key), window);
        Ok(key)
    }

    /// Destroys a window. Only the index in `key` counts, so any of the window's keys will do.
    pub fn destroy_window(&mut self, key: u32) -> io::Result<()> {
        let window = self.windows.remove(&key_index(key)).ok_or(Errno::INVAL)?;
        self.unbind(&window);
        self.ids.retire(key_index(key));
        Ok(())
    }

    /// Binds a window. As in Linux's `rxe_check_bind_mw`, the region must allow binds and hold the
    /// range, remote writes need a writable region, and a window of type 2 must be unbound. A bind
    /// of length 0 unbinds a window of type 1, and fails for type 2.
    pub fn bind(
        &self,
        accessor: Accessor,
        Bind { window, key, range }: &Bind,
    ) -> Result<(), AccessDenied> {
        let keeps_index = key_index(*key) == key_index(window.0 as u32);
        let window =
            self.window(accessor, *key).ok().filter(|_| keeps_index).ok_or(AccessDenied)?;
        if window.kind == WindowType::One && range.length == 0 {
            window.key.set(*key);
            self.unbind(window);
            return Ok(());
        }
        let access = Access::from_bits(range.access).ok_or(AccessDenied)?;
        let mut need = Access::BIND_WINDOW;
        need.set(Access::LOCAL_WRITE, access.intersects(super::PEER_WRITES));
        let region_key = range.region.0 as u32;
        let region = self.region(accessor, region_key, need)?;
        region.offset_of(range.address, range.length)?;
        if window.kind == WindowType::Two && window.binding.get().is_some() || range.length == 0 {
            return Err(AccessDenied);
        }
        self.unbind(window);
        let (start, end) = (range.address, range.address + range.length);
        window.key.set(*key);
        window.binding.set(Some(Binding { accessor, region: region_key, start, end, access }));
        region.bound_windows.set(region.bound_windows.get() + 1);
        Ok(())
    }

    /// Invalidates a window for a local request. This does nothing if the window is not bound.
    pub fn invalidate(&self, accessor: Accessor, key: u32) -> Result<(), AccessDenied> {
        let window = self.window(accessor, key)?;
        if window.kind == WindowType::One
            || window.binding.get().is_some() && window.key.get() != key
        {
            return Err(AccessDenied);
        }
        self.unbind(window);
        Ok(())
    }

    /// Invalidates a window for the peer. The peer must name the latest key, even if the window is
    /// not bound. Otherwise we could report a key as invalid while its bind still waits in the send
    /// queue.
    pub fn invalidate_for_peer(&self, accessor: Accessor, key: u32) -> Result<(), AccessDenied> {
        let window = self.window(accessor, key)?;
        if window.kind == WindowType::One
            || window.key.get() != key
            || window.binding.get().is_some_and(|bound| bound.accessor != accessor)
        {
            return Err(AccessDenied);
        }
        self.unbind(window);
        Ok(())
    }

    /// The region behind a window's key, if the window allows `need` on all of `segment`. Linux's
    /// `rxe_lookup_mw` checks the key, queue pair and rights in the same way.
    pub(super) fn behind_window(
        &self,
        accessor: Accessor,
        segment: &Segment,
        need: Access,
    ) -> Result<&Region, AccessDenied> {
        let window = self.window(accessor, segment.local_key)?;
        let binding = window.binding.get().ok_or(AccessDenied)?;
        let end = segment.address.checked_add(segment.length.into()).ok_or(AccessDenied)?;
        let allowed = window.key.get() == segment.local_key
            && (binding.accessor == accessor || window.kind == WindowType::One)
            && binding.access.contains(need)
            && binding.start <= segment.address
            && end <= binding.end;
        self.regions.get(&binding.region).filter(|_| allowed).ok_or(AccessDenied)
    }

    fn window(&self, accessor: Accessor, key: u32) -> Result<&MemoryWindow, AccessDenied> {
        self.windows
            .get(&key_index(key))
            .filter(|window| window.domain == accessor.domain)
            .ok_or(AccessDenied)
    }

    fn unbind(&self, window: &MemoryWindow) {
        if let Some(region) = window.binding.take().and_then(|old| self.regions.get(&old.region)) {
            region.bound_windows.set(region.bound_windows.get() - 1);
        }
    }
}
