//! A datagram, its reply, and a multicast: `cargo run --example datagrams`.

use std::net::Ipv4Addr;

use ibcm::{Datagram, Result, Stack};

const GROUP: Ipv4Addr = Ipv4Addr::new(239, 74, 71, 1);

fn main() -> Result<()> {
    let server = Datagram::bind(&Stack::on("soft")?, "0.0.0.0:7471")?;
    let client = Datagram::bind(&Stack::on("soft")?, "0.0.0.0:0")?;
    let mut bytes = vec![0; server.mtu()];

    client.send_to(b"hello", server.reachable_address())?;
    let (length, sender) = server.recv_from(&mut bytes)?;
    server.send_to(&bytes[..length], &sender)?;

    client.join(GROUP)?;
    server.send_to(b"to all", (GROUP, 0))?;
    for _ in 0..2 {
        let (length, sender) = client.recv_from(&mut bytes)?;
        println!("{sender}: {}", bytes[..length].escape_ascii());
    }
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
