//! What the CM's two protocols, connections and SIDR, both need in order to use a port: the address
//! of a MAD, random numbers, counters and class versions.
//!
//! It is here so that the crate for SIDR need not depend on the crate for connections.

mod choices;
mod counters;
mod versions;
mod via;

pub use choices::{Choices, CountingChoices, RandomChoices};
pub use counters::{Counters, Dropped, Latencies, Rejects};
pub use versions::Versions;
pub use via::{Origin, PortId, Transmit, Via};
