//! Unprivileged processes share bare1's port through ibcmd.

mod deaths;
mod rights;
mod sharing;

use std::net::SocketAddr;

use crate::harness::{BARE, Broker, Job, LINUX, Process, fresh_port};
use crate::{idler, rping};

fn fresh_address() -> SocketAddr {
    SocketAddr::new(BARE.v4, fresh_port())
}

#[track_caller]
fn assert_pings(client: Process) {
    assert!(client.job.succeed().contains("3 pings transmitted, 3 received and verified"));
}

#[track_caller]
fn assert_fails(job: Job, cause: &str) {
    let (status, output) = job.finish();
    assert!(status == 1 && output.contains(cause), "status {status}, and no {cause:?}: {output}");
}

/// A client that has pinged stock rping and stays connected, and that server.
fn ping_linux(broker: &Broker, uid: u32) -> (Process, Job) {
    let (server, address) = rping::server(LINUX.v4, 64);
    let mut client = broker.ibcmctl_as(uid, idler::after_one_ping(address));
    client.job.wait_for("seq=0");
    (client, server)
}
