//! Recordings, in the forms that Wireshark's tools, tcpdump and the shell give them.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::process::Command;

use ibcm_test_kit::tunnels::TUNNELS;
use ibcm_trace::Captured;

use crate::files::*;

const RECORDINGS: [&str; 6] =
    ["rping-ipv4", "lost-req", "lost-rep", "lost-rtu", "slow-accept", "udaddy-no-listener"];

/// The output of a script, in a folder where `in` is this file.
fn made_from(file: &[u8], script: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in"), file).unwrap();
    let output = Command::new("bash").args(["-ec", script]).current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn made(name: &str, script: &str) -> Vec<u8> {
    made_from(&recording(&format!("{name}.pcap")), script)
}

/// The messages and the findings, apart from the numbers of frames.
fn story(mads: &[Captured]) -> Vec<String> {
    let messages = group(mads).into_iter().map(|it| {
        let ways: Vec<_> = it.mads().map(|mad| (mad.source, mad.destination, mad.bytes)).collect();
        format!(
            "{} MADs, {:x}",
            ways.len(),
            BuildHasherDefault::<DefaultHasher>::new().hash_one(ways)
        )
    });
    let without_frame = |text: String| match text.split_once("frame ") {
        Some((before, after)) => format!("{before}{}", after.split_once(' ').unwrap().1),
        None => text,
    };
    let mut all: Vec<_> = messages.chain(findings(mads).into_iter().map(without_frame)).collect();
    all.sort();
    all
}

fn clean(name: &str) -> Vec<String> {
    story(&mads(&format!("{name}.pcap")))
}

#[test]
#[ignore = "needs tshark and its tools"]
fn a_recording_that_was_merged_split_joined_or_packed_says_the_same() {
    for name in RECORDINGS {
        for script in [
            "editcap -t 0.007 in b; mergecap -w - in b",
            "editcap -t -3 in b; mergecap -F pcap -w - in b",
            "editcap -t 3600 in b; mergecap -w - in b",
            "editcap -t 0.007 in b; mergecap -a -w - b in",
            "editcap -t 0.007 in b; cat in b in",
            "editcap -r in a 1; editcap in b 1; mergecap -a -w - b a",
            "editcap -F pcap -r in a 1; editcap -F nsecpcap in b 1; cat a b",
            "editcap -r in a 1; editcap -F pcap in b 1; gzip -c a b",
        ] {
            assert_eq!(story(&read(&made(name, script))), clean(name), "{name}: {script}");
        }
        let [whole, hour_later] = ["cat in", "editcap -t 3600 in -"].map(|it| made(name, it));
        let [start, rest] = ["editcap -r in - 1", "editcap in - 1"].map(|it| made(name, it));
        for files in
            [[&whole, &hour_later], [&hour_later, &whole], [&rest, &start], [&start, &whole]]
        {
            assert_eq!(story(&read_together(&files.map(|it| &it[..]))), clean(name), "{name}");
        }
    }
}

#[test]
#[ignore = "needs tshark and its tools"]
fn files_that_were_joined_keep_their_times_in_either_order() {
    let [first, second] = ["lost-req", "lost-rep"]
        .map(|it| format!("{}/../tests/traces/{it}.pcap", env!("CARGO_MANIFEST_DIR")));
    let mut expected = [clean("lost-req"), clean("lost-rep")].concat();
    expected.sort();
    for script in
        [format!("mergecap -a -w - '{first}' '{second}'"), format!("cat '{second}' '{first}'")]
    {
        assert_eq!(story(&read(&made_from(&[], &script))), expected, "{script}");
    }
}

#[test]
#[ignore = "needs tshark and its tools"]
fn two_captures_show_which_message_was_lost_on_the_way() {
    // The frames that the client's and the server's capture lack.
    for (name, client, server, expected) in [
        ("lost-req", "", "1", "1 of 2 copies of REQ left 192.0.2.12 and never reached 192.0.2.11"),
        ("lost-rtu", "", "3", "1 of 2 copies of RTU left 192.0.2.12 and never reached 192.0.2.11"),
        ("lost-rep", "2", "", "1 of 2 copies of REP left 192.0.2.11 and never reached 192.0.2.12"),
    ] {
        let client = format!("editcap in a {client}");
        let server = format!("editcap -t 0.007 in b {server}");
        let [a, b] =
            [format!("{client}; cat a"), format!("{server}; cat b")].map(|it| made(name, &it));
        let merged = |shift| {
            read(&made(
                name,
                &format!("{client}; {server}; editcap -t {shift} b c; mergecap -w - a c"),
            ))
        };
        let stopped = made_from(&b, "editcap -r in - 1-5");
        for mads in [
            merged(0),
            merged(30),
            merged(-30),
            read_together(&[&a, &b]),
            read_together(&[&b, &a]),
            read_together(&[&a, &stopped]),
        ] {
            assert_eq!(findings(&mads), [format!("lost: {expected}")], "{name}");
        }
    }
}

#[test]
#[ignore = "needs tshark and its tools"]
fn a_capture_with_a_gap_is_not_taken_for_a_loss() {
    let whole = recording("rping-ipv4.pcap");
    let numbers: Vec<_> = read(&whole).iter().map(|mad| mad.frame).collect();
    let cuts =
        numbers.iter().flat_map(|it| [format!("-r in - 1-{it}"), format!("-r in - {it}-999")]);
    for cut in cuts.chain([0, 1, 3].map(|it| format!("in - {}", numbers[it]))) {
        let part = made_from(&whole, &format!("editcap -t 0.007 {cut}"));
        assert_eq!(findings(&read_together(&[&whole, &part])), [""; 0], "{cut}");
    }
    let [a, b] =
        [3, 2].map(|last| made_from(&whole, &format!("editcap -r in - 1-{}", numbers[last])));
    assert!(findings(&read_together(&[&a, &b])).iter().all(|it| it.starts_with("unanswered")));
}

#[test]
#[ignore = "needs tshark and its tools"]
fn a_request_that_the_other_capture_never_saw_is_lost_only_while_that_one_ran() {
    let whole = recording("ucmatose.pcap");
    let second = group(&read(&whole)).remove(1);
    let frames: Vec<_> = second.mads().map(|mad| mad.frame.to_string()).collect();
    let [client, server] = [&frames[1..], &frames[..]]
        .map(|it| made_from(&whole, &format!("editcap in - {}", it.join(" "))));
    let found = findings(&read_together(&[&client, &server]));
    assert_eq!(found[0], "lost: REQ left 192.0.2.12 and never reached 192.0.2.11");
    let stopped = made_from(&whole, "editcap -r in - 1");
    assert!(
        findings(&read_together(&[&client, &stopped])).iter().all(|it| !it.starts_with("lost"))
    );
}

#[test]
#[ignore = "needs tshark and its tools"]
fn each_tunnel_gives_what_tshark_finds_in_it() {
    let plain = frames("lost-rtu.pcap");
    let expected = read(&pcap(1, usize::MAX, &plain));
    for (index, (protocol, wrap)) in TUNNELS.into_iter().enumerate() {
        let file = pcap(1, usize::MAX, &plain.iter().map(|it| wrap(it)).collect::<Vec<_>>());
        assert_eq!(read(&file), expected, "{index}");
        let theirs = made_from(&file, "tshark -r in -Y infiniband.mad -Tfields -e frame.protocols");
        let theirs = String::from_utf8(theirs).unwrap();
        assert_eq!(theirs.matches(protocol).count(), expected.len(), "{index}: {theirs}");
    }
}

#[test]
#[ignore = "needs tshark and tcpdump"]
fn a_recording_that_was_printed_and_pasted_says_the_same() {
    for name in ["lost-rtu", "slow-accept"] {
        let of_tcpdump = ["-x", "-xx", "-X", "-XX", "-tt -vv -e -xx"]
            .map(|it| format!("tcpdump -n -r - {it} <in"));
        for script in of_tcpdump
            .iter()
            .map(String::as_str)
            .chain(["tshark -r in -P -x", "tshark -r in -P -V -x"])
        {
            let text = String::from_utf8(made(name, script)).unwrap();
            let utf_16 =
                format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
            let pasted = [
                text.clone(),
                format!("\u{feff}Capture of 2026-12-30, port 4791\n$ {script}\n```\n{text}```\n"),
                text.replace(' ', "\u{a0}").replace('\n', "\r\n"),
                text.replace('\n', "\x1b[0m\n\x1b[1;32m").replace(": ", ":\x1b[m "),
                text.replace('\n', "\n\n"),
                text.lines()
                    .map(|it| it.split_whitespace().collect::<Vec<_>>().join(" ") + "\n")
                    .collect(),
            ];
            for (index, form) in
                pasted.map(String::into_bytes).into_iter().chain([utf_16]).enumerate()
            {
                let mads = read(&form);
                assert_eq!(story(&mads), clean(name), "{name}: {script}, {index}");
                assert_eq!(
                    mads.last().unwrap().frame,
                    read(&made(name, "cat in")).last().unwrap().frame
                );
            }
        }
    }
}

#[test]
#[ignore = "needs xxd and hexdump"]
fn mads_are_read_from_each_tools_dump() {
    let expected: Vec<_> = mads("opensm-sa.txt").iter().map(|mad| mad.bytes).collect();
    for tool in [
        "xxd",
        "xxd -a",
        "xxd -e",
        "xxd -g1 -c32",
        "xxd -i",
        "xxd -p",
        "hexdump",
        "hexdump -C",
        "hexdump -x",
        "od -x",
        "od -tx1z",
        "od -Ax -tx1",
        "od -An -v -tx1",
    ] {
        let dump = made_from(&expected.concat(), &format!("{tool} in"));
        assert!(read(&dump).iter().map(|mad| mad.bytes).eq(expected.iter().copied()), "{tool}");
    }
}

#[test]
#[ignore = "needs tcpdump"]
fn times_since_the_frame_before_are_added_up() {
    assert_eq!(story(&read(&made("lost-req", "tcpdump -n -r - -ttt -x <in"))), clean("lost-req"));
}
