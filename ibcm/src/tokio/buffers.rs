//! The registered buffers that an async connection's calls copy through. Registering and
//! deregistering are slow, so `calls` has a worker make each pool, and a worker drops the excess.

use ibcm_datapath::{Buffer, Pool};

use super::pool::DropOnWorker;

const SMALLEST: usize = 4096;
/// How much is registered at once, unless one buffer is larger.
const BATCH: usize = 1 << 20;
/// How much stays registered while no call is under way, as it is locked memory.
const MAX_IDLE: usize = 2 << 20;

#[derive(Default)]
pub(super) struct CallBuffers {
    pools: Vec<Pool>,
    bytes: usize,
}

fn bytes(pool: &Pool) -> usize {
    pool.count() * pool.buffer_size()
}

impl CallBuffers {
    fn fitting(&self, length: usize) -> impl Iterator<Item = &Pool> {
        let sizes = length..length.max(SMALLEST).saturating_mul(2);
        self.pools.iter().filter(move |pool| sizes.contains(&pool.buffer_size()))
    }

    /// Whether it has buffers that would do, free or not.
    pub fn has_size_for(&self, length: usize) -> bool {
        self.fitting(length).next().is_some()
    }

    pub fn take(&self, length: usize) -> Option<Buffer> {
        self.fitting(length).find_map(|pool| pool.take().ok())
    }

    /// The count and size of the buffers to add, when `waiting` calls have none.
    pub fn growth(&self, length: usize, waiting: usize) -> (usize, usize) {
        let size = if length > BATCH { length } else { length.max(SMALLEST).next_power_of_two() };
        let held = self.fitting(length).map(Pool::count).sum();
        (waiting.max(held).min(BATCH / size).max(1), size)
    }

    pub fn add(&mut self, pool: Pool) {
        self.bytes += bytes(&pool);
        self.pools.push(pool);
    }

    /// Gives back the excess, of those pools that no request uses.
    pub fn trim(&mut self) {
        let is_unused = |pool: &Pool| pool.available() == pool.count();
        while self.bytes > MAX_IDLE
            && let Some(place) = self.pools.iter().rposition(is_unused)
        {
            let excess = DropOnWorker::new(self.pools.remove(place));
            self.bytes -= bytes(&excess);
        }
    }
}
