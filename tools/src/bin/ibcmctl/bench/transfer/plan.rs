//! The measurement that a client asks for, and its encoding as the private data of the REQ and the
//! REP. The server checks a plan against the same limits as the command line.

use std::fmt;

use clap::ValueEnum;
use ibcm::mad::Qpn;
use ibcm::{Mtu, Remote};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::failure::invalid;

/// perftest's largest size.
pub const MAX_SIZE: u32 = 8 << 20;
pub const MAX_MESSAGES: u32 = 10_000_000;
pub const MAX_DEPTH: u32 = 8192;
pub const MAX_INLINE: u32 = 1024;
/// perftest's default.
const RECEIVES: u32 = 512;
/// The most bytes in one queue's buffers, though a queue may always have two buffers. The memlock
/// limit is often only 8 MiB.
const BUDGET: u32 = 4 << 20;
const MAGIC: [u8; 12] = *b"ibcm bench 1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Latency,
    Bandwidth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Operation {
    /// Sends on a reliable connection
    Send,
    /// RDMA writes
    Write,
    /// RDMA reads
    Read,
    /// Unreliable datagrams
    Ud,
}

impl Operation {
    pub fn can_be_inline(self) -> bool {
        matches!(self, Self::Send | Self::Write)
    }

    pub fn needs_receives(self) -> bool {
        matches!(self, Self::Send | Self::Ud)
    }

    pub fn max_size(self, mtu: Mtu) -> u32 {
        if self == Self::Ud { mtu.bytes().map_or(256, |bytes| bytes as u32) } else { MAX_SIZE }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("none is hidden").get_name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub measure: Measure,
    pub operation: Operation,
    pub size: u32,
    pub count: u32,
    pub depth: u32,
    pub is_inline: bool,
}

/// How to reach one end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub memory: Remote,
    pub datagrams: Qpn,
}

/// The private data of the request, and of the reply.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    magic: [u8; 12],
    measure: u8,
    operation: u8,
    is_inline: u8,
    size: U32,
    count: U32,
    depth: U32,
    address: U64,
    key: U32,
    qpn: U32,
}

impl Plan {
    pub fn new(
        measure: Measure,
        operation: Operation,
        size: u32,
        count: u32,
        depth: u32,
        inline: u32,
    ) -> Self {
        let depth = depth.min(max_buffers(size));
        Self { measure, operation, size, count, depth, is_inline: size <= inline }
    }

    /// How many receives an end that takes messages keeps posted.
    pub fn receives(&self) -> u32 {
        match self.measure {
            Measure::Latency => 2,
            Measure::Bandwidth => RECEIVES.max(self.depth).min(max_buffers(self.size)),
        }
    }

    /// Whether the device does all of the server's work.
    pub fn is_one_sided(&self) -> bool {
        self.operation == Operation::Read
            || (self.operation, self.measure) == (Operation::Write, Measure::Bandwidth)
    }

    pub fn encode(&self, endpoint: Endpoint) -> Vec<u8> {
        let wire = Wire {
            magic: MAGIC,
            measure: self.measure as u8,
            operation: self.operation as u8,
            is_inline: self.is_inline.into(),
            size: self.size.into(),
            count: self.count.into(),
            depth: self.depth.into(),
            address: endpoint.memory.address().into(),
            key: endpoint.memory.key().into(),
            qpn: endpoint.datagrams.0.into(),
        };
        wire.as_bytes().to_vec()
    }

    /// Parses a peer's private data, and refuses any plan that our own client would not ask for.
    pub fn decode(bytes: &[u8]) -> Result<(Self, Endpoint), &'static str> {
        let wire = Wire::read_from_prefix(bytes).ok().filter(|(wire, _)| wire.magic == MAGIC);
        let (wire, _) = wire.ok_or("it is no `ibcmctl bench latency` or `bench bandwidth`")?;
        let measure = [Measure::Latency, Measure::Bandwidth].get(usize::from(wire.measure));
        let operation = Operation::value_variants().get(usize::from(wire.operation));
        let (&measure, &operation) = measure.zip(operation).ok_or("its test is unknown")?;
        let [size, count, depth] = [wire.size, wire.count, wire.depth].map(U32::get);
        let is_inline = wire.is_inline != 0;
        let is_within_limits = (1..=MAX_SIZE).contains(&size)
            && (1..=MAX_MESSAGES).contains(&count)
            && (1..=MAX_DEPTH.min(max_buffers(size))).contains(&depth)
            && (!is_inline || (size <= MAX_INLINE && operation.can_be_inline()));
        if !is_within_limits {
            return Err("its test is beyond the limits");
        }
        let memory = Remote::new(wire.address.get(), wire.key.get(), size.into());
        let plan = Self { measure, operation, size, count, depth, is_inline };
        Ok((plan, Endpoint { memory, datagrams: Qpn(wire.qpn.get()) }))
    }
}

pub fn require_fit(size: u32, max: u32) -> crate::Result<()> {
    if size > max {
        return Err(invalid(format!("a datagram of {size} bytes does not fit the MTU of {max}")));
    }
    Ok(())
}

fn max_buffers(size: u32) -> u32 {
    (BUDGET / size).max(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDPOINT: Endpoint = Endpoint { memory: Remote::new(1, 2, 64), datagrams: Qpn(3) };

    #[test]
    fn a_plan_is_taken_only_within_the_limits() {
        let good = Plan::new(Measure::Bandwidth, Operation::Write, 64, 10, 128, 64);
        assert_eq!(Plan::decode(&good.encode(ENDPOINT)), Ok((good, ENDPOINT)));
        let plain = Plan { is_inline: false, ..good };
        for bad in [
            Plan { size: 0, ..plain },
            Plan { size: MAX_SIZE + 1, depth: 1, ..plain },
            Plan { size: MAX_SIZE, depth: 3, ..plain },
            Plan { count: 0, ..plain },
            Plan { count: MAX_MESSAGES + 1, ..plain },
            Plan { depth: 0, ..plain },
            Plan { depth: MAX_DEPTH + 1, ..plain },
            Plan { size: MAX_INLINE + 1, ..good },
            Plan { operation: Operation::Read, ..good },
        ] {
            assert_eq!(Plan::decode(&bad.encode(ENDPOINT)), Err("its test is beyond the limits"));
        }
        let mut unknown = good.encode(ENDPOINT);
        unknown[MAGIC.len() + 1] = 4;
        assert_eq!(Plan::decode(&unknown), Err("its test is unknown"));
    }
}
