//! The connections, by our comm IDs.

use std::cell::Cell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Index;

use ibcm_mad::CommId;

use crate::connection::Connection;

#[derive(Clone, Default)]
pub(crate) struct Store {
    /// Boxed, so that spare room is small and growth moves little.
    all: Vec<(CommId, Box<Connection>)>,
    /// We choose these keys, so a fast hash is safe.
    places: HashMap<CommId, u32, foldhash::fast::RandomState>,
    /// The last one found. A call looks at its connection many times.
    recent: Cell<usize>,
}

impl Store {
    #[inline]
    fn place(&self, id: CommId) -> Option<usize> {
        match self.all.get(self.recent.get()) {
            Some((recent, _)) if *recent == id => Some(self.recent.get()),
            _ => self.look_up(id),
        }
    }

    #[inline(never)]
    fn look_up(&self, id: CommId) -> Option<usize> {
        self.recent.set(*self.places.get(&id)? as usize);
        Some(self.recent.get())
    }

    #[inline]
    pub fn get(&self, id: &CommId) -> Option<&Connection> {
        self.place(*id).map(|place| &*self.all[place].1)
    }

    #[inline]
    pub fn get_mut(&mut self, id: &CommId) -> Option<&mut Connection> {
        self.place(*id).map(|place| &mut *self.all[place].1)
    }

    /// Files it under the first of the candidates that is free.
    pub fn insert(
        &mut self,
        connection: Box<Connection>,
        mut candidate: impl FnMut() -> CommId,
    ) -> CommId {
        loop {
            let id = candidate();
            if id != CommId(0)
                && let Entry::Vacant(free) = self.places.entry(id)
            {
                free.insert(self.all.len() as u32);
                self.recent.set(self.all.len());
                self.all.push((id, connection));
                return id;
            }
        }
    }

    pub fn remove(&mut self, id: &CommId) {
        let Some(place) = self.places.remove(id) else { return };
        self.all.swap_remove(place as usize);
        if let Some(moved) = self.all.get(place as usize).and_then(|it| self.places.get_mut(&it.0))
        {
            *moved = place;
        }
        // Or the tables would keep the size of the largest burst for good.
        if self.all.capacity() > 8 * self.len().max(32) {
            self.places.shrink_to(2 * self.len());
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

impl Index<&CommId> for Store {
    type Output = Connection;

    #[inline]
    fn index(&self, id: &CommId) -> &Connection {
        self.get(id).expect("the connection was looked up")
    }
}
