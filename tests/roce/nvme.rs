//! The kernel's NVMe over Fabrics, as target and as host.

use std::net::SocketAddr;

use ibcm::Stack;
use ibcm_tests::{TIMEOUT, options};

use crate::harness::{BARE, Device, LINUX, RXE, SOFT, fresh_port};

const NVMET: &str = "/sys/kernel/config/nvmet";
/// With the discovery subsystem's own entry, these fill more than one page of the log.
const SUBSYSTEMS: &str = "one two three four five";

/// Serves the subsystems on the Linux guest until the first result is dropped.
pub fn target(port: u16) -> (impl Drop, SocketAddr) {
    let (folder, ip) = (format!("{NVMET}/ports/1"), LINUX.v4);
    let start = format!(
        "set -e; modprobe nvmet-rdma; [[ -d {NVMET} ]] || mount -t configfs none /sys/kernel/config
        mkdir {folder}; cd {folder}
        echo rdma >addr_trtype; echo ipv4 >addr_adrfam; echo {ip} >addr_traddr; echo {port} >addr_trsvcid
        all=$(printf '{NVMET}/subsystems/%s ' {SUBSYSTEMS}); mkdir $all
        for each in $all; do echo 1 >$each/attr_allow_any_host; done; ln -s $all subsystems/"
    );
    let stop = format!("rm {folder}/subsystems/* && rmdir {folder} {NVMET}/subsystems/*");
    (LINUX.change(start, stop), (ip, port).into())
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn nvme_discover_lists_the_kernels_subsystems() {
    let _target = target(4420);
    for Device { node, name, .. } in [RXE, SOFT] {
        let log = node.run(format!("IBCM_DEVICE={name} nvme-discover {}", LINUX.v4));
        assert!(log.starts_with("Discovery log: 6 records, generation "));
        for subsystem in SUBSYSTEMS.split(' ') {
            let entry = format!(
                "trtype:  rdma\nadrfam:  ipv4\nsubtype: nvme subsystem\ntreq:    not specified\n\
                 portid:  1\ntrsvcid: 4420\nsubnqn:  {subsystem}\ntraddr:  192.0.2.11\n"
            );
            assert!(log.contains(&entry), "{subsystem} is missing");
        }
        // The five keys are for Connect, the header, two pages of entries, and the header again.
        assert!(log.ends_with("The target invalidated 5 of 5 keys\n"));
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn an_oversized_admin_queue_is_refused_with_nvmes_status() {
    let (_target, address) = target(fresh_port());
    for Device { node, name, .. } in [RXE, SOFT] {
        let (status, said) =
            node.try_run(format!("nvme-discover --device {name} --queue-size 33 {address}"));
        assert_eq!(status, 1);
        assert!(said.ends_with("NVMe status 4 (invalid host send queue size)\n"));
    }
}

fn refuse_the_kernels_host(device: Device, status: u8, logged: &str) {
    let listener = Stack::on(device.name).unwrap().listen_with((device.ip, 0), &options()).unwrap();
    let (ip, port) = (device.ip, listener.local_address().port());
    let host = LINUX.start(format!(
        "modprobe nvme-rdma; dmesg -C; nqn=nqn.2014-08.org.nvmexpress.discovery
        echo transport=rdma,traddr={ip},trsvcid={port},nqn=$nqn >/dev/nvme-fabrics || dmesg"
    ));
    let request = listener.next_request_timeout(TIMEOUT).unwrap();
    // Format 0, queue 0, 32 receives, and 32 sends counted from 0.
    assert_eq!(request.private_data()[..8], [0, 0, 0, 0, 32, 0, 31, 0]);
    request.reject(&[0, 0, status, 0]).unwrap();
    assert!(host.succeed().contains(&format!("nvme status {status} ({logged})")));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_kernels_host_logs_the_status_that_rxe_refuses_with() {
    BARE.enter(|| refuse_the_kernels_host(RXE, 3, "invalid queue ID"));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_kernels_host_logs_the_status_that_the_soft_device_refuses_with() {
    refuse_the_kernels_host(SOFT, 7, "invalid IRD");
}
