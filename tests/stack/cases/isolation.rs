//! One peer reaches neither what is meant for another, nor a third host through us.

use ibcm::testing::Network;
use ibcm::{Access, Connection, Domain, ErrorKind, Options, Paths, QueueSizes, Stack};
use ibcm_tests::{both, builder, connect, eventually, listen, options, soft};

/// Whether a new client of the server can read memory that is exposed in a domain.
fn is_open_to_a_stranger(server: &Stack, domain: &Domain, options: &Options) -> bool {
    let exposed = domain.expose(8, Access::REMOTE_READ).unwrap();
    let (stranger, _far) = connect(&soft(), &listen(server, options), options);
    stranger.read(exposed.remote(), &mut [0; 8]).is_ok()
}

#[test]
fn a_key_works_only_on_its_own_connection_unless_the_domain_is_shared() {
    let (server, sharing) = (soft(), options().shared_domain(true));
    let shared = server.domain(server.addresses()[0]).unwrap();
    let (near, far) = connect(&soft(), &listen(&server, &options()), &options());
    let exposed = far.domain().expose(8, Access::REMOTE_READ).unwrap();
    near.read(exposed.remote(), &mut [0; 8]).unwrap();
    assert!(!is_open_to_a_stranger(&server, far.domain(), &options()));
    assert!(!is_open_to_a_stranger(&server, far.domain(), &sharing));
    assert!(!is_open_to_a_stranger(&server, &shared, &options()));
    assert!(is_open_to_a_stranger(&server, &shared, &sharing));
}

#[test]
fn prepare_shares_a_domain_only_once_the_program_has_taken_the_shared_one() {
    let (client, listener) = (soft(), listen(&soft(), &options()));
    let route = || client.route(listener.addresses()[0], &options()).unwrap();
    let domain_of = |route: ibcm::Route| {
        route.prepare::<()>(&QueueSizes::default()).unwrap().queue_pair().domain().clone()
    };
    assert!(domain_of(route()) != domain_of(route()));
    let shared = client.domain(client.addresses()[0]).unwrap();
    assert!(domain_of(route()) == shared);
    let asked = route();
    let own = asked.domain().clone();
    assert!(own != shared && domain_of(asked) == own);
}

#[test]
fn a_pooled_domain_serves_no_new_peer_while_the_program_holds_memory_of_it() {
    let (server, pooled) = (soft(), options().pool(1));
    let listener = listen(&server, &pooled);
    let (near, far) = connect(&soft(), &listener, &options());
    let exposed = far.domain().expose(8, Access::REMOTE_READ).unwrap();
    far.close().unwrap();
    drop(near);
    eventually(|| server.counters().connections == 0);
    for _ in 0..4 {
        let (stranger, _far) = connect(&soft(), &listener, &options());
        assert!(stranger.read(exposed.remote(), &mut [0; 8]).is_err());
    }
}

/// Proposes a path whose way back leads to a third host.
fn propose_third_host(client: &Connection, third: &Stack) -> ibcm::Result<()> {
    let mut back = client.path().reversed();
    back.destination = third.addresses()[0].into();
    let mut paths = Paths::from(client.path());
    paths.reverse = Some(back);
    client.load_alternate(paths)
}

#[test]
fn a_lap_to_a_third_host_is_refused_unless_the_application_approves() {
    // The client is never brokered, because a broker would not let it send this LAP.
    let (client, third) = (Stack::on("soft").unwrap(), soft());
    let (near, far) = connect(&client, &listen(&soft(), &options()), &options());
    far.wait_confirmed().unwrap();
    assert_eq!(propose_third_host(&near, &third).unwrap_err().kind(), ErrorKind::Rejected);
    assert_eq!(far.alternate_path(), None);
    near.send(b"still open").unwrap();

    let trusting = builder().devices("soft".parse().unwrap()).approve_alternates(|_, _| true);
    let (near, far) = connect(&client, &listen(&trusting.open().unwrap(), &options()), &options());
    far.wait_confirmed().unwrap();
    propose_third_host(&near, &third).unwrap();
    eventually(|| far.alternate_path().is_some());
}

#[test]
fn a_client_cannot_ask_for_an_ack_timeout_that_hides_its_death() {
    let [client, server] = ibcm_tests::nodes(&Network::new(0)).map(|node| node.stack());
    let hours = options().ack_timeout(std::time::Duration::from_secs(7200));
    let listener = listen(&server, &options());
    let (near, far) = both(
        || client.connect_with(listener.addresses()[0], &hours).unwrap(),
        || listener.accept().unwrap(),
    );
    let seconds = |end: &Connection| {
        end.qp_attributes().unwrap().ack_timeout.unwrap().duration().as_secs_f32()
    };
    assert!(seconds(&near) >= 7200.0 && seconds(&far) <= 4.3, "{}", seconds(&far));
}
