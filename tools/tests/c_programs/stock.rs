//! Programs as Debian ships them, at both ends.

use serde_json::Value;

use crate::programs::{Program, await_tcp_listener, fresh_port, row};

const LISTENS: &str = "rdma_listen: listening on";

/// The kind of listener that a server must have before its client starts.
#[derive(Clone, Copy)]
enum Listener {
    Rdma,
    Tcp,
}

/// Runs a server and its client, in whose lines `PORT` and `SERVER` stand for the server's: on
/// devices that pick their addresses, and on given ones. Gives the clients' outputs.
#[track_caller]
fn run(server: &str, client: &str, listener: Listener) -> [String; 2] {
    let [high, low] = fresh_port().to_be_bytes();
    let given = [2, 3].map(|host| format!("127.{high}.{low}.{host}"));
    let devices = given.clone().map(|ip| format!("soft:{ip}"));
    [(["soft"; 2], "127.0.0.1"), ([&devices[0], &devices[1]], &given[0])].map(
        |([serving, calling], ip)| {
            let port = fresh_port();
            let fill = |line: &str| line.replace("PORT", &port.to_string()).replace("SERVER", ip);
            let mut server = Program::start(serving, &fill(server));
            match listener {
                Listener::Rdma => server.wait_for(LISTENS),
                Listener::Tcp => await_tcp_listener(port),
            }
            let output = Program::start(calling, &fill(client)).succeed();
            server.succeed();
            output
        },
    )
}

/// Runs a program whose client takes the server's command line, followed by the server's address.
#[track_caller]
fn run_alike(line: &str, listener: Listener) -> [String; 2] {
    run(line, &format!("{line} SERVER"), listener)
}

#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn ibv_devinfo_shows_an_active_roce_port() {
    let output = Program::start("soft:127.0.9.9", "ibv_devinfo -v").succeed();
    assert_eq!(row(&output, &["hca_id:"]), ["soft0"]);
    assert_eq!(row(&output, &["state:"])[0], "PORT_ACTIVE");
    assert_eq!(row(&output, &["GID[", "0]:"]), ["::ffff:127.0.9.9,", "RoCE", "v2"]);
}

/// `-e` sleeps on events, `-N` is the extended post, and `-c` checks the data.
#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn the_pingpongs_poll_and_sleep() {
    for program in [
        "rc_pingpong",
        "rc_pingpong -e -N",
        "ud_pingpong",
        "ud_pingpong -e",
        "srq_pingpong",
        "srq_pingpong -e",
    ] {
        for output in run_alike(&format!("ibv_{program} -g 0 -c -n 100 -p PORT"), Listener::Tcp) {
            assert!(
                output.contains("\n100 iters in ") && !output.contains("invalid data"),
                "{output}"
            );
        }
    }
}

#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn rping_verifies_its_data() {
    for flags in ["", "-q"] {
        let client = format!("rping -c -v -V -a SERVER -p PORT -S 5000 -C 3 {flags}");
        for output in run(&format!("rping -s -V -p PORT -S 5000 {flags}"), &client, Listener::Rdma)
        {
            assert_eq!(output.matches("ping data: rdma-ping-").count(), 3, "{output}");
        }
    }
}

#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn two_servers_are_reached_at_one_address_and_one_is_in_the_background() {
    let [first, second] = [fresh_port(), fresh_port()];
    let lines = [
        format!("rping -s -a 127.0.0.1 -p {first}"),
        format!("setsid --fork timeout 120 rping -s -p {second}"),
    ];
    let mut servers = lines.map(|line| Program::start("soft", &line));
    servers.iter_mut().for_each(|server| server.wait_for(LISTENS));
    for (server, port) in servers.into_iter().zip([first, second]) {
        let client = Program::start("soft", &format!("rping -c -v -V -C 1 -a 127.0.0.1 -p {port}"));
        assert!(client.succeed().contains("ping data"));
        assert!(server.succeed().contains("server DISCONNECT EVENT"));
    }
}

#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn ucmatose_and_udaddy_transfer() {
    // udaddy knows only port 7174.
    for line in ["ucmatose -p PORT -c 4 -C 5", "udaddy -c 2 -C 5"] {
        for output in run(line, &format!("{line} -s SERVER"), Listener::Rdma) {
            assert!(
                output.contains("data transfers complete") && output.contains("return status 0"),
                "{output}"
            );
        }
    }
}

#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn mckey_hears_its_group() {
    let mut hearing = Program::start("soft", "stdbuf -oL mckey -m 239.1.3.9 -b 127.0.0.1 -C 5");
    hearing.wait_for("joined dgid: ::ffff:239.1.3.9");
    for output in
        [Program::start("soft", "mckey -m 239.1.3.9 -C 5 -s").succeed(), hearing.succeed()]
    {
        assert!(output.contains("data transfers complete"), "{output}");
    }
}

fn perftest(operation: &str) {
    let size = if operation == "atomic" { "8" } else { "2048" };
    let sizing = if operation == "atomic" { "" } else { "-s 2048" };
    for measure in ["bw", "lat"] {
        for (flag, listener) in [("", Listener::Tcp), ("-R", Listener::Rdma)] {
            // An ACK may take 4 s, as these spin and the machine may be busy.
            let line = format!("ib_{operation}_{measure} {flag} {sizing} -F -u 20 -n 20 -p PORT");
            for output in run_alike(&line, listener) {
                assert_eq!(row(&output, &[size])[0], "20", "{output}");
            }
        }
    }
}

#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn perftest_sends() {
    perftest("send");
}

#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn perftest_writes() {
    perftest("write");
}

#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn perftest_reads() {
    perftest("read");
}

#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn perftest_does_atomics() {
    perftest("atomic");
}

/// qperf's server opens the device again for each test, in a child process.
#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn qperf_counts_messages_at_both_ends() {
    let client = "qperf SERVER -lp PORT -cm1 -to 60 -t 1 -vvs -uu rc_lat rc_rdma_read_bw quit";
    for output in run("qperf -lp PORT", client, Listener::Tcp) {
        assert!(row(&output, &["rem_recv_msgs", "="])[0].parse::<u64>().unwrap() > 0, "{output}");
        assert!(row(&output, &["bw", "="])[0].parse::<f64>().unwrap() > 0.0, "{output}");
    }
}

/// libfabric looks for devices by the addresses of interfaces other than `lo`.
#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn fi_pingpong_verifies_its_data() {
    for endpoint in ["msg", "rdm"] {
        let line = format!("fi_pingpong -p verbs -e {endpoint} -c -S 1024 -I 10");
        for output in
            run(&format!("{line} -B PORT"), &format!("{line} -P PORT SERVER"), Listener::Tcp)
        {
            assert_eq!(row(&output, &["1k"])[..3], ["10", "=10", "20k"]);
        }
    }
}

#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn fio_moves_every_block() {
    let fio = "fio --output-format=json --name=job --ioengine=rdma --port=PORT --bs=4k --size=64k";
    for verb in ["send", "write"] {
        let client = format!("{fio} --rw=write --hostname=SERVER --verb={verb}");
        for output in run(&format!("{fio} --rw=read --iodepth=16"), &client, Listener::Rdma) {
            let report = &output[output.find('{').unwrap()..=output.rfind('}').unwrap()];
            let job = &serde_json::from_str::<Value>(report).unwrap()["jobs"][0];
            assert_eq!((&job["error"], &job["write"]["io_bytes"]), (&0.into(), &65536.into()));
        }
    }
}

/// Debian ships most of pyverbs' tests. Those for vendors' libraries are left out.
#[test]
#[ignore = "needs rdma-core's programs: run .ci/run c_programs"]
fn the_tests_of_pyverbs_pass_or_skip() {
    let folder = tempfile::tempdir().unwrap();
    let script = "cp -r /usr/share/doc/rdma-core/tests . && gunzip tests/*.gz && \
                  rm tests/test_mlx5* tests/test_efa* tests/test_cuda* && /usr/bin/python3 tests/run_tests.py -v";
    let output =
        Program::start("soft", &format!("sh -c 'cd {} && {script}'", folder.path().display()))
            .succeed();
    let skipped = row(&output, &["OK"])[0].trim_matches(|it: char| !it.is_ascii_digit());
    let [ran, skipped] =
        [row(&output, &["Ran"])[0], skipped].map(|count| count.parse::<u32>().unwrap());
    assert!(ran - skipped >= 84, "{output}");
    // The reasons for which a test may be skipped. rxe skips these tests too, except for the last
    // three. "type 8" is a raw packet queue pair, and the extended CQ is refused for tag matching.
    let lacking = [
        "ODP",
        "Device memory",
        "dmabuf",
        "XRCD",
        "type 8",
        "Raw Packet",
        "Parent Domain",
        "'Extended CQ",
        "huge pages",
        "Importing",
        "doesn't have net interface",
        "by root",
        "UC QP",
        "Extended QP is not supported on",
        "All gid indices",
    ];
    let is_expected = |line: &&str| lacking.iter().any(|feature| line.contains(feature));
    let others: Vec<_> =
        output.lines().filter(|it| it.contains("... skipped") && !is_expected(it)).collect();
    assert!(others.is_empty(), "{others:#?}");
}
