//! Each kind of file and link, whole and broken.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use etherparse::PacketBuilder;
use ibcm_mad::Lid;
use ibcm_test_kit::tunnels::TUNNELS;
use ibcm_trace::{Captured, Endpoint, Error, Reader, Warning};

use crate::files::*;

const WHOLE: usize = usize::MAX;

/// A REQ in a frame of each link type, with the two ends that the frame names.
pub fn every_link() -> Vec<(u32, Vec<u8>, [Endpoint; 2])> {
    let ethernet = frames("no-listener.pcap").remove(0);
    let (macs, ipv4, transport) = (&ethernet[..12], &ethernet[14..], &ethernet[42..]);
    let v4 = [12, 11].map(|host| Endpoint::Ip(IpAddr::from([192, 0, 2, host])));
    let [from, to] = [1, 2].map(|host| Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, host));
    let v6 = [from, to].map(|ip| Endpoint::Ip(ip.into()));
    let lids = [0x102, 0x304].map(|lid| Endpoint::Lid(Lid(lid)));
    let mut ipv6 = Vec::new();
    let builder = PacketBuilder::ipv6(from.octets(), to.octets(), 64).udp(50000, 4791);
    builder.write(&mut ipv6, transport).unwrap();
    let global = [&[0x60, 0, 0, 0, 1, 24, 0x1b, 1], &from.octets()[..], &to.octets(), transport];
    let global = global.concat();
    let local = [&[0, 2, 3, 4, 0, 72, 1, 2], transport].concat();
    let routed = [&[0, 3, 3, 4, 0, 82, 1, 2], &global[..]].concat();
    let erf = |kind: u8, rest: &[u8]| [&[0; 8][..], &[kind], &[0; 7], rest].concat();
    vec![
        (1, ethernet.clone(), v4),
        (1, [macs, &[0x81, 0, 0, 5, 8, 0], ipv4].concat(), v4),
        (1, [macs, &[0x88, 0xa8, 0, 4, 0x81, 0, 0, 5, 0x86, 0xdd], &ipv6].concat(), v6),
        (1, [macs, &[0x89, 0x15], &global].concat(), v6),
        (1, [macs, &[0x81, 0, 0, 5, 0x89, 0x15], &global].concat(), v6),
        (113, [&[0; 14][..], &[8, 0], ipv4].concat(), v4),
        (113, [&[0; 14][..], &[0x89, 0x15], &global].concat(), v6),
        (276, [&[0x86, 0xdd][..], &[0; 18], &ipv6].concat(), v6),
        (101, ipv4.to_vec(), v4),
        (101, ipv6.clone(), v6),
        (228, ipv4.to_vec(), v4),
        (229, ipv6, v6),
        (197, erf(21, &local), lids),
        (197, erf(21, &routed), lids),
        (197, erf(21 | 0x80, &[&[0; 8], &local[..]].concat()), lids),
        (197, erf(2, &[&[0; 2], &ethernet[..]].concat()), v4),
        (247, local, lids),
    ]
}

fn error(file: &[u8]) -> Error {
    Reader::new(file).and_then(|reader| reader.collect::<Result<Vec<_>, _>>()).unwrap_err()
}

#[test]
fn every_link_type_gives_the_mad_and_its_ends() {
    let request = &frames("no-listener.pcap")[0][62..318];
    for (index, (link_type, frame, ends)) in every_link().into_iter().enumerate() {
        let [mad] = &read(&pcap(link_type, WHOLE, &[frame]))[..] else { panic!("{index}") };
        assert_eq!((&mad.bytes[..], [mad.source, mad.destination]), (request, ends), "{index}");
    }
}

#[test]
fn a_pcapng_may_mix_link_types() {
    let (frames, ends): (Vec<_>, Vec<_>) =
        every_link().into_iter().map(|(link, frame, ends)| ((link, frame), ends)).unzip();
    let mads = read(&pcapng(&frames));
    assert_eq!(mads.iter().map(|it| [it.source, it.destination]).collect::<Vec<_>>(), ends);
    assert_eq!((mads[3].frame, mads[3].time), (4, Duration::from_secs(3).into()));
}

/// Two MADs of which the first is mostly zeros, as a tool prints them. Gives the MADs too.
pub fn dumps() -> (Vec<[u8; 256]>, Vec<String>) {
    let mads = vec![mads("opensm-sa.txt")[0].bytes, mads("no-listener.pcap")[0].bytes];
    let bytes = mads.concat();
    let hex = |bytes: &[u8], group, gap| {
        let word = |word: &[u8]| word.iter().map(|it| format!("{it:02x}")).collect::<String>();
        bytes.chunks(group).map(word).collect::<Vec<_>>().join(gap)
    };
    let rows = |row: &dyn Fn(usize, &[u8]) -> String| -> String {
        bytes.chunks(16).enumerate().map(|(index, it)| row(16 * index, it)).collect()
    };
    // The column of text looks like hex, to mislead.
    let canonical = rows(&|at, row| {
        let repeats = |back| at >= back && bytes[at - back..][..16] == *row;
        let [left, right] = [&row[..8], &row[8..]].map(|half| hex(half, 1, " "));
        match (repeats(16), repeats(32)) {
            (true, true) => String::new(),
            (true, false) => "*\n".into(),
            _ => format!("{at:08x}  {left}  {right}  |ab cd|\n"),
        }
    });
    let swapped =
        |row: &[u8]| -> Vec<u8> { row.chunks(4).flat_map(|it| it.iter().rev().copied()).collect() };
    let dumps = vec![
        canonical + "00000200\n",
        rows(&|at, row| format!("{at:08x}: {}  abcd\n", hex(row, 2, " "))),
        rows(&|at, row| format!("{:04x}   {}   abcd\n", at % 256, hex(row, 1, " "))),
        rows(&|_, row| format!("{}\r\n", hex(row, 1, " "))),
        hex(&bytes, 30, "\n"),
        hex(&bytes, 512, ""),
        format!("Date: 01-12-2026\n01:15:33\n{}", hex(&bytes, 30, "\n")),
        format!("tx,{}\nrx:{}\n", hex(&bytes[..256], 256, ""), hex(&bytes[256..], 256, "")),
        rows(&|_, row| format!("[1.5] mad: {}\n[1.5] audit: limit: 8192\n", hex(row, 1, " "))),
        rows(&|at, row| format!("[1.5] {at:08x}: {}\n[1.5] CPUs online: 16\n", hex(row, 1, " "))),
        format!("A title\0\n{}", hex(&bytes, 30, "\n")),
        rows(&|_, row| format!("{}\r", hex(row, 1, "-"))),
        rows(&|_, row| format!("{}\n\n", hex(row, 1, " "))),
        rows(&|at, row| format!("> {:04x}  {}\n>\n", at % 256, hex(row, 1, " "))),
        rows(&|at, row| {
            format!(
                "[  12.5] mad: {:08x}: {}  ....\n[  12.6] eth0: 10 up\n",
                at % 256,
                hex(row, 1, " ")
            )
        }),
        rows(&|at, row| {
            format!("Dec 30 12:00:01 h1 kernel: {:016x}: {}\n", at * 77, hex(row, 4, " "))
        }),
        rows(&|_, row| format!("<7>[12.5] mlx5_core 0000:03:00.0: {}  ..a.\n", hex(row, 1, " "))),
        rows(&|_, row| format!("{}\n", hex(&swapped(row), 4, " "))),
        rows(&|_, row| format!("  0x{}, /* ..*/. */\n", hex(row, 1, ", 0x"))),
        rows(&|_, row| format!("\"\\x{}\" \\\n", hex(row, 1, "\\x"))),
        format!(
            "static const u8 mads[512] = {{ 0x{} }};\n",
            hex(&bytes, 1, ", 0x").replace("0x0", "0x")
        ),
        format!(
            "2026-12-30\nREQ: {}\nREP: {}\n",
            hex(&bytes[..256], 256, ""),
            hex(&bytes[256..], 256, "")
        ),
    ];
    (mads, dumps)
}

#[test]
fn hex_dumps_of_each_tool_give_the_same_mads() {
    let (mads, dumps) = dumps();
    for dump in dumps {
        let found: Vec<_> = read(dump.as_bytes()).iter().map(|mad| mad.bytes).collect();
        assert_eq!(found, mads, "{dump}");
    }
}

#[test]
fn a_file_may_hold_bare_mads() {
    let (mads, _) = dumps();
    assert_eq!(read(&mads.concat()).iter().map(|mad| mad.bytes).collect::<Vec<_>>(), mads);
    assert!(matches!(error(&[&mads[0][..], &[7; 256]].concat()), Error::Damaged { frame: 1, .. }));
}

#[test]
fn frames_in_plain_hex_need_no_empty_lines_between_them() {
    let untimed = |mad: Captured| (mad.frame, mad.source, mad.bytes);
    let expected: Vec<_> = mads("rping-ipv4.pcap").into_iter().map(untimed).collect();
    for width in [16, 30, usize::MAX] {
        let line = |row: &[u8]| row.iter().map(|it| format!("{it:02x}")).collect::<String>() + "\n";
        let dump: String =
            frames("rping-ipv4.pcap").iter().flat_map(|it| it.chunks(width).map(line)).collect();
        assert_eq!(
            read(dump.as_bytes()).into_iter().map(untimed).collect::<Vec<_>>(),
            expected,
            "{width}"
        );
    }
}

#[test]
fn a_dump_of_any_link_type_gives_the_mad_and_its_ends() {
    for (index, (_, frame, ends)) in
        every_link().into_iter().enumerate().filter(|(_, it)| it.0 != 197)
    {
        let dump: String = frame.iter().map(|it| format!("{it:02x}")).collect();
        let [mad] = &read(dump.as_bytes())[..] else { panic!("{index}") };
        assert_eq!([mad.source, mad.destination], ends, "{index}");
    }
}

#[test]
fn tunnels_are_opened_up_to_a_limit() {
    let mut frame = frames("no-listener.pcap").remove(0);
    for (_, wrap) in &TUNNELS[..4] {
        frame = wrap(&frame);
        assert_eq!(read(&pcap(1, WHOLE, &[frame.clone()])), mads("no-listener.pcap")[..1]);
    }
    let too_deep = pcap(1, WHOLE, &[TUNNELS[0].1(&frame)]);
    assert!(matches!(error(&too_deep), Error::Unusable(Warning::TooManyTunnels(1))));
}

#[test]
fn a_truncated_capture_gives_what_it_holds_and_a_warning() {
    let frames = frames("no-listener.pcap");
    let linked: Vec<_> = frames.iter().map(|frame| (1, frame.clone())).collect();
    for file in [pcap(1, WHOLE, &frames), pcapng(&linked)] {
        let mut reader = Reader::new(&file[..file.len() - 10]).unwrap();
        assert_eq!(reader.by_ref().map(Result::unwrap).count(), 1);
        assert_eq!(reader.warnings(), [Warning::Truncated(1)]);
    }
}

#[test]
fn a_short_snap_length_is_named_on_every_link() {
    for (link_type, frame, _) in every_link() {
        for length in [20, 68, 200] {
            let error = error(&pcap(link_type, length, std::slice::from_ref(&frame)));
            let expected = Warning::SnapLength { length, frames: 1 };
            assert!(matches!(error, Error::Unusable(it) if it == expected), "{link_type}: {error}");
        }
    }
}

#[test]
fn each_unusable_file_is_told_apart() {
    assert!(matches!(error(b""), Error::Empty));
    assert!(matches!(error(b"\x7fELF\x02\x01"), Error::NotACapture));
    assert!(matches!(error(b"Dear reader,\n"), Error::NotACapture));
    let joined =
        [&recording("no-listener.pcap")[..], b"\x1f\x8b\x08\0\0\0\0\0 and so forth"].concat();
    assert!(error(&joined).to_string().contains("a gzipped file follows"));
    assert!(matches!(error(b"01070203\nzz\n0000\n"), Error::NotHex(2)));
    assert!(matches!(error(b"0000: 01 07 02 03\n0008: 00\n"), Error::NotHex(2)));
    assert!(matches!(error(&[&b"tx "[..], &[b'0'; 511]].concat()), Error::NotHex(1)));
    assert!(matches!(error(b"d4c3b2a1020004000000000000000000\n"), Error::DumpOfAFile));
    assert!(matches!(error(&[b'7'; 64]), Error::Unusable(Warning::UnknownPieces(1))));
    assert!(matches!(
        Reader::new(std::io::repeat(0)).unwrap().next(),
        Some(Err(Error::NotACapture))
    ));
    assert!(matches!(error(b"0107 0203\n"), Error::Unusable(Warning::ShortMads(1))));
    assert!(matches!(error(b"\x28\xb5\x2f\xfd"), Error::Compressed("zstdcat")));
    assert!(matches!(error(&recording("mckey.pcap")[..10]), Error::Header));
    assert!(matches!(error(&recording("mckey.pcap")), Error::NoMads(1..)));
    let wireless = pcap(105, WHOLE, &frames("no-listener.pcap"));
    assert!(matches!(error(&wireless), Error::Unusable(Warning::LinkType(105))));
}
