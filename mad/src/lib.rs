//! InfiniBand management datagrams (MADs) as typed values, and the ports that carry them.
//!
//! State machines see values, never offsets. Parsing never panics, whatever the bytes.

#[macro_use]
mod bits;
#[macro_use]
mod wire_enum;

pub mod agent;
pub mod cm;
mod header;
mod ids;
mod path;
pub mod port;
mod qp;
pub mod sa;
pub mod tracer;
mod units;

pub use header::ParseError;
pub use ids::{CommId, Gid, Guid, Lid, Pkey, PkeyError, Psn, Qpn, ServiceId};
pub use path::{AddressVector, GlobalRoute, Path};
pub use qp::{Access, AlternatePath, Migration, QpAttributes, QpState};
pub use units::{Mtu, RnrTimer, Timeout};
