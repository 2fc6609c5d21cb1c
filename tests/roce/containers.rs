//! A program that has only a part of the host.

use crate::changes::{ADD_DEVICE, SPARE, spare_interfaces};
use crate::harness::{BARE, LINUX};
use crate::walk::walk_on_ours;

/// Runs a line in namespaces of its own.
fn confined(namespaces: &str, line: &str) -> (i32, String) {
    BARE.try_run(format!("unshare {namespaces} bash -e <<'END'\n{line}\nEND"))
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_program_uses_the_devices_that_it_can_open_and_is_told_what_it_lacks() {
    let _spare = spare_interfaces();
    BARE.run(ADD_DEVICE);

    let (status, output) = confined(
        "--mount",
        &format!(
            "mount -t tmpfs tmpfs /mnt; cp -a /dev/infiniband/u{{mad,verbs}}0 /mnt
            mount --bind /mnt /dev/infiniband
            {}; echo the other works; ibcmctl ping {SPARE}:9 -c 1",
            walk_on_ours("one_device_of_two")
        ),
    );
    assert!(status == 1 && output.contains("the other works"));
    assert!(output.contains("/dev/infiniband/umad1 does not exist"));

    let (status, output) = confined(
        "--net",
        &format!(
            "ip link add own up type dummy; ip address add 192.0.2.99/24 dev own
            ibcmctl ping {}:9 -c 1",
            LINUX.v4
        ),
    );
    assert!(status == 1 && output.contains("GID") && output.contains("192.0.2.99"));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn an_address_of_another_network_namespace_cannot_be_bound() {
    let (status, output) = confined("--net", &walk_on_ours("address_of_another_namespace"));
    assert_eq!(status, 0, "{output}");
}
