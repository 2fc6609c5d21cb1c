//! ARP and neighbour discovery over IPoIB, with nothing but an address given.

use std::net::Ipv4Addr;

use ibcm::{Datagram, PortSpace};
use ibcm_tests::{eventually, options};

use crate::cases::harness::{Server, builder, fails_with, gid, in_fabric, open, run};

in_fabric! {
    fn an_address_is_all_that_a_ping_needs_by_ipv4_and_ipv6() {
        let on = |host: u8| format!("-d ibsim:h{host} --address 10.0.0.{host}/24,2001:db8::{host}/64,10.1.0.{host}/24%8001");
        let server = Server::start(&format!("{} ping --listen [::]:7174", on(3)));
        for (address, resolver, pkey) in [("10.0.0.3", "arp", "0xffff"), ("[2001:db8::3]", "nd", "0xffff"), ("10.1.0.3", "arp", "0x8001")] {
            run(&format!("ibcmctl {} ping {address}:7174 -c 3", on(2)));
            let found: serde_json::Value = serde_json::from_str(&run(&format!("ibcmctl {} --json resolve {address}", on(2)))).unwrap();
            assert_eq!([&found["resolver"], &found["gid"], &found["pkey"]], [resolver, &gid(3).to_string(), pkey]);
        }
        for absent in ["10.0.0.9", "2001:db8::9"] {
            fails_with(&format!("ibcmctl {} resolve {absent}", on(2)), "does not answer on the link");
        }
        drop(server);
        assert!(!run("on h1 saquery --smkey 1 -m").contains("fe80::2:c900"));

        let _server = Server::start(&format!("{} ping --ud --listen 0.0.0.0:7174", on(3)));
        run(&format!("ibcmctl {} ping --ud 10.0.0.3:7174 -c 3", on(2)));
    }

    fn malformed_frames_are_counted_and_answers_go_on() {
        let [asker, target] = [2, 3].map(|host| builder(host).address(format!("10.0.0.{host}/24").parse().unwrap()).open().unwrap());
        let stranger = Datagram::bind_with(&open(4), "[gid:::]:0", &options().port_space(PortSpace::IpOverIb)).unwrap();
        eventually(|| {
            stranger.send_to(&[0x08, 0x06, 0, 0, 0, 32], (Ipv4Addr::BROADCAST, 0)).unwrap();
            target.counters().malformed_frames > 0
        });
        assert_eq!(asker.resolve("10.0.0.3:0", &options()).unwrap().destination, gid(3));
    }
}
