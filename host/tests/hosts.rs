//! Properties of hosts files.

use std::net::IpAddr;

use ibcm_host::addr::Hosts;
use ibcm_mad::Gid;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;

const PIECES: &[&str] =
    &["h3", "10.0.0.3", "fe80::3", "::", "#", " ", "\t", "\n", "\r", "\u{feff}", "\x1b[2J", "é"];

proptest! {
    #[test]
    fn any_text_is_read_or_refused_in_printable_words_at_one_of_its_lines(
        pieces in vec(select(PIECES), 0..30),
    ) {
        let text = pieces.concat();
        if let Err((line, fault)) = Hosts::parse(&text) {
            prop_assert!((1..=text.split(['\n', '\r']).count()).contains(&line));
            prop_assert!(!fault.contains(char::is_control));
        }
    }

    #[test]
    fn every_listed_address_is_found_however_the_lines_are_laid_out(
        ports in btree_map(any::<IpAddr>().prop_map(|ip| ip.to_canonical()), any::<u16>(), 0..20),
        gap in select(&[" ", "\t", " \t "][..]),
        ending in select(&["\n", "\r\n", "\r", " # rack 7\n\n"][..]),
    ) {
        let gid = |port: u16| format!("fe80::{port:x}");
        let lines = ports.iter().map(|(ip, &port)| format!("{gap}{ip}{gap}{}{ending}", gid(port)));
        let hosts = Hosts::parse(&lines.collect::<String>()).unwrap();
        for (ip, port) in ports {
            prop_assert_eq!(hosts.gid_of(ip), gid(port).parse::<Gid>().ok());
        }
    }
}
