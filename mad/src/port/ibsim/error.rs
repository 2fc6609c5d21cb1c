//! Why `IbsimPort::open` fails. Each message says what the user can do about it.

use std::io;

/// Why a node of a simulated subnet could not be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum IbsimError {
    /// Nothing listens at the simulator's sockets.
    #[error(
        "cannot open ibsim:{}: no simulator listens at {subnet:?}; \
         start ibsim, or set IBSIM_SOCKNAME to the name of its sockets", .node.escape_debug()
    )]
    NoSimulator {
        /// The node.
        node: String,
        /// The name of the sockets.
        subnet: String,
    },
    /// The simulator has no such node, or no room for a client. It does not say which.
    #[error(
        "cannot open ibsim:{}: the simulator has no such node, or has ten clients already; \
         use a name from its topology file, or stop a client", .0.escape_debug()
    )]
    NoSuchNode(String),
    /// Another program takes the node's requests.
    #[error(
        "cannot open ibsim:{}: the node is taken by a subnet manager or another program; \
         stop that one, or use another node", .0.escape_debug()
    )]
    NodeTaken(String),
    /// The simulator did not answer, or the system refused something.
    #[error("cannot open ibsim:{}: {cause}", .node.escape_debug())]
    System {
        /// The node.
        node: String,
        /// What went wrong.
        cause: io::Error,
    },
}
