//! Devices, links and addresses that change under a running process, alone and through the broker.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::Command;
use std::time::Duration;

use ibcm::cm::{EventKind, Id, Parameters};
use ibcm::{Connection, Datagram, ErrorKind, Listener, Request, Stack};
use ibcm_tests::{TIMEOUT, both, exchange, options, receive};

use crate::harness::{BARE, LINUX, Undo, alone_and_brokered, eventually, here, is_entered};
use crate::rping;
use crate::walk::walk_on_ours;

const fn on_spare(host: u8) -> IpAddr {
    IpAddr::V4(Ipv4Addr::new(198, 51, 100, host))
}

pub const SPARE: IpAddr = on_spare(21);
const PLUGGED: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1));
pub const ADD_DEVICE: &str = "rdma link add rxe5 type rxe netdev spare";

/// Adds two interfaces with no RDMA device: `plugged`, and the bond `spare`, whose active slave
/// reaches the bridge.
pub fn spare_interfaces() -> Undo {
    let arp_ignore = "/proc/sys/net/ipv4/conf/eth0/arp_ignore";
    let commands = [
        "link add spare type bond mode active-backup",
        "link add wired link eth0 type macvlan",
        "link add standby type dummy",
        "link set wired master spare",
        "link set standby master spare",
        "link set spare up",
        &format!("address add {SPARE}/24 dev spare"),
        "link add plugged up type dummy",
        &format!("address add {PLUGGED}/24 dev plugged"),
    ];
    BARE.change(
        format!(
            "modprobe bonding max_bonds=0 && modprobe dummy numdummies=0 && echo 1 >{arp_ignore} &&
            echo '{}' | ip -batch -",
            commands.join("\n")
        ),
        format!(
            "echo 0 >{arp_ignore}; cd /sys/class/infiniband
            for device in rxe5 rxe6; do [[ -e $device ]] && rdma link delete $device; done
            printf 'link delete %s\n' spare wired standby plugged | ip -force -batch -"
        ),
    )
}

fn pair_at(stack: &Stack, listener: &Listener, ip: IpAddr) -> (Connection, Connection) {
    let address = SocketAddr::new(ip, listener.local_address().port());
    let pair = both(
        || stack.connect_with(address, &options()).unwrap(),
        || listener.accept_timeout(TIMEOUT).unwrap(),
    );
    exchange(&pair);
    pair
}

fn unanswered_request(stack: &Stack, listener: &Listener, ip: IpAddr) -> (Id, Request) {
    let (channel, mut parameters) = (stack.event_channel(), Parameters::default());
    let (id, peer) = (channel.create_id().unwrap(), (ip, listener.local_address().port()));
    parameters.qpn = Some(ibcm::mad::Qpn(0xabcdef));
    id.resolve_address(peer, TIMEOUT).and_then(|()| channel.next_event()).unwrap();
    id.resolve_route(TIMEOUT).and_then(|()| channel.next_event()).unwrap();
    id.connect(&parameters).unwrap();
    (id, listener.next_request_timeout(TIMEOUT).unwrap())
}

fn await_route(stack: &Stack, ip: IpAddr) {
    let from_there = options().source(SocketAddr::new(ip, 0).into());
    eventually("the address can be used", || stack.route((ip, 9), &from_there).is_ok());
}

fn listen_on(stack: &Stack, ip: IpAddr) -> Listener {
    await_route(stack, ip);
    stack.listen_with((ip, 0), &options()).unwrap()
}

#[track_caller]
fn assert_fails<T>(outcome: ibcm::Result<T>, kind: ErrorKind) {
    let error = outcome.err().expect("it fails");
    assert_eq!(error.kind(), kind, "{error}");
}

fn a_wildcard_takes_a_new_device(stack: &Stack, wildcard: &Listener) {
    here(ADD_DEVICE);
    eventually("it is listed", || stack.device_names() == ["rxe0", "rxe5"]);
    // The client is on another host, because a connect of our own would claim the port in any case.
    let _client = rping::client((SPARE, wildcard.local_address().port()).into(), "-C 1");
    let connection = wildcard.accept_timeout(TIMEOUT).unwrap();
    assert_eq!(connection.domain().device().name(), "rxe5");
    assert_eq!(connection.recv_timeout(TIMEOUT).unwrap().unwrap().len(), 16);
}

fn addresses_come_and_go(stack: &Stack, wildcard: &Listener) {
    let ipv6 = "2001:db8:1::22".parse().unwrap();
    for (ip, flags) in [(on_spare(22), ""), (ipv6, "nodad")] {
        here(format!("ip address add {ip} dev spare {flags}"));
        let bound = listen_on(stack, ip);
        let pair = pair_at(stack, wildcard, ip);
        let _held = unanswered_request(stack, wildcard, ip);
        here(format!("ip address delete {ip}/{} dev spare", if ip.is_ipv4() { 32 } else { 128 }));
        assert_fails(bound.accept_timeout(TIMEOUT), ErrorKind::AddressChanged);
        assert_fails(pair.0.recv_timeout(TIMEOUT), ErrorKind::AddressChanged);
        assert_fails(pair.1.recv_timeout(TIMEOUT), ErrorKind::AddressChanged);
        assert_fails(wildcard.accept_timeout(Duration::ZERO), ErrorKind::TimedOut);
    }
    let source = || stack.route((on_spare(11), 9), &options()).map(|route| route.path().source);
    for (old, new) in [(SPARE, on_spare(23)), (on_spare(23), SPARE)] {
        here(format!("ip address delete {old}/24 dev spare; ip address add {new}/24 dev spare"));
        eventually("a route has the new address", || source().ok() == Some(new.into()));
    }
}

/// The link loses only its carrier, because `ip link set down` leaves rxe's QP1 in error for good.
fn a_port_goes_down_and_up(stack: &Stack) {
    here("rdma link add rxe6 type rxe netdev plugged");
    let bound = listen_on(stack, PLUGGED);
    here("ip link set plugged carrier off");
    // The kernel may take a second to announce a lost carrier.
    let route = || stack.route(bound.local_address(), &options());
    eventually("the port is down", || route().is_err_and(|it| it.kind() == ErrorKind::PortDown));
    assert_fails(stack.connect(bound.local_address()), ErrorKind::PortDown);
    here("ip link set plugged carrier on");
    await_route(stack, PLUGGED);
    pair_at(stack, &bound, PLUGGED);
}

fn the_bond_fails_over(stack: &Stack, bound: &Listener) {
    let (client, server) = pair_at(stack, bound, SPARE);
    here("ip link set spare type bond active_slave standby");
    assert_fails(bound.accept_timeout(TIMEOUT), ErrorKind::AddressChanged);
    // The kernel rebuilds the bond's GIDs. It has finished once a GID that was added later is
    // there.
    here(format!("ip address add {} dev spare", on_spare(24)));
    await_route(stack, on_spare(24));
    assert!(client.is_open() && server.is_open());
}

fn the_device_goes_and_returns(stack: &Stack, bound: Listener, pair: (Connection, Connection)) {
    let guid = || stack.ports()[1].status.as_ref().unwrap().node_guid;
    let (old_guid, address, channel) = (guid(), bound.local_address(), stack.event_channel());
    let (socket, id) = (Datagram::bind(stack, (SPARE, 0)).unwrap(), channel.create_id().unwrap());
    id.bind(address.with_port(0)).unwrap();

    let mut deletion = Command::new("rdma").args(["link", "delete", "rxe5"]).spawn().unwrap();
    let event = channel.next_event_timeout(TIMEOUT).unwrap().unwrap();
    assert!(matches!(event.kind, EventKind::DeviceRemoval), "{event:?}");
    for _ in 0..2 {
        assert_fails(bound.accept_timeout(TIMEOUT), ErrorKind::DeviceRemoved);
        assert_fails(pair.0.recv_timeout(TIMEOUT), ErrorKind::DeviceRemoved);
        assert_fails(pair.1.send(b"late"), ErrorKind::DeviceRemoved);
        assert_fails(socket.recv_from_timeout(&mut [0], TIMEOUT), ErrorKind::DeviceRemoved);
    }
    drop((bound, pair, socket));
    // The deletion waits until every context is closed, including the broker's.
    eventually("the deletion ends", || deletion.try_wait().unwrap().is_some());
    assert!(deletion.wait().unwrap().success());
    eventually("it is not listed", || stack.device_names() == ["rxe0"]);

    here(ADD_DEVICE);
    await_route(stack, SPARE);
    assert_eq!(guid(), old_guid);
    assert_fails(id.listen(1), ErrorKind::DeviceRemoved);
    pair_at(stack, &stack.listen_with(address, &options()).unwrap(), SPARE);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_stack_follows_devices_links_addresses_and_a_bond() {
    if !is_entered() {
        let peer = format!("{}/24 dev eth0", on_spare(11));
        let _peer =
            LINUX.change(format!("ip address add {peer}"), format!("ip address delete {peer}"));
        return alone_and_brokered(|wrapper| {
            let _spare = spare_interfaces();
            LINUX.run("ip neighbour flush to 198.51.100.0/24");
            BARE.start_test(wrapper).pass();
        });
    }
    // A resend that leaves just as its address is deleted puts rxe's QP1 into error for good.
    let stack = Stack::builder().early_resends(false).open().unwrap();
    let wildcard = stack.listen_with("[::]:0", &options()).unwrap();
    let steady = pair_at(&stack, &wildcard, BARE.v4);
    a_wildcard_takes_a_new_device(&stack, &wildcard);
    addresses_come_and_go(&stack, &wildcard);
    let bound = listen_on(&stack, SPARE);
    the_bond_fails_over(&stack, &bound);
    let pair = pair_at(&stack, &bound, SPARE);
    the_device_goes_and_returns(&stack, bound, pair);
    pair_at(&stack, &wildcard, SPARE);
    a_port_goes_down_and_up(&stack);
    exchange(&steady);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_c_program_follows_devices_links_addresses_and_a_bond() {
    alone_and_brokered(|wrapper| {
        let _spare = spare_interfaces();
        BARE.run(format!("IBCM_LOG=1 {wrapper} {}", walk_on_ours("changes")));
    });
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn connections_and_datagrams_pass_over_a_link_local_gid_at_index_0() {
    BARE.enter(|| {
        let stack = Stack::open().unwrap();
        let gids = stack.ports().remove(0).gids;
        assert!(gids[0].index == 0 && gids[0].gid.to_string().starts_with("fe80:"), "{gids:?}");
        for (any, ip) in [("0.0.0.0:0", BARE.v4), ("[::]:0", BARE.v6)] {
            let (client, server) = pair_at(&stack, &stack.listen(any).unwrap(), ip);
            for end in [client, server] {
                let route = end.qp_attributes().unwrap().address.unwrap().global.unwrap();
                let entry = gids.iter().find(|entry| entry.index == route.gid_index).unwrap();
                assert_eq!(entry.gid, ip.into());
            }
            let [from, to] = [any; 2].map(|any| Datagram::bind(&stack, any).unwrap());
            from.send_to(b"hello", (ip, to.local_address().port())).unwrap();
            assert_eq!(receive(&to).1.ip(), Some(ip));
        }
    });
}
