//! Against Linux: disconnects on a signal, a REJ for too large an MTU, and a LAP that is ignored.

use std::net::SocketAddr;
use std::time::Duration;

use ibcm::{Options, Path, Stack};
use ibcm_tests::TIMEOUT;

use crate::harness::{LINUX, RXE, SOFT, fresh_port};
use crate::rping;

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_signalled_client_disconnects_from_rping() {
    for (device, signal) in [(RXE, "INT"), (RXE, "TERM"), (SOFT, "INT"), (SOFT, "TERM")] {
        let (server, address) = rping::server(LINUX.v4, 64);
        let mut client = device.ibcmctl(format!("ping {address}"));
        client.wait_for("seq=0");
        client.signal(signal);
        assert!(client.succeed().contains("ping statistics"));
        assert!(server.finish().1.contains("server DISCONNECT EVENT"));
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_signalled_server_disconnects_from_rping() {
    for (device, signal) in [(RXE, "INT"), (RXE, "TERM"), (SOFT, "INT"), (SOFT, "TERM")] {
        let address = SocketAddr::new(device.ip, fresh_port());
        let server = device.serve(format!("ping --listen {address}"));
        let mut client = rping::client(address, "-v");
        client.wait_for("ping data");
        server.signal(signal);
        server.succeed();
        client.wait_for("client DISCONNECT EVENT");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_client_with_a_larger_mtu_gets_rej_26() {
    let _jumbo = LINUX.change("ip link set eth0 mtu 4200", "ip link set eth0 mtu 1500");
    for device in [RXE, SOFT] {
        let address = SocketAddr::new(device.ip, fresh_port());
        let _server = device.serve(format!("ping --listen {address}"));
        rping::client(address, "-C 1").wait_for("RDMA_CM_EVENT_REJECTED, error 26");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn an_alternate_path_that_linux_ignores_leaves_the_connection_up() {
    let (_server, address) = rping::server(LINUX.v4, 64);
    let hasty = Options::new().resend_interval(Duration::from_millis(250)).timeout(TIMEOUT);
    let connection = Stack::on(SOFT.name).unwrap().connect_with(address, &hasty).unwrap();
    let error = connection.load_alternate(Path { flow_label: 1, ..connection.path() }).unwrap_err();
    assert!(error.to_string().contains("never answered"), "{error}");
    rping::ping(&connection, 64);
}
