//! What an error tells a program to do.

use std::io;
use std::time::Duration;

use ibcm::testing::Network;
use ibcm::{Access, Error, Remedy, Remote};
use ibcm_tests::{TIMEOUT, nodes, options, pair, soft};

fn class(error: Error) -> (Remedy, io::ErrorKind) {
    (error.remedy(), io::Error::from(error).kind())
}

#[test]
fn a_dead_peer_a_closed_connection_and_a_closed_port_call_for_a_new_connection() {
    let network = Network::new(1);
    let [client, server] = nodes(&network);
    let quick = options().ack_timeout(Duration::from_millis(20));
    let refused = client.stack().connect_with((server.address(), 1), &quick).unwrap_err();
    assert_eq!(class(refused), (Remedy::ConnectAgain, io::ErrorKind::ConnectionRefused));

    let (near, far) = pair();
    drop(far);
    near.wait_ended(TIMEOUT).unwrap();
    assert_eq!(
        class(near.send(b"x").unwrap_err()),
        (Remedy::ConnectAgain, io::ErrorKind::ConnectionReset)
    );

    let (near, far) = network.connect(&client, &server, &quick).unwrap();
    server.kill();
    assert_eq!(
        class(near.send(b"x").unwrap_err()),
        (Remedy::ConnectAgain, io::ErrorKind::TimedOut)
    );
    assert_eq!(far.recv().unwrap_err().remedy(), Remedy::Stop);
}

#[test]
fn a_bad_key_and_a_message_that_is_too_long_are_bugs() {
    let (near, far) = pair();
    let memory = far.domain().expose(8, Access::REMOTE_WRITE).unwrap();
    let wrong = Remote::new(memory.remote().address(), memory.remote().key() ^ 0x100, 8);
    assert_eq!(
        class(near.write(wrong, b"x").unwrap_err()),
        (Remedy::FixProgram, io::ErrorKind::PermissionDenied)
    );

    let (near, far) = pair();
    assert_eq!(
        class(near.send(&[0; 1 << 20]).unwrap_err()),
        (Remedy::FixProgram, io::ErrorKind::InvalidInput)
    );
    assert_eq!(class(far.recv().unwrap_err()), (Remedy::FixProgram, io::ErrorKind::InvalidData));
}

#[test]
fn an_empty_pool_is_a_lack_of_resources_and_a_timeout_breaks_nothing() {
    let stack = soft();
    let pool = stack.domain(stack.addresses()[0]).unwrap().pool(1, 8).unwrap();
    let _taken = pool.take().unwrap();
    assert_eq!(Error::from(pool.take().unwrap_err()).remedy(), Remedy::FreeResources);

    let (near, _far) = pair();
    let late = near.recv_timeout(Duration::from_millis(1)).unwrap_err();
    assert_eq!(class(late), (Remedy::TryAgain, io::ErrorKind::TimedOut));
}
