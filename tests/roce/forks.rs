//! `fork` on rxe, alone and through the broker.

use std::env;

use ibcm::{ErrorKind, Stack};
use ibcm_tests::forking;

use crate::harness::{BARE, alone_and_brokered, is_entered};
use crate::walk::walk_on_ours;

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_rust_child_loses_what_it_inherits_and_starts_anew() {
    if !is_entered() {
        return alone_and_brokered(|wrapper| BARE.start_test(wrapper).pass());
    }
    let open = || Stack::open().unwrap();
    forking::children_inherit_nothing(open, 2, || {
        if env::var_os("IBCM_SOCKET").is_some() {
            return forking::use_anew(&open());
        }
        let error = open().listen((BARE.v4, 0)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceBusy);
        assert!(error.to_string().contains("through ibcmd"), "{error}");
    });
    forking::a_daemon_takes_over(open);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_c_child_loses_what_it_inherits_and_starts_anew() {
    alone_and_brokered(|wrapper| {
        // `cat` waits for the daemon.
        let output = BARE.run(format!("IBCM_LOG=1 {wrapper} {} | cat", walk_on_ours("forks")));
        assert!(output.contains("inherited through fork") && output.contains("the daemon serves"));
        assert_eq!(output.contains("share the port through ibcmd"), wrapper.is_empty());
    });
}
