//! How a command ends a connection that it has finished with.

use std::time::Duration;

use ibcm::Connection;

const DREP_TIMEOUT: Duration = Duration::from_secs(1);

/// Disconnects, and waits briefly for the DREP. A missing DREP does not fail the command.
pub fn disconnect<Q>(connection: &Connection<Q>) {
    connection.disconnect();
    connection.wait_closed(DREP_TIMEOUT);
}
