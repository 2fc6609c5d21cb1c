//! `ibcmctl` on InfiniBand: paths, addresses, pings, and what each failure says.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::cases::harness::{Server, fails_with, gid, in_fabric, run, write_file};

const HOSTS: &str = "\u{feff}# Typed on another system\r\n\r\n10.0.0.2\tFE80::2:C900:0:21\r\n\
    10.0.0.3  fe80::2:c900:0:31 # the server\r\nH3 fe80::2:c900:0:31\r\n";

fn json(line: &str) -> Value {
    serde_json::from_str(&run(line)).unwrap()
}

in_fabric! {
    fn a_path_agrees_with_saquery_field_by_field_in_both_partitions() {
        for pkey in ["0xffff", "0x8001"] {
            let ends = format!("--sgid {} --dgid {}", gid(2), gid(3));
            let dump = run(&format!("on h2 saquery PathRecord {ends} --pkey {pkey}"));
            let fields = dump.lines().filter_map(|line| line.trim().split_once(".."));
            let fields: HashMap<_, _> = fields.map(|(name, value)| (name, value.trim_start_matches('.'))).collect();
            let number = |name: &str| match fields[name].strip_prefix("0x") {
                Some(digits) => u32::from_str_radix(digits, 16).unwrap(),
                None => fields[name].parse().unwrap(),
            };
            let expected = json!([{
                "dgid": fields["dgid"],
                "sgid": fields["sgid"],
                "dlid": number("dlid"),
                "slid": number("slid"),
                "pkey": fields["pkey"].to_lowercase(),
                "sl": number("sl"),
                "mtu": 128 << (number("mtu") & 0x3f),
                "rate": number("rate") & 0x3f,
                "packet_lifetime": number("pkt_life") & 0x3f,
                "hop_limit": number("hop_flow_raw") & 0xff,
                "flow_label": number("hop_flow_raw") >> 8 & 0xfffff,
                "traffic_class": number("tclass"),
                "qos_class": number("qos_class"),
                "reversible": number("num_path_revers") >> 7 == 1,
                "preference": number("preference"),
            }]);
            for all in ["", "--all"] {
                let line = format!("ibcmctl -d ibsim:h2 --json path {} --pkey {pkey} {all}", gid(3));
                assert_eq!(json(&line)["paths"], expected);
            }
        }
        let words = run(&format!("ibcmctl -d ibsim:h2 path {}", gid(3)));
        assert!(words.contains("2048 bytes") && words.contains("10 Gb/s"), "{words}");
    }

    fn each_failure_to_find_a_path_says_which() {
        let path = |from: u8, to: u8, more: &str| format!("ibcmctl -d ibsim:h{from} path {} {more}", gid(to));
        fails_with(&path(4, 3, "--pkey 0x8001"), "is not in partition 0x8001");
        fails_with(&path(2, 4, "--pkey 0x8001"), "no path");
        fails_with(&path(2, 9, ""), "no port");
        fails_with("ibcmctl -d ibsim:h2 path 10.0.0.3", "no GID is known for 10.0.0.3");
        fails_with("ibcmctl -d ibsim:h9 devices", "h9");
        write_file("hosts", "h2 fe80::2:c900:0:21\nh3 10.0.0.3\n");
        fails_with("ibcmctl -d ibsim:h2 --hosts hosts resolve h2", "line 2");
        write_file("hosts", "127.0.0.1 fe80::2:c900:0:21\nh4 fe80::2:c900:0:41\n10.0.0.4 fe80::2:c900:0:41\n");
        fails_with("ibcmctl -d ibsim:h2 --hosts hosts resolve 10.0.0.5", "no GID is known");
        fails_with("ibcmctl -d ibsim:h2 --hosts hosts --address 10.0.0.2/24%8001 path h4", "no path");
        run("stop-sm h1");
        fails_with(&path(2, 3, "-w 1"), "subnet manager");
    }

    fn resolve_names_the_resolver_that_answered() {
        write_file("hosts", HOSTS);
        for (host, resolver, to) in [("10.0.0.3", "hosts", 3), ("h3", "hosts", 3), ("10.0.0.2", "local", 2), ("127.0.0.5", "local", 2), ("gid:fe80::2:c900:0:41", "given", 4)] {
            let found = json(&format!("IBCM_HOSTS=hosts ibcmctl -d ibsim:h2 --json resolve {host}"));
            let expected = [resolver, &gid(to).to_string(), "0xffff", "ibsim:h2"].map(Value::from);
            assert_eq!(["resolver", "gid", "pkey", "device"].map(|key| found[key].clone()), expected, "{host}");
        }
    }

    fn ping_and_streams_pass_by_gid_and_by_hosts_file() {
        write_file("hosts", HOSTS);
        write_file("names", "h3 fe80::2:c900:0:31\n");
        write_file("peer", "h3 fe80::2:c900:0:31\n10.0.0.3 fe80::2:c900:0:31\n");
        let server = Server::start("-d ibsim:h3 ping --listen [gid:::]:7174");
        let ping = |words: &str| format!("ibcmctl -d ibsim:h2 ping {words} -c 3 -s 60000");
        run(&ping(&format!("[gid:{}]:7174", gid(3))));
        run(&ping(&format!("[gid:{}%0x8001]:7174", gid(3))));
        run(&ping("--hosts names h3:7174"));
        drop(server);

        let server = Server::start("-d ibsim:h3 --hosts hosts ping --listen 10.0.0.3:7174");
        run(&ping("--hosts hosts 10.0.0.3:7174"));
        run(&ping("--hosts hosts h3:7174"));
        run(&ping("--hosts peer --address 10.0.0.2/24 10.0.0.3:7174"));
        fails_with(&ping("--hosts peer h3:7174"), "--address");
        drop(server);

        run("head -c 5M /dev/urandom >original");
        run(&format!(
            "ibcmctl -d ibsim:h3 listen [gid:::]:9 2>&1 >copy </dev/null |
                {{ read -r && ibcmctl -d ibsim:h2 connect [gid:{}]:9 <original; }} && cmp original copy",
            gid(3)
        ));
    }

    fn ping_passes_with_30_percent_of_mads_lost() {
        let _server = Server::start("-d ibsim:h3 ping --listen [gid:::]:7174");
        run(r#"sim 'Error "h3"[1] 30'; sim 'Error "h1"[1] 30'"#);
        for _ in 0..5 {
            run(&format!("ibcmctl -d ibsim:h2 ping [gid:{}]:7174 -c 3 -w 60", gid(3)));
        }
        let stack = crate::cases::harness::open(2);
        ibcm_tests::eventually(|| {
            drop(stack.connect(ibcm::IbAddress::new(gid(3), 7174)));
            stack.counters().mads.resent > 0
        });
    }
}
