//! `run`, as far as it goes without taking a port.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::{TempDir, tempdir};

use crate::running::{Outcome, ibcmctl};

/// Any library will do, as these programs make no call on it.
fn library() -> PathBuf {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let line = maps.lines().find(|line| line.contains("/libgcc_s.so")).unwrap();
    line[line.find('/').unwrap()..].into()
}

fn run_in(folder: &TempDir, words: &str) -> Command {
    let mut command = ibcmctl(words);
    command.env_remove("IBCM_DEVICE").env_remove("LD_PRELOAD").env("IBCM_LIBRARY", library());
    command.env("TMPDIR", folder.path()).env("IBCM_SOCKET", "no.sock").current_dir(folder);
    command
}

fn outcome(command: &mut Command) -> Outcome {
    command.output().unwrap().into()
}

#[test]
fn a_device_that_cannot_serve_is_refused_with_the_reason() {
    let folder = tempdir().unwrap();
    outcome(&mut run_in(&folder, "run -d ibsim:h2 --alone true")).fails_with("has no ibv_context");
    outcome(&mut run_in(&folder, "run -d soft:203.0.113.9 true"))
        .fails_with("not an address of this host");
}

/// `cargo install` installs `ibcmctl` with no libraries beside it.
#[test]
fn a_lone_ibcmctl_has_both_libraries_and_gives_libibverbs_only_to_a_soft_device() {
    let folder = tempdir().unwrap();
    let preloaded = |words: &str| {
        // The shell makes the copy. If this process wrote it, running it could fail with ETXTBSY.
        let line = format!("cp -u \"$0\" . && ./ibcmctl {words} -- sh -c 'cat /proc/self/maps'");
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &line, env!("CARGO_BIN_EXE_ibcmctl")])
            .current_dir(&folder)
            .env("TMPDIR", folder.path());
        let maps = outcome(shell.env_remove("IBCM_LIBRARY").env_remove("IBCM_DEVICE")).success();
        ["/librdmacm-", "/libibverbs-"].map(|name| maps.contains(name))
    };
    // This library is not from the same build, so `ibcmctl` must ignore it.
    fs::copy(library(), folder.path().join("librdmacm.so")).unwrap();
    assert_eq!(preloaded("-d soft run"), [true, true]);
    assert_eq!(preloaded("run --alone"), [true, false]);
    assert_eq!(preloaded("-d soft run -- ./ibcmctl -d rxe0 run --alone"), [true, false]);
}

#[test]
fn the_program_does_not_start_without_its_device_and_nothing_is_left() {
    let folder = tempdir().unwrap();
    let refused = outcome(&mut run_in(&folder, "run -d nonesuch echo started"));
    refused.fails_with("RDMA device");
    assert_eq!(refused.stdout, "");
    let home = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    assert_eq!(fs::read_dir(home).unwrap().count(), 0);
}

#[test]
fn the_status_is_the_programs_or_a_shells() {
    let folder = tempdir().unwrap();
    let status =
        |words: &[&str]| run_in(&folder, "run --alone").args(words).output().unwrap().status;
    assert_eq!(status(&["sh", "-c", "exit 42"]).code(), Some(42));
    assert_eq!(status(&["sh", "-c", "kill $$"]).signal(), Some(libc::SIGTERM));
    assert_eq!(status(&["./nowhere"]).code(), Some(127));
    assert_eq!(status(&["/"]).code(), Some(126));
    assert_eq!(status(&[]).code(), Some(2));
}

#[test]
fn the_program_ignores_sigpipe_only_if_the_caller_did() {
    let folder = tempdir().unwrap();
    let status = |trap: &str| {
        let line = format!("{trap} exec \"$0\" run --alone sh -c 'kill -PIPE $$'");
        let mut outer = run_in(&folder, "run --alone sh -c");
        outer.args([&line, env!("CARGO_BIN_EXE_ibcmctl")]).output().unwrap().status
    };
    assert_eq!(status("").signal(), Some(libc::SIGPIPE));
    assert!(status("trap '' PIPE;").success());
}

#[test]
fn flags_before_the_program_become_variables_and_those_after_it_are_its_own() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("hosts"), "node fe80::1\n").unwrap();
    let flags = "-d mlx5_0:2 --socket s --hosts hosts --capture c --beside-kernel --roce-v1 -v \
                 --address 10.0.0.2/24%0x8001 --address 2001:db8::2/64";
    let variables = outcome(&mut run_in(&folder, &format!("run --alone {flags} -- env"))).success();
    let here = folder.path().canonicalize().unwrap().display().to_string();
    for expected in [
        "IBCM_DEVICE=mlx5_0:2",
        &format!("IBCM_SOCKET={here}/s"),
        &format!("IBCM_HOSTS={here}/hosts"),
        &format!("IBCM_CAPTURE={here}/c"),
        "IBCM_BESIDE_KERNEL=1",
        "IBCM_ROCE_V1=1",
        "IBCM_LOG=debug",
        "IBCM_ADDRESS=10.0.0.2/24%0x8001,2001:db8::2/64",
    ] {
        assert!(variables.lines().any(|line| line == expected), "no {expected}");
    }
    let echoed = outcome(&mut run_in(&folder, "run --alone echo -v -d soft -- --help"));
    assert_eq!(echoed.success(), "-v -d soft -- --help\n");
}

#[test]
fn the_library_is_loaded_from_any_path_beside_the_users_own() {
    let folder = tempdir().unwrap();
    let awkward = folder.path().join("a b:$LIB.so");
    fs::copy(library(), &awkward).unwrap();
    let mut command = run_in(&folder, "run --alone sh -c");
    command.arg("echo $LD_PRELOAD; cat /proc/self/maps");
    let output = outcome(command.env("IBCM_LIBRARY", &awkward).env("LD_PRELOAD", "libm.so.6"));
    assert_eq!(output.stderr, "");
    assert!(output.stdout.starts_with("libm.so.6:/") && output.stdout.contains("/a b:$LIB.so"));
}

#[test]
fn a_library_that_is_missing_or_is_none_is_an_error() {
    let folder = tempdir().unwrap();
    let with = |file: &Path| outcome(run_in(&folder, "run --alone true").env("IBCM_LIBRARY", file));
    with("absent.so".as_ref()).fails_with("cannot read");
    with("/dev/null".as_ref()).fails_with("not a shared library");
}
