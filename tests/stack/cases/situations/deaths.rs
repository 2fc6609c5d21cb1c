//! Peers that die.

use std::time::Duration;

use ibcm::ErrorKind;
use ibcm::cm::EventKind;
use ibcm::testing::Network;
use ibcm_tests::{TIMEOUT, both, nodes, options};

use super::ends::End;

#[test]
fn a_reboot_fails_the_sends_and_the_connection_and_a_new_connect_works() {
    let network = Network::new(0);
    let [client, server] = nodes(&network);
    let (near, far) = network.connect(&client, &server, &options()).unwrap();
    let (error, _) = both(
        || (0..).find_map(|_| near.send_timeout(b"more", TIMEOUT).err()).unwrap(),
        || {
            (0..20).for_each(|_| _ = far.recv().unwrap());
            server.restart().unwrap()
        },
    );
    assert_eq!(error.kind(), ErrorKind::Transfer);
    assert!(error.to_string().contains("the peer is dead"), "{error}");
    assert!(!near.is_open());
    assert_eq!(near.recv().unwrap_err().failure(), error.failure());

    let (near, far) = network.connect(&client, &server, &options()).unwrap();
    near.send(b"again").unwrap();
    assert_eq!(far.recv().unwrap().unwrap(), b"again");
}

#[test]
fn a_disconnect_from_a_peer_that_exited_or_was_killed_ends_in_one_disconnected() {
    for is_killed in [false, true] {
        let network = Network::new(0);
        let nodes = nodes::<2>(&network);
        let [near, far] = nodes.each_ref().map(|node| End::new(node.stack()));
        let (_listener, address) = far.listen(0);
        let clients = [near.ask(address, Duration::from_millis(250))];
        let _servers = far.serve(&near, &clients);
        if !is_killed {
            far.stack.shut_down();
        }
        nodes[1].kill();

        clients[0].disconnect().unwrap();
        near.expect(1, |kind| matches!(kind, EventKind::Disconnected));
        assert!(clients[0].disconnect_timed_out() || !is_killed);
        near.expect(1, |kind| matches!(kind, EventKind::TimeWaitExit));
        assert!(near.is_quiet());
    }
}
