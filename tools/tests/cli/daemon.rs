//! What `ibcmd` does with wrong input. Serving needs hardware, so the lab tests that.

use std::net::TcpListener;
use std::process::Command;

use crate::running::Outcome;

/// Runs `ibcmd` in a folder of its own, on a device that no host has.
fn ibcmd(words: &str, variables: &[(&str, &str)]) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_ibcmd"));
    command.args(words.split_whitespace()).current_dir(&folder).env_clear();
    command.env("IBCM_SOCKET", folder.path().join("ibcmd.sock")).env("IBCM_DEVICE", "nothing9");
    command.envs(variables.iter().copied()).output().unwrap().into()
}

#[test]
fn wrong_usage_exits_with_2_and_says_why() {
    for (words, why) in [
        ("--device soft", "belongs to one process"),
        ("--device soft:127.0.0.2", "belongs to one process"),
        ("--device ibsim:h2", "belongs to one process"),
        ("--group nobody-has-this", "no such group"),
        ("--group 4294967295", "no such group"),
        ("--metrics 9471", "--metrics"),
        ("--address 10.0.0.1/99", "--address"),
    ] {
        let outcome = ibcmd(words, &[]);
        assert_eq!(outcome.status, Some(2), "{words}");
        assert!(outcome.stderr.contains(why), "{}", outcome.stderr);
    }
}

#[test]
fn a_wrong_variable_is_one_line_that_names_the_fault() {
    for (name, value, why) in [
        ("IBCM_DEVICE", "soft", "IBCM_DEVICE: ibcmd serves only hardware"),
        ("IBCM_ADDRESS", "10.0.0.1/24,x", "IBCM_ADDRESS"),
        ("IBCM_BESIDE_KERNEL", "perhaps", "IBCM_BESIDE_KERNEL"),
        ("IBCM_HOSTS", "no-such-file", "no-such-file"),
        ("IBCM_CAPTURE", "no/such/file", "cannot write the capture"),
    ] {
        ibcmd("", &[(name, value)]).fails_with(why);
    }
}

#[test]
fn flags_win_over_variables_and_a_missing_device_is_named() {
    let wrong = [("IBCM_DEVICE", "soft"), ("IBCM_ADDRESS", "x")];
    ibcmd("--device nothing8 --address 10.0.0.1/24 --group root", &wrong).fails_with("nothing8");
}

#[test]
fn a_taken_address_for_metrics_stops_it() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let words = format!("--metrics {}", holder.local_addr().unwrap());
    ibcmd(&words, &[]).fails_with("cannot offer metrics at 127.0.0.1");
}
