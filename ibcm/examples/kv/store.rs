//! The values. They are in ordinary memory, so they outlive any device.

use std::collections::HashMap;

/// What an entry is charged beside its key and value, so that tiny ones are bounded too.
const OVERHEAD: usize = 128;

pub struct Store {
    values: HashMap<Vec<u8>, Vec<u8>>,
    free_bytes: usize,
}

impl Store {
    pub fn new(capacity: usize) -> Self {
        Self { values: HashMap::new(), free_bytes: capacity }
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.values.get(key).map(Vec::as_slice)
    }

    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<(), String> {
        let cost = |value: &[u8]| OVERHEAD + key.len() + value.len();
        let room = self.free_bytes + self.get(key).map_or(0, cost);
        self.free_bytes = room.checked_sub(cost(value)).ok_or("the store is full")?;
        self.values.insert(key.into(), value.into());
        Ok(())
    }
}
