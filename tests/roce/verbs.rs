//! What `tests/verbs` expects of the soft device holds on Linux's rxe too.

use crate::harness::{BRIDGE, LINUX, shared};

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_scenes_for_any_device_pass_on_rxe() {
    let (program, tests) = (shared("verbs").display().to_string(), env!("CARGO_MANIFEST_DIR"));
    BRIDGE.run(format!("'{tests}/verbs/build' '{program}'"));
    assert!(LINUX.run(format!("'{program}' any")).matches(": ok\n").count() >= 18);
}
