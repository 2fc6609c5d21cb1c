//! Many connections fit in an ordinary user's limits.

use ibcm::{Connection, ErrorKind, Options};
use ibcm_tests::TIMEOUT;

use crate::harness::{AS_NOBODY, BARE, Side, duet_behind, is_entered};

const CONNECTIONS: usize = 100;
const MEMLOCK: usize = 8 << 20;

/// Checks that the limit on locked memory is enforced, and keeps every connection open until both
/// sides are done.
fn hold(side: &Side, connections: &[Connection]) {
    if !side.is_soft {
        let excess = connections[0].domain().pool(1, MEMLOCK - 4096).map(drop);
        assert_eq!(ibcm::Error::from(excess.unwrap_err()).kind(), ErrorKind::OutOfResources);
    }
    assert!(connections.iter().all(Connection::is_open));
    side.meet();
}

/// Between two rxe, the one process has both ends of each.
#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_hundred_connections_fit_in_8_mib_and_1024_descriptors() {
    let node = "/dev/infiniband/umad0";
    let _open = (!is_entered())
        .then(|| BARE.change(format!("chmod o+rw {node}"), format!("chmod o-rw {node}")));
    duet_behind(
        format!("prlimit --memlock={MEMLOCK} --nofile=1024 {AS_NOBODY}"),
        |side| {
            let listener = side.listen(&Options::new());
            let all: Vec<_> =
                (0..CONNECTIONS).map(|_| listener.accept_timeout(TIMEOUT).unwrap()).collect();
            for connection in &all {
                connection.send(&connection.recv_timeout(TIMEOUT).unwrap().unwrap()).unwrap();
            }
            hold(side, &all);
        },
        |side| {
            let server = side.server();
            let all: Vec<_> =
                (0..CONNECTIONS).map(|_| side.stack.connect(server).unwrap()).collect();
            for (connection, number) in all.iter().zip(0..) {
                connection.send(&[number; 4096]).unwrap();
                assert!(connection.recv_timeout(TIMEOUT).unwrap().unwrap() == [number; 4096]);
            }
            hold(side, &all);
        },
    );
}
