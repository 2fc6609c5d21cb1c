//! Wraps an Ethernet frame that holds IPv4 in each kind of tunnel, for tests of the capture reader.

use etherparse::{IpHeaders, IpNumber, PacketBuilder, PacketBuilderStep};

/// Gives the outer frame for an inner one.
pub type Wrap = fn(&[u8]) -> Vec<u8>;

/// Each tunnel's protocol name in Wireshark, and the function that wraps a frame in it.
pub const TUNNELS: [(&str, Wrap); 10] = [
    ("vxlan", |frame| in_udp(4789, &[8, 0, 0, 0, 0, 0, 7, 0], frame)),
    ("geneve", |frame| in_udp(6081, &[1, 0, 0x65, 0x58, 0, 0, 7, 0, 0xff, 1, 0, 0], frame)),
    ("gre", |frame| in_ip(47, &[0x20, 0, 0x65, 0x58, 0, 0, 0, 7], frame)),
    ("erspan", |frame| in_ip(47, &[0, 0, 0x88, 0xbe], frame)),
    ("erspan", |frame| {
        in_ip(47, &[0x10, 0, 0x88, 0xbe, 0, 0, 0, 1, 0x10, 0, 0, 1, 0, 0, 0, 0], frame)
    }),
    ("erspan", |frame| in_ip(47, &erspan_3(0, &[]), frame)),
    ("erspan", |frame| in_ip(47, &erspan_3(1, &[0x0c, 0, 0, 0, 0, 0, 0, 0]), frame)),
    ("gre", |frame| in_ip(47, &[0, 0, 8, 0], &frame[14..])),
    ("geneve", |frame| in_udp(6081, &[0, 0, 8, 0, 0, 0, 7, 0], &frame[14..])),
    ("ip:ip", |frame| in_ip(4, &[], &frame[14..])),
];

fn erspan_3(last: u8, subheader: &[u8]) -> Vec<u8> {
    [&[0x10, 0, 0x22, 0xeb, 0, 0, 0, 1][..], &[0x20, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, last], subheader]
        .concat()
}

fn outer() -> PacketBuilderStep<IpHeaders> {
    PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([198, 51, 100, 1], [198, 51, 100, 2], 64)
}

fn in_udp(port: u16, header: &[u8], inner: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    outer().udp(50000, port).write(&mut frame, &[header, inner].concat()).unwrap();
    frame
}

fn in_ip(protocol: u8, header: &[u8], inner: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    outer().write(&mut frame, IpNumber(protocol), &[header, inner].concat()).unwrap();
    frame
}
