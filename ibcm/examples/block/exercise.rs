//! Puts and gets, with every value checked.

use crate::Result;
use crate::client::Client;
use crate::protocol::MAX_VALUE;

pub const KEYS: usize = 8;

/// It owns the keys `exercise-0` to `exercise-7`, so a server can have only one at a time.
#[derive(Default)]
pub struct Exercise {
    stored: [Option<Vec<u8>>; KEYS],
    pub verified: usize,
    /// Values that were missing, as they are after the server has restarted.
    pub refilled: usize,
}

impl Exercise {
    /// Checks each key against the last round's value, and gives it a new one.
    pub async fn round(&mut self, client: &Client) -> Result<()> {
        for (index, stored) in self.stored.iter_mut().enumerate() {
            let key = format!("exercise-{index}");
            if let Some(expected) = stored.take() {
                match client.get(key.as_bytes()).await? {
                    Some(value) if value == expected => self.verified += 1,
                    Some(_) => return Err(format!("{key} has the wrong value").into()),
                    None => self.refilled += 1,
                }
            }
            let mut value = vec![0; rand::random_range(0..=MAX_VALUE >> (2 * index))];
            rand::fill(&mut value[..]);
            client.put(key.as_bytes(), &value).await?;
            *stored = Some(value);
        }
        Ok(())
    }
}
