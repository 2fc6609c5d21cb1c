//! Leases: blocks of ephemeral ports that a client binds without asking the broker.

use ibcm::cm::Sharing;
use ibcm::{ErrorKind, PortSpace};
use ibcm_broker::protocol::FromClient;
use ibcm_broker::{Held, Host, PrivateBroker, Server, status};
use ibcm_cm_core::id::Binding;
use ibcm_host::FIRST_FREE_TOKEN;

use crate::raw::Raw;
use crate::{any, bind, broker, host, settings};

/// Reads what the broker has sent before its reply to a call.
fn catch_up(host: &Host) {
    host.first_address(any(0)).unwrap();
    host.read(FIRST_FREE_TOKEN, &mut Vec::new()).unwrap();
}

fn with_lease(broker: &PrivateBroker) -> Host {
    let host = host(broker);
    catch_up(&host);
    host
}

fn failure(host: &Host, port: u16) -> ErrorKind {
    host.bind(any(port), PortSpace::Tcp, Sharing::default()).unwrap_err().classify().0
}

/// Binds any port, and reads each new block soon enough to use it.
fn bind_many(host: &Host, count: usize) -> Vec<Binding> {
    let one = |index| {
        if index % 16 == 0 {
            catch_up(host);
        }
        bind(host, 0)
    };
    (0..count).map(one).collect()
}

#[test]
fn a_leased_port_is_bound_and_freed_while_the_broker_is_stopped() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("s");
    let server = Server::open(settings(), &socket, None).unwrap();
    let (shared_devices, stopper) = (server.shared_devices().unwrap(), server.stopper());
    let running = std::thread::spawn(|| server.run());
    let host = Host::open(settings(), &socket, Some(shared_devices)).unwrap();
    catch_up(&host);
    stopper.stop();
    running.join().unwrap().unwrap();
    // The client does not know that the broker has stopped, so a bind that asked it would hang.
    (0..1000).for_each(|_| host.release(&bind(&host, 0)));
}

#[test]
fn a_leased_port_is_anybodys_unless_it_is_in_use() {
    let broker = broker();
    let (holder, other) = (with_lease(&broker), host(&broker));
    for taker in [&other, &holder] {
        let leased = bind(&holder, 0);
        let port = leased.address.port();
        assert_eq!(failure(taker, port), ErrorKind::AddressInUse);
        holder.release(&leased);
        assert_eq!(bind(taker, port), leased);
        assert!(!bind_many(&holder, 100).contains(&leased));
    }
}

#[test]
#[ignore = "needs root"]
fn unused_leases_give_way_at_the_end_of_the_range() {
    // Only root may take the whole range.
    assert!(rustix::process::geteuid().is_root());
    unused_leases_give_way_to_the_quotas();
}

#[test]
fn unused_leases_give_way_to_the_quotas() {
    const QUOTA: usize = 16_384;
    // Port 7000 is outside the range, but counts for a user.
    let most = if rustix::process::geteuid().is_root() { 60_999 - 32_768 + 1 } else { 20_480 - 1 };
    let broker = broker();
    let (_idle, first, second) = (with_lease(&broker), host(&broker), host(&broker));
    let mut all = bind_many(&first, QUOTA);
    assert_eq!(failure(&first, 0), ErrorKind::OutOfResources);
    first.release(&all.pop().unwrap());
    bind(&first, 7000);
    all.extend(bind_many(&second, most - all.len()));
    second.bind(any(0), PortSpace::Tcp, Sharing::default()).unwrap_err();
    let ports: std::collections::HashSet<_> = all.iter().map(|it| it.address.port()).collect();
    assert_eq!(ports.len(), most);
}

#[test]
fn the_status_shows_a_leased_port_only_while_it_listens() {
    let broker = broker();
    let host = with_lease(&broker);
    let rows = || {
        catch_up(&host);
        status(&broker.socket).unwrap().unwrap().rows
    };
    let binding = bind(&host, 0);
    assert_eq!(rows(), []);
    host.listen(&binding).unwrap();
    assert!(matches!(&rows()[..], [row]
        if matches!(row.held, Held::Listener { local, .. } if local == binding.address)));
    host.release(&binding);
    assert_eq!(rows(), []);
}

#[test]
fn a_client_that_was_offered_no_leases_may_not_ask_for_one() {
    let broker = broker();
    let (raw, _) = Raw::enter(&broker);
    raw.say(&FromClient::Lease(any(0), PortSpace::Tcp));
    raw.is_dismissed_for("a lease");
}

#[test]
fn a_bind_to_a_foreign_address_takes_no_lease_back() {
    let broker = broker();
    let (holder, other) = (with_lease(&broker), host(&broker));
    let next = bind(&holder, 0).address.port();
    let foreign = "203.0.113.1:0".parse::<std::net::SocketAddr>().unwrap();
    other.bind(foreign.into(), PortSpace::Tcp, Sharing::default()).unwrap_err();
    // Ports are picked in turn, and the range wraps.
    let expected = if next == 60_999 { 32_768 } else { next + 1 };
    assert_eq!(bind(&holder, 0).address.port(), expected);
}
