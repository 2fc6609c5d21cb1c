//! Our own scenes, in `tests/verbs`.

use std::process::Command;

use crate::programs::Program;

#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn every_scene_passes() {
    let folder = tempfile::tempdir().unwrap();
    let (build, program) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/verbs/build"), folder.path().join("verbs"));
    assert!(Command::new(build).arg(&program).status().unwrap().success());
    let output = Program::start("soft", &format!("{} soft", program.display())).succeed();
    assert!(output.matches(": ok\n").count() >= 33, "{output}");
}
