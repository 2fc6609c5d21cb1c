//! Memory windows of type 2: a key for part of a region, for the peer of one queue pair.

use std::cell::Cell;
use std::io;

use ibcm_datapath::backend::{Bind, Handle, Segment};
use ibcm_mad::Access;
use rustix::io::Errno;

use super::{Denied, Memory, Region, User, name_of};

pub struct MemoryWindow {
    domain: Handle,
    /// The one that it was last bound with, or else made with.
    key: Cell<u32>,
    binding: Cell<Option<Binding>>,
}

#[derive(Clone, Copy)]
struct Binding {
    user: User,
    region: u32,
    start: u64,
    end: u64,
    access: Access,
}

impl Memory {
    /// Returns the window's first key.
    pub fn create_window(&mut self, domain: Handle) -> io::Result<u32> {
        let key = self.new_key()?;
        let window = MemoryWindow { domain, key: Cell::new(key), binding: Cell::new(None) };
        self.windows.insert(name_of(key), window);
        Ok(key)
    }

    /// Takes any of the window's keys.
    pub fn destroy_window(&mut self, key: u32) -> io::Result<()> {
        let window = self.windows.remove(&name_of(key)).ok_or(Errno::INVAL)?;
        self.unbind(&window);
        self.names.retire(name_of(key));
        Ok(())
    }

    pub fn bind(&self, user: User, Bind { window, key, range }: &Bind) -> Result<(), Denied> {
        let keeps_name = name_of(*key) == name_of(window.0 as u32);
        let window = self.window(user, *key).ok().filter(|_| keeps_name).ok_or(Denied)?;
        let access = Access::from_bits(range.access).ok_or(Denied)?;
        let mut need = Access::BIND_WINDOW;
        need.set(Access::LOCAL_WRITE, access.intersects(super::PEER_WRITES));
        let region_key = range.region.0 as u32;
        let region = self.region(user, region_key, need)?;
        region.offset_of(range.address, range.length)?;
        if window.binding.get().is_some() || range.length == 0 {
            return Err(Denied);
        }
        let (start, end) = (range.address, range.address + range.length);
        window.key.set(*key);
        window.binding.set(Some(Binding { user, region: region_key, start, end, access }));
        region.bound_windows.set(region.bound_windows.get() + 1);
        Ok(())
    }

    /// Our own invalidation. That of a window which is not bound does nothing.
    pub fn invalidate(&self, user: User, key: u32) -> Result<(), Denied> {
        let window = self.window(user, key)?;
        if window.binding.get().is_some() && window.key.get() != key {
            return Err(Denied);
        }
        self.unbind(window);
        Ok(())
    }

    /// The peer's. It must name the latest key even of a window that is not bound, or it could
    /// have a key reported dead whose bind is still in the send queue.
    pub fn invalidate_for_peer(&self, user: User, key: u32) -> Result<(), Denied> {
        let window = self.window(user, key)?;
        if window.key.get() != key || window.binding.get().is_some_and(|bound| bound.user != user) {
            return Err(Denied);
        }
        self.unbind(window);
        Ok(())
    }

    /// The region behind a window's key, if the window opens all of `segment` for `need`.
    pub(super) fn behind_window(
        &self,
        user: User,
        segment: &Segment,
        need: Access,
    ) -> Result<&Region, Denied> {
        let window = self.window(user, segment.local_key)?;
        let binding = window.binding.get().ok_or(Denied)?;
        let end = segment.address.checked_add(segment.length.into()).ok_or(Denied)?;
        let allowed = window.key.get() == segment.local_key
            && binding.user == user
            && binding.access.contains(need)
            && binding.start <= segment.address
            && end <= binding.end;
        self.regions.get(&binding.region).filter(|_| allowed).ok_or(Denied)
    }

    fn window(&self, user: User, key: u32) -> Result<&MemoryWindow, Denied> {
        self.windows.get(&name_of(key)).filter(|window| window.domain == user.domain).ok_or(Denied)
    }

    fn unbind(&self, window: &MemoryWindow) {
        if let Some(region) = window.binding.take().and_then(|old| self.regions.get(&old.region)) {
            region.bound_windows.set(region.bound_windows.get() - 1);
        }
    }
}
