//! A program returns from `main` with a connection open.

use super::{Pair, Side};
use crate::idler;

/// rping's server has no timeout, and reports a disconnect only for a DREQ. With no broker, that
/// can only be the library's.
#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn linux_gets_a_dreq_from_a_program_that_exits_connected() {
    let client = idler::leaving("SERVER", "PORT");
    for side in [Side::Alone, Side::Ours] {
        let pair = Pair::new("rping -s -a 0.0.0.0 -p PORT", &client);
        let [mut server, client] = pair.start((Side::Linux, side));
        assert!(client.succeed().contains("connected"));
        server.wait_for("server DISCONNECT EVENT");
    }
}
