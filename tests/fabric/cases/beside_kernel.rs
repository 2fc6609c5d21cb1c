//! Our own class version on InfiniBand, and a port on which the kernel has an IPoIB interface.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use ibcm_tests::eventually;

use crate::cases::harness::{Server, fails_with, gid, in_fabric, run, try_run, write_file};

/// Makes a folder in which sysfs seems to have an interface on h3, in the default partition.
fn make_interface() {
    let link_address = |head: &str, gid: ibcm::Gid| {
        gid.0.iter().fold(head.to_owned(), |text, byte| format!("{text}:{byte:02x}")) + "\n"
    };
    run("mkdir -p net/ib0");
    write_file("net/ib0/address", &link_address("80:00:04:04", gid(3)));
    let broadcast = "ff12:401b:ffff::ffff:ffff".parse().unwrap();
    write_file("net/ib0/broadcast", &link_address("00:ff:ff:ff", broadcast));
}

/// Whether the SA has h3 in the broadcast group of a partition.
fn is_member(pkey: &str) -> bool {
    let group = format!("--mgid ff12:401b:{pkey}::ffff:ffff");
    run(&format!("on h1 saquery --smkey 1 MCMR {group}")).contains(&gid(3).to_string())
}

fn on(host: u8) -> String {
    format!("-d ibsim:h{host} --address 10.0.0.{host}/24,2001:db8::{host}/64,10.1.0.{host}/24%8001")
}

/// A server on h3, in a mount namespace where the folder `net` stands for the kernel's interfaces.
fn serve_with_made_up_interfaces() -> Server {
    let line = format!(
        "mount --bind $IB_FABRIC/net /sys/class/net && exec ibcmctl {} ping --listen [::]:7174 2>&1",
        on(3)
    );
    let mut unshare = Command::new("unshare");
    let child = unshare.args(["-rm", "sh", "-c", &line]).stdout(Stdio::piped()).spawn().unwrap();
    let (mut server, mut first) = (Server(child), String::new());
    BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut first).unwrap();
    assert!(first.starts_with("listening on"), "{first}");
    server
}

in_fabric! {
    fn ends_beside_the_kernel_still_speak_the_standard_version_to_the_sa() {
        let _server = Server::start(&format!("{} --beside-kernel ping --listen 0.0.0.0:7174", on(3)));
        run(&format!("ibcmctl {} --beside-kernel ping 10.0.0.3:7174 -c 1", on(2)));
    }

    fn where_the_kernel_does_ipoib_we_answer_no_arp_or_nd_and_stay_in_its_groups() {
        run("mkdir net");
        let server = serve_with_made_up_interfaces();
        let resolve = |address| format!("ibcmctl {} resolve {address}", on(2));
        run(&resolve("10.0.0.3"));
        make_interface();
        eventually(|| !try_run(&resolve("10.0.0.3")).0);
        fails_with(&resolve("2001:db8::3"), "does not answer on the link");
        assert_eq!(["ffff", "8001"].map(is_member), [true, true]);
        drop(server);
        assert_eq!(["ffff", "8001"].map(is_member), [true, false]);
    }
}
