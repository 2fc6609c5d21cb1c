//! InfiniBand adapters, imitated by the stand-in. They send port events, so the stack polls
//! nothing, and any recovery after a change is due to an event.

use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use ibcm::mad::port::PortState;
use ibcm::mad::{Lid, Path};
use ibcm::{Builder, Datagram, ErrorKind, IbAddress, Listener, Paths, Pkey, Stack};
use ibcm_tests::adapter::{Adapter, HFI1, MLX4, MLX5_VF, Profile};
use ibcm_tests::opened_files::OpenedFiles;
use ibcm_tests::{TIMEOUT, both, connect, eventually, options, receive};

use crate::cases::harness::{Sent, Server, gid, in_fabric, run, write_file};

const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);
const RESTART_SM: &str = "stop-sm h1; start-sm h1; await-sm h1";

fn builder(host: u8, adapter: &Adapter) -> Builder {
    adapter.play(Stack::builder().devices(format!("ibsim:h{host}").parse().unwrap()))
}

fn open(host: u8, profile: Profile) -> Stack {
    let address = format!("10.0.0.{host}/24%ffff").parse().unwrap();
    builder(host, &Adapter::new(profile)).address(address).open().unwrap()
}

fn socket(stack: &Stack) -> Datagram {
    Datagram::bind_with(stack, "[gid:::]:0", &options()).unwrap()
}

/// Connects, and passes a message.
fn talk(stack: &Stack, listener: &Listener) {
    let (client, server) = connect(stack, listener, &options());
    client.send(b"hello").unwrap();
    assert_eq!(server.recv_timeout(TIMEOUT).unwrap().unwrap(), b"hello");
}

/// Sends the message to the group until the other socket has received it.
fn reach_by_group(from: &Datagram, to: &Datagram, message: &[u8]) {
    eventually(|| {
        from.send_to(message, (GROUP, 0)).unwrap();
        let mut bytes = [0; 64];
        let received = to.recv_from_timeout(&mut bytes, Duration::from_millis(50));
        received.is_ok_and(|(length, _)| bytes[..length] == *message)
    });
}

in_fabric! {
    fn a_virtual_function_finds_paths_joins_and_connects_with_a_grh() {
        let [near, far] = [2, 3].map(|host| open(host, MLX5_VF));
        talk(&near, &far.listen(IbAddress::new(gid(3), 7)).unwrap());
        talk(&near, &far.listen("10.0.0.3:8").unwrap());
        let [from, to] = [&near, &far].map(socket);
        to.join(GROUP).unwrap();
        reach_by_group(&from, &to, b"to the group");
        to.send_to(b"question", from.reachable_address()).unwrap();
        from.send_to(b"answer", receive(&from).1).unwrap();
        eventually(|| receive(&to).0 == b"answer");
    }

    fn a_query_that_our_own_port_refuses_is_not_blamed_on_the_subnet_manager() {
        let stack = open(2, Profile { shows_grh_flag: false, ..MLX5_VF });
        let error = stack.route(IbAddress::new(gid(3), 7), &options().timeout(Duration::from_secs(1))).unwrap_err();
        assert!(error.to_string().contains("port refuses to send"), "{error}");
    }

    fn connects_requests_and_idle_members_open_no_file_of_sysfs() {
        let adapters = [MLX5_VF; 2].map(Adapter::new);
        let [near, far] = [2, 3].map(|host| builder(host, &adapters[usize::from(host) - 2]).open().unwrap());
        let (listener, member) = (far.listen("[gid:::]:7").unwrap(), socket(&near));
        let address = listener.addresses()[0];
        let connect = || both(|| near.connect_with(address, &options()).unwrap(), || listener.accept().unwrap());
        member.join(GROUP).unwrap();
        connect();
        let opened = OpenedFiles::under(&adapters.each_ref().map(Adapter::sysfs));
        (1..1000).for_each(|_| drop(connect()));
        // Longer than any interval at which a port with no events is polled.
        thread::sleep(Duration::from_secs(11));
        assert_eq!(opened.take(), [""; 0]);
        near.ports();
        assert!(opened.take().contains(&"sm_lid".into()));
    }

    fn after_the_sm_restarts_its_event_alone_brings_groups_and_arp_back() {
        let (near, sent) = Sent::by(builder(2, &Adapter::new(MLX4)).address("10.0.0.2/24".parse().unwrap()));
        let far = open(3, HFI1);
        let [from, to] = [&near, &far].map(socket);
        let [group, _] = [&from, &to].map(|socket| socket.join(GROUP).unwrap().gid);
        run(RESTART_SM);
        // One group at a time, as ibsim cuts a table off after three records.
        for mgid in [&group.to_string(), "ff12:401b:ffff::ffff:ffff"] {
            let members = || run(&format!("on h1 saquery --smkey 1 MCMR --mgid {mgid}"));
            eventually(|| [2, 3].iter().all(|&host| members().contains(&gid(host).to_string())));
        }
        reach_by_group(&from, &to, b"again");
        talk(&near, &far.listen("10.0.0.3:7").unwrap());
        // Polling a port with no events would query the SA for the port's own membership, so there
        // must be no such query.
        let names_the_port = |bytes: &[u8]| bytes[3] == 1 && bytes[72..88] == gid(2).0;
        assert!(!sent.of(3, 0x38).iter().any(|mad| names_the_port(&mad.bytes)));
    }

    fn after_the_p_keys_are_reordered_sockets_groups_arp_and_new_connections_work() {
        let [near, far] = [2, 3].map(|host| open(host, MLX4));
        let ([from, to], listener) = ([&near, &far].map(socket), far.listen(IbAddress::new(gid(3), 7)).unwrap());
        to.join(GROUP).unwrap();
        reach_by_group(&from, &to, b"before");
        talk(&near, &listener);

        // Each host gets another partition at the default one's index, so a stale index reaches nobody.
        write_file("partitions.conf", "Default=0x7fff, ipoib : ALL=full;
            Two=0x0012, indx0 : 0x0002c90000000021=full; Three=0x0013, indx0 : 0x0002c90000000031=full;");
        run("kill -HUP $(<sm-h1/pid)");
        eventually(|| [&near, &far].map(|stack| stack.ports()[0].pkeys[0]) == [Pkey(0x8012), Pkey(0x8013)]);
        reach_by_group(&from, &to, b"after");
        talk(&near, &listener);
        talk(&near, &far.listen("10.0.0.3:8").unwrap());
    }

    fn a_socket_whose_partition_is_taken_away_ends() {
        let stack = open(2, MLX4);
        let socket = Datagram::bind_with(&stack, "[gid:::]:0", &options().pkey(Pkey(0x8001))).unwrap();
        write_file("partitions.conf", "Default=0x7fff, ipoib : ALL=full;");
        run("kill -HUP $(<sm-h1/pid)");
        assert_eq!(socket.recv_from_timeout(&mut [], TIMEOUT).unwrap_err().kind(), ErrorKind::NotInPartition);
    }

    fn a_port_that_joins_its_partition_only_after_the_stack_opened_answers_arp() {
        run(r#"sim 'Unlink "h3"'"#);
        let on = |host: u8| builder(host, &Adapter::new(MLX4)).address(format!("10.7.0.{host}/24%8007").parse().unwrap());
        let [near, far] = [2, 3].map(|host| on(host).open().unwrap());
        let listener = far.listen("0.0.0.0:7").unwrap();
        write_file("partitions.conf", "Default=0x7fff, ipoib : ALL=full; Late=0x0007, ipoib : ALL=full;");
        run(r#"sim 'ReLink "h3"'; kill -HUP $(<sm-h1/pid)"#);
        eventually(|| far.ports()[0].status.unwrap().state == PortState::Active);
        eventually(|| near.route("10.7.0.3:7", &options()).is_ok());
        talk(&near, &listener);
    }

    fn a_datagram_may_be_as_long_as_the_ports_mtu_and_no_longer() {
        let socket = socket(&open(2, MLX4));
        assert_eq!(socket.mtu(), 2048);
    }

    fn a_request_from_another_lid_of_our_own_port_is_ours() {
        run("stop-sm h1; start-sm h1 --lmc 2 --reassign_lids; await-sm h1");
        let stack = open(3, MLX4);
        eventually(|| stack.ports()[0].status.is_some_and(|it| it.lid_mask_bits == 2 && it.state == PortState::Active));
        let listener = stack.listen(IbAddress::new(gid(3), 7)).unwrap();
        let mut route = stack.route(listener.local_address(), &options()).unwrap();
        let base = stack.ports()[0].status.unwrap().lid.0;
        let path = Path { source_lid: Lid(base + 1), destination_lid: Lid(base + 2), ..route.path() };
        route.set_paths(path, None).unwrap();
        let (client, server) = both(|| route.connect().inspect_err(|_| stack.shut_down()), || listener.accept());
        client.unwrap();
        assert_eq!(server.unwrap().path().destination_lid, path.source_lid);
    }

    fn an_alternate_to_another_subnet_takes_the_lids_that_its_request_came_by() {
        let (near, listener) = (open(2, MLX5_VF), open(3, MLX5_VF).listen("[gid:::]:7").unwrap());
        let mut route = near.route(listener.addresses()[0], &options()).unwrap();
        let primary = route.path();
        route.set_paths(primary, Some(Paths::from(Path { hop_limit: 2, ..primary }))).unwrap();
        let (_client, server) = both(|| route.connect().unwrap(), || listener.accept().unwrap());
        let alternate = server.alternate_path().unwrap();
        assert_eq!([alternate.source_lid, alternate.destination_lid], [Lid(3), Lid(2)]);
    }

    fn the_selftest_passes_alone_and_against_a_second_host() {
        let _server = Server::start("-d ibsim:h3 selftest --listen [gid:::]:7479");
        for peer in [String::new(), format!("[gid:{}]:7479", gid(3))] {
            let report = run(&format!("ibcmctl -d ibsim:h2 selftest {peer}"));
            assert!(report.contains("InfiniBand, MTU 2048") && report.contains("8 passed, 0 skipped"), "{report}");
        }
    }
}
