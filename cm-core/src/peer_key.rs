//! Table keys that a peer chooses, and a hash that the peer cannot make collide.
//!
//! The endpoint's index of connections, `closed` and `loss` all use these keys.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};

use ibcm_mad::{CommId, Guid, Qpn};

use crate::{Origin, State};

/// A comm ID or QPN of the peer's, by which a message without our comm ID finds its connection.
///
/// The origin is part of it, so that a third host cannot end a connection by claiming its GUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PeerKey([u64; 4]);

impl PeerKey {
    pub fn comm_id(origin: Origin, node: Guid, id: CommId) -> Self {
        Self::pack(0, origin, node, id.0)
    }

    /// The key of a peer's QPN. It includes the class version: a process that asks in our own
    /// version may name any QPN, and must not make a connection of its host's kernel look stale.
    pub fn qpn(origin: Origin, node: Guid, qpn: Qpn, class_version: u8) -> Self {
        Self::pack(1, origin, node, u32::from(class_version) << 24 | qpn.0)
    }

    /// The key of the queue of messages that await an answer from `origin` in this state.
    pub fn queue(origin: Origin, state: State) -> Self {
        Self::pack(2, origin, Guid(0), state as u32)
    }

    #[inline(always)]
    fn pack(kind: u64, origin: Origin, node: Guid, number: u32) -> Self {
        let (is_global, port, address) = match origin {
            Origin::Global(port, gid) => (1, port, u128::from_ne_bytes(gid.0)),
            Origin::Subnet(port, lid) => (0, port, lid.0.into()),
        };
        let rest = kind << 49 | is_global << 48 | u64::from(port.0) << 32 | u64::from(number);
        Self([address as u64, (address >> 64) as u64, node.0, rest])
    }
}

impl Hash for PeerKey {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let [a, b, c, d] = self.0;
        hasher.write_u128(u128::from(a) << 64 | u128::from(b));
        hasher.write_u128(u128::from(c) << 64 | u128::from(d));
    }
}

pub(crate) type PeerMap<T> = HashMap<PeerKey, T, PeerHasher>;

/// NH, the universal hash of UMAC, with a secret key for each table. Whatever two inputs a peer
/// picks, their sums are equal for one key in 2⁶⁴. It is several times faster than SipHash.
#[derive(Clone, Copy)]
pub(crate) struct PeerHasher {
    key: [u64; 6],
    next: usize,
    sum: u128,
}

impl Default for PeerHasher {
    fn default() -> Self {
        let secret = RandomState::new();
        Self { key: std::array::from_fn(|index| secret.hash_one(index)), next: 0, sum: 0 }
    }
}

impl BuildHasher for PeerHasher {
    type Hasher = Self;

    fn build_hasher(&self) -> Self {
        Self { key: self.key, next: 0, sum: 0 }
    }
}

impl Hasher for PeerHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a key is two 128-bit words");
    }

    fn write_u128(&mut self, word: u128) {
        let high = self.key[self.next].wrapping_add((word >> 64) as u64);
        let low = self.key[self.next + 1].wrapping_add(word as u64);
        self.sum = self.sum.wrapping_add(u128::from(high) * u128::from(low));
        self.next += 2;
    }

    /// A table looks at a few bits only, so each must depend on the whole sum.
    fn finish(&self) -> u64 {
        let [high, low] = [(self.sum >> 64) as u64 ^ self.key[4], self.sum as u64 ^ self.key[5]];
        let product = u128::from(high) * u128::from(low);
        (product >> 64) as u64 ^ product as u64
    }
}
