//! Puts and gets, with every block checked.

use crate::Result;
use crate::client::Client;
use crate::protocol::BLOCK;

/// A block that differs in each of its words from that of any other seed, and at any other offset.
pub fn pattern(seed: u32) -> Vec<u8> {
    let mut block = vec![0; BLOCK];
    for (index, word) in block.as_chunks_mut().0.iter_mut().enumerate() {
        *word = (u64::from(seed) << 32 | index as u64).to_le_bytes();
    }
    block
}

pub const BLOCKS: usize = 2;

/// It owns blocks 0 and 1, so a server can have only one at a time.
#[derive(Default)]
pub struct Exercise {
    seeds: [Option<u32>; BLOCKS],
    pub verified: usize,
    /// Blocks that were missing, as they are after the server has restarted.
    pub refilled: usize,
}

impl Exercise {
    /// Checks each block against the last round's content, and gives it a new one.
    pub async fn round(&mut self, client: &Client) -> Result<()> {
        for (number, stored) in (0..).zip(&mut self.seeds) {
            if let Some(seed) = stored.take() {
                match client.get(number).await? {
                    Some(block) if block == pattern(seed) => self.verified += 1,
                    Some(_) => return Err(format!("block {number} is wrong").into()),
                    None => self.refilled += 1,
                }
            }
            let seed = rand::random();
            client.put(number, pattern(seed)).await?;
            *stored = Some(seed);
        }
        Ok(())
    }
}
