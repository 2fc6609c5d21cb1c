//! The manual's links lead somewhere, and its commands work.
//!
//! The label of a block says how it is checked: `rust` by `tests/src/manual.rs`, `sh lab` by
//! `tests/roce/manual.rs`, and `sh`, `sh rdma-core` and `sh not-run` here.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};

use ibcm_test_kit::manual::{blocks, pages, root};

const PROGRAMS: [&str; 2] = [env!("CARGO_BIN_EXE_ibcmctl"), env!("CARGO_BIN_EXE_ibcmd")];

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let (pages, mut broken) = (pages(), Vec::new());
    for page in &pages {
        for link in page.links.iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let path =
                if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            let has_anchor = |path| {
                pages.iter().any(|it| it.path == path && it.anchors.iter().any(|it| it == anchor))
            };
            if !path.canonicalize().is_ok_and(|path| anchor.is_empty() || has_anchor(path)) {
                broken.push(format!("{}: {link}", page.path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn no_block_escapes_its_test() {
    let compiled = fs::read_to_string(root().join("tests/src/manual.rs")).unwrap();
    for page in pages() {
        let name = page.path.strip_prefix(root()).unwrap().to_str().unwrap();
        for (label, text) in &page.blocks {
            match label.as_str() {
                "rust" | "rust,no_run" => {
                    assert!(compiled.contains(&format!("../../{name}")), "{name}")
                }
                "sh" | "sh rdma-core" | "sh lab" | "sh not-run" => {}
                "text" | "json" | "toml" | "ini" | "c" | "dockerfile" => {}
                _ => panic!("{name} has a block labelled {label:?}:\n{text}"),
            }
        }
    }
}

/// The words of each call of one of our programs, up to another program's or the shell's.
fn our_commands(script: &str) -> Vec<Vec<String>> {
    let script = script.replace("\\\n", " ");
    let commands =
        script.lines().flat_map(|line| line.split(" #").next().unwrap().split(['|', ';', '&']));
    let ours = commands.map(|command| {
        let words =
            command.split_whitespace().map(|word| word.trim_matches(['\'', '"']).to_owned());
        let is_prefix = |word: &String| word == "sudo" || word.contains('=');
        words
            .skip_while(is_prefix)
            .take_while(|word| word != "--" && !word.contains(['<', '>']))
            .collect::<Vec<_>>()
    });
    ours.filter(|words| words.first().is_some_and(|it| it == "ibcmctl" || it == "ibcmd")).collect()
}

#[test]
fn the_flags_of_commands_that_cannot_be_run_here_parse() {
    let commands: Vec<_> = blocks("sh not-run").iter().flat_map(|it| our_commands(it)).collect();
    assert!(commands.len() > 10, "{commands:?}");
    let parses = |words: &[String]| {
        let mut command = Command::new(PROGRAMS[usize::from(words[0] == "ibcmd")]);
        // The parser stops at the first wrong flag or value, before it comes to this one.
        let output = command.args(&words[1..]).arg("--help").output().unwrap();
        output.status.success() && String::from_utf8_lossy(&output.stdout).contains("Usage:")
    };
    for wrong in ["ibcmctl ping node7 --nonsense", "ibcmctl ping node7 -c x", "ibcmd --tos 300"] {
        assert!(!parses(&our_commands(wrong)[0]), "{wrong}");
    }
    for words in commands {
        assert!(parses(&words), "{words:?}");
    }
}

/// Runs it with a loopback of its own, and ends whatever it leaves in the background.
fn run_alone(script: &str) {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("tests")).unwrap();
    symlink(root().join("tests/traces"), folder.path().join("tests/traces")).unwrap();
    let programs = Path::new(PROGRAMS[0]).parent().unwrap().display();
    let log = tempfile::NamedTempFile::new().unwrap();
    let status = Command::new("timeout")
        .args("-s KILL 120 unshare -Urn --pid --kill-child --mount-proc bash -ec".split(' '))
        .arg(format!("PATH={programs}:$PATH:/usr/sbin; ip link set lo up; unshare -U --map-user=1000 --map-group=1000 bash -ec \"$0\""))
        .arg(script)
        .env("TMPDIR", folder.path())
        .current_dir(&folder)
        .stdin(Stdio::null())
        .stdout(File::create(folder.path().join(".output")).unwrap())
        .stderr(log.reopen().unwrap())
        .status();
    assert!(status.unwrap().success(), "{script}\n{}", fs::read_to_string(log).unwrap());
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn the_commands_for_soft_devices_succeed() {
    blocks("sh").iter().for_each(|script| run_alone(script));
}

#[test]
#[ignore = "needs user namespaces, iproute2 and rdma-core's programs"]
fn the_commands_with_stock_programs_succeed() {
    blocks("sh rdma-core").iter().for_each(|script| run_alone(script));
}
