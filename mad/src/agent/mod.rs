//! What the CM's two protocols, connections and SIDR, both need in order to use a port.

mod choices;
mod counters;
mod versions;
mod via;

pub use choices::{Choices, CountingChoices, RandomChoices};
pub use counters::{Counters, Dropped, Latencies, Rejects};
pub use versions::Versions;
pub use via::{Origin, PortId, Transmit, Via};
