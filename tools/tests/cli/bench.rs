//! `bench`. Only the form of its figures is checked, and how they relate.

use rustix::process::Signal;
use serde_json::Value;

use crate::running::{Running, ibcmctl, run};

const OPERATIONS: [&str; 4] = ["send", "write", "read", "ud"];

fn server(measure: &str) -> (Running, String) {
    Running::listening(&mut ibcmctl(&format!("bench {measure} --listen 0.0.0.0:7471")))
}

fn rows(words: &str) -> Vec<Value> {
    let output = run(&format!("--json bench {words}")).success();
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn figures<const COUNT: usize>(row: &Value, names: [&str; COUNT]) -> [f64; COUNT] {
    names.map(|name| row[name].as_f64().unwrap_or_else(|| panic!("no {name} in {row}")))
}

#[track_caller]
fn ends_without_a_warning(server: Running) {
    server.signal(Signal::INT);
    let outcome = server.finish();
    assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(0), ""));
}

#[test]
fn connect_times_each_step_in_every_way_of_making_queue_pairs() {
    for way in ["", "--pool 4", "--shared-queue"] {
        let (_server, address) = server(&format!("connect {way}"));
        let row = &rows(&format!("connect {address} {way} --count 6 --in-flight 3"))[0];
        assert_eq!(figures(row, ["connections", "in_flight"]), [6.0, 3.0]);
        assert!(figures(row, ["mads_sent"])[0] >= 12.0, "{row}");
        let steps: Vec<_> = row["steps_ms"].as_object().unwrap().keys().collect();
        assert_eq!(steps, ["resolve", "create_qp", "handshake", "disconnect", "destroy"]);
        let times = figures(&row["connect_ms"], ["min", "p50", "p90", "p99", "max"]);
        assert!(times[0] > 0.0 && times.is_sorted(), "{row}");
    }
}

#[test]
fn latency_gives_a_row_for_each_size_of_each_operation() {
    let (server, address) = server("latency");
    for operation in OPERATIONS {
        let inline = if ["send", "write"].contains(&operation) { 8 } else { 0 };
        let flags = format!("-o {operation} --size 1,1K --count 5 --inline {inline}");
        let rows = rows(&format!("latency {address} {flags}"));
        assert_eq!(rows.len(), 2);
        for (row, size) in rows.iter().zip([1, 1024]) {
            assert_eq!(figures(row, ["bytes", "iterations"]), [size.into(), 5.0]);
            assert_eq!(row["operation"], operation);
            assert_eq!(row["inline"], size <= inline);
            let times = figures(&row["latency_us"], ["min", "typical", "p99", "p99_9", "max"]);
            assert!(times[0] > 0.0 && times.is_sorted(), "{row}");
        }
    }
    ends_without_a_warning(server);
}

#[test]
fn write_latency_goes_on_when_its_mark_wraps() {
    let (_server, address) = server("bandwidth");
    assert_eq!(rows(&format!("latency {address} -o write --count 260"))[0]["iterations"], 260);
}

#[test]
fn bandwidth_ends_with_a_count_that_no_depth_divides() {
    let (server, address) = server("bandwidth");
    for operation in OPERATIONS {
        let flags = format!("-o {operation} --size 1K --count 37 --depth 8 --signal-every 3");
        let row = &rows(&format!("bandwidth {address} {flags}"))[0];
        let signal_every = if operation == "ud" { 1.0 } else { 3.0 };
        assert_eq!(figures(row, ["depth", "signal_every"]), [8.0, signal_every]);
        let [peak, average, rate] =
            figures(row, ["peak_mib_per_second", "mib_per_second", "messages_per_second"]);
        assert!(peak >= average && (average * 1024.0 / rate - 1.0).abs() < 1e-9, "{row}");
        assert_eq!(row["lost"].as_u64().is_some_and(|lost| lost < 37), operation == "ud", "{row}");
    }
    let row = &rows(&format!("bandwidth {address} --size 1M --count 2"))[0];
    assert_eq!(figures(row, ["depth", "receive_depth", "signal_every"]), [4.0, 4.0, 2.0]);
    ends_without_a_warning(server);
}

#[test]
fn all_sizes_of_datagrams_stop_at_the_mtu_under_perftests_columns() {
    let (_server, address) = server("latency");
    for (measure, head) in [("latency", "t_typical[usec]"), ("bandwidth", "MsgRate[Mpps]")] {
        let text = run(&format!("bench {measure} {address} -o ud -s all -c 2 --mtu 256")).success();
        assert!(text.lines().next().unwrap().contains(head), "{text}");
        let sizes: Vec<_> =
            text.lines().filter_map(|line| line.split_whitespace().next()).collect();
        assert_eq!(sizes, ["#bytes", "2", "4", "8", "16", "32", "64", "128", "256"]);
    }
    run(&format!("bench latency {address} -o ud -s 2,8K")).fails_with("does not fit the MTU");
}

#[test]
fn bad_flags_are_named() {
    for (words, named) in [
        ("latency", "--listen"),
        ("latency 127.0.0.1:1 --size 0", "from 1 to 8M"),
        ("latency 127.0.0.1:1 --size 64,", "from 1 to 8M"),
        ("latency 127.0.0.1:1 --size 4096M", "from 1 to 8M"),
        ("latency 127.0.0.1:1 --count 0", "--count"),
        ("bandwidth 127.0.0.1:1 --depth 0", "--depth"),
        ("bandwidth 127.0.0.1:1 -o atomic", "send, write, read, ud"),
        ("bandwidth --listen 0.0.0.0:1 --size 64", "cannot be used with"),
        ("connect 127.0.0.1:1 --pool 1 --shared-queue", "cannot be used with"),
    ] {
        let outcome = run(&format!("bench {words}"));
        assert!(outcome.status == Some(2) && outcome.stderr.contains(named), "{}", outcome.stderr);
    }
    run("bench latency 127.0.0.1:1 -o read --inline 8").fails_with("for send and write, not read");
}

#[test]
fn each_end_says_so_if_the_other_is_another_program() {
    let (_accepting, address) = server("connect");
    run(&format!("bench latency {address}")).fails_with("it is no `ibcmctl bench latency`");
    let (mut server, address) = server("latency");
    assert_eq!(run(&format!("bench connect {address}")).status, Some(1));
    assert!(server.notice().contains("it is no `ibcmctl bench latency`"));
    assert_eq!(rows(&format!("latency {address} --count 1")).len(), 1);
}

#[test]
fn a_client_fails_with_one_line_when_its_server_dies_or_stops() {
    for (test, signal) in [
        ("latency -o write", Signal::KILL),
        ("latency -o ud", Signal::KILL),
        ("bandwidth -o read", Signal::KILL),
        ("bandwidth -o send", Signal::INT),
    ] {
        let (server, address) = server("latency");
        let words = format!("-v bench {test} {address} --size 64 --count 10000000 --timeout 3");
        let mut client = Running::start(&mut ibcmctl(&words));
        while !client.notice().contains("RTU") {}
        server.signal(signal);
        let outcome = client.finish();
        let last = outcome.stderr.lines().find(|line| line.starts_with("ibcmctl: "));
        assert!(last.is_some_and(|line| line.contains(&address)), "{test}: {}", outcome.stderr);
        assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(1), ""));
    }
}

#[test]
fn each_measure_runs_by_gid() {
    for measure in ["connect", "latency", "bandwidth"] {
        let (server, address) =
            Running::listening(&mut ibcmctl(&format!("bench {measure} --listen [gid:::]:7471")));
        let by_ip = address.replace("[gid:::ffff:", "").replace(']', "");
        for peer in [address, by_ip] {
            assert_eq!(rows(&format!("{measure} {peer} --count 10")).len(), 1);
        }
        ends_without_a_warning(server);
    }
}
