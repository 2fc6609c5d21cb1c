//! Boxes that are kept for reuse, so that sending a message need not allocate. The endpoint keeps
//! its unanswered messages in them, and the manager its requests' parameters.

/// Enough for the connects that a client has in flight. More would keep a burst's memory for good.
const MAX_FREE: usize = 128;

pub(crate) struct FreeList<T>(Vec<Box<T>>);

impl<T> Default for FreeList<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> FreeList<T> {
    /// Inlined, so that a large value is built in its box and not copied there.
    #[inline(always)]
    pub fn boxed(&mut self, value: T) -> Box<T> {
        match self.0.pop() {
            Some(mut free) => {
                *free = value;
                free
            }
            None => Box::new(value),
        }
    }

    pub fn put(&mut self, free: Box<T>) {
        if self.0.len() < MAX_FREE {
            self.0.push(free);
        }
    }
}
