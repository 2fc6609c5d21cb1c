//! `selftest`.

use ibcm::Stack;

use crate::running::{Running, ibcmctl, run};

#[test]
fn it_passes_alone_and_against_a_second_host_which_then_ends() {
    let report = run("selftest").success();
    assert!(
        report.ends_with("8 passed, 0 skipped, 0 failed.\n") && !report.contains("127."),
        "{report}"
    );

    let (server, address) = Running::listening(&mut ibcmctl("selftest --listen 0.0.0.0:0"));
    let report = run(&format!("selftest {address} --json")).json();
    let results = report["checks"].as_array().unwrap().iter().map(|check| &check["result"]);
    assert_eq!(results.collect::<Vec<_>>(), ["passed"; 8], "{report}");
    server.finish().success();
}

#[test]
fn a_peer_that_is_absent_or_something_else_is_a_failed_check() {
    let stack = Stack::on("soft").unwrap();
    let listener = stack.listen("0.0.0.0:0").unwrap();
    let address = listener.addresses()[0];
    let other = Running::start(&mut ibcmctl(&format!("selftest {address}")));
    let _connection = listener.accept().unwrap();
    let closed = run(&format!("selftest {}", address.with_port(1)));
    for (outcome, words) in
        [(other.finish(), "is no `selftest --listen`"), (closed, "check the port")]
    {
        assert_eq!(outcome.status, Some(1));
        assert!(
            outcome.stdout.contains(words) && outcome.stdout.ends_with("1 failed.\n"),
            "{}",
            outcome.stdout
        );
    }
}
