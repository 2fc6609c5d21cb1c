//! InfiniBand management datagrams (MADs) as typed values, and the ports that carry them.
//!
//! State machines see values, never offsets. Parsing never panics, whatever the bytes.
//!
//! # Modules
//!
//! - [`cm`]: the messages of the communication manager, such as REQ and REP.
//! - [`sa`]: the messages and records of the subnet administrator.
//! - [`port`]: sending and receiving MADs, through umad or ibsim.
//! - [`tracer`]: copies of the MADs that go to the kernel's CM.
//! - [`agent`]: what the state machines for connections and SIDR share.
//!
//! The crate's root has the identifiers, units, paths and queue pair attributes that they all use.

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
