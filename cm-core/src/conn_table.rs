//! An endpoint's connections, by our comm IDs.
//!
//! The connections lie in a vector, with a hash map of their indices. The last index found is
//! cached, so that only the first lookup of a call needs the hash.

use std::cell::Cell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Index;

use ibcm_mad::CommId;

use crate::connection::Connection;

#[derive(Clone, Default)]
pub(crate) struct ConnTable {
    /// The connections are boxed, so that unused capacity is small and growth copies little.
    all: Vec<(CommId, Box<Connection>)>,
    /// We choose these keys, so a fast hash is safe.
    indices: HashMap<CommId, u32, foldhash::fast::RandomState>,
    /// The index that was last found. A call looks at its connection many times.
    recent: Cell<usize>,
}

impl ConnTable {
    #[inline]
    fn index(&self, id: CommId) -> Option<usize> {
        match self.all.get(self.recent.get()) {
            Some((recent, _)) if *recent == id => Some(self.recent.get()),
            _ => self.look_up(id),
        }
    }

    #[inline(never)]
    fn look_up(&self, id: CommId) -> Option<usize> {
        self.recent.set(*self.indices.get(&id)? as usize);
        Some(self.recent.get())
    }

    #[inline]
    pub fn get(&self, id: &CommId) -> Option<&Connection> {
        self.index(*id).map(|index| &*self.all[index].1)
    }

    #[inline]
    pub fn get_mut(&mut self, id: &CommId) -> Option<&mut Connection> {
        self.index(*id).map(|index| &mut *self.all[index].1)
    }

    /// Inserts a connection under the first of the candidates that is free.
    pub fn insert(
        &mut self,
        connection: Box<Connection>,
        mut candidate: impl FnMut() -> CommId,
    ) -> CommId {
        loop {
            let id = candidate();
            if id != CommId(0)
                && let Entry::Vacant(free) = self.indices.entry(id)
            {
                free.insert(self.all.len() as u32);
                self.recent.set(self.all.len());
                self.all.push((id, connection));
                return id;
            }
        }
    }

    pub fn remove(&mut self, id: &CommId) {
        let Some(index) = self.indices.remove(id) else { return };
        self.all.swap_remove(index as usize);
        if let Some(moved) = self.all.get(index as usize).and_then(|it| self.indices.get_mut(&it.0))
        {
            *moved = index;
        }
        // Without this, the tables would keep the size of the largest burst for good.
        if self.all.capacity() > 8 * self.len().max(32) {
            self.indices.shrink_to(2 * self.len());
            self.all.shrink_to(2 * self.len());
        }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&CommId, &Connection)> {
        self.all.iter().map(|(id, connection)| (id, &**connection))
    }

    pub fn values(&self) -> impl Iterator<Item = &Connection> {
        self.iter().map(|(_, connection)| connection)
    }
}

impl Index<&CommId> for ConnTable {
    type Output = Connection;

    #[inline]
    fn index(&self, id: &CommId) -> &Connection {
        self.get(id).expect("the connection was looked up")
    }
}
