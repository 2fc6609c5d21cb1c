//! `ibcmctl run`: the program's signals and status, and the life of its broker.

use crate::harness::{BARE, Broker, LINUX, Process, compile, eventually, fresh_port};
use crate::{idler, rping};

/// It succeeds if the CM class is free, and no `run` has left a broker's files behind.
const ALL_IS_FREE: &str = r#"ibcmctl --json devices | grep -q '"cm_available":true' &&
    ! compgen -G "${TMPDIR:-/tmp}/ibcm-run-0/broker-*""#;

fn program() -> String {
    compile("run", "-lrdmacm -libverbs -lutil")
}

fn connect_to_itself() -> String {
    format!("timeout 60 {} itself {} {}", program(), BARE.v4, fresh_port())
}

#[track_caller]
fn assert_connected(output: &str) {
    for line in ["the server got a greeting", "the client got RDMA_CM_EVENT_DISCONNECTED"] {
        assert!(output.contains(line), "{output}");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_program_that_forks_connects_to_itself_and_one_capture_has_both_ends() {
    let output = BARE.run(format!(
        "ibcmctl run --capture /tmp/itself.pcap -- {} && {ALL_IS_FREE} &&
        ibcmctl decode /tmp/itself.pcap && rm /tmp/itself.pcap",
        connect_to_itself()
    ));
    assert_connected(&output);
    assert!(output.contains(" RTU ") && output.contains(" DREQ "), "{output}");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_program_has_the_callers_input_and_descriptors_and_gives_its_status() {
    let output = BARE.run(
        r#"echo typed | ibcmctl run sh -c 'cat >&7; exit 42' 7>&1; echo $?
        ibcmctl run /nowhere 2>/dev/null; echo $?
        ibcmctl run /etc/passwd 2>/dev/null; echo $?
        perl -e 'system qw(ibcmctl run sh -c), q(kill -USR2 $$); print "signal $?\n"'
        show='grep -E Sig(Blk|Ign) /proc/self/status'; trap '' HUP CHLD PIPE
        [[ $(ibcmctl run $show) == $($show) ]] && echo same"#,
    );
    assert_eq!(output, "typed\n42\n127\n126\nsignal 12\nsame\n");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn signals_reach_the_program_and_those_of_a_terminal_only_once() {
    let output = BARE.run(format!(
        "unshare --mount sh -c 'mkdir -p /dev/pts && mount -t devpts devpts /dev/pts &&
        timeout 60 {0} terminal ibcmctl run {0} count'",
        program()
    ));
    assert!(output.contains("1 in all"), "{output}");

    let mut run = Process::start(
        r#"ibcmctl run perl -e '$| = 1; $SIG{$_} = sub { print "got @_\n" } for qw(HUP INT USR1 RTMIN);
        print "ready\n"; sleep 1 while 1'"#,
    );
    run.job.wait_for("ready");
    for name in ["HUP", "INT", "USR1", "RTMIN"] {
        run.signal(name);
        run.job.wait_for(&format!("got {name}"));
    }
    // The output ends only when the program has.
    run.kill();
    eventually("the broker ends", || BARE.try_run(ALL_IS_FREE).0 == 0);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_peer_of_a_killed_program_is_told_and_the_port_is_free_on_return() {
    let (server, address) = rping::server(LINUX.v4, 64);
    let client = idler::staying(address);
    BARE.run(format!(
        "ibcmctl run bash -c 'exec {client} > >(read; kill -9 $$)'
        [[ $? == 137 ]] && ibcmctl run true && {ALL_IS_FREE}"
    ));
    assert!(server.finish().1.contains("server DISCONNECT EVENT"));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_broker_outlives_the_program_for_a_daemon_and_for_another_run() {
    let folder = "/run/run-test";
    let _folder = BARE.change(
        format!("mkdir {folder}; cd {folder}; mkfifo daemon guest"),
        format!("rm -r {folder}"),
    );
    // `cat` ends only if the broker has let go of the pipe.
    let socket = BARE.run(format!(
        "cd {folder}; ibcmctl run sh -c 'echo $IBCM_SOCKET
        setsid -f timeout 200 sh -c \"read go <daemon; {} >log 2>&1; touch done\" <&- >&- 2>&- 7>&-
        ' 2>&1 7>&1 | cat",
        connect_to_itself()
    ));
    let mut guest = BARE.start(format!(
        "ibcmctl run sh -c 'echo $IBCM_SOCKET; cat {folder}/guest; {}' && {ALL_IS_FREE}",
        connect_to_itself()
    ));
    assert_eq!(guest.wait_for("socket"), socket.trim_end());
    assert_connected(&BARE.run(format!(
        "cd {folder}; echo >daemon; until [[ -e done ]]; do sleep 0.1; done; cat log"
    )));
    BARE.run(format!("echo >{folder}/guest"));
    assert_connected(&guest.succeed());

    BARE.run(format!("ibcmctl run setsid -f timeout 200 cat {folder}/daemon <&- &>/dev/null"));
    assert_ne!(BARE.try_run(ALL_IS_FREE).0, 0);
    BARE.run(format!("echo >{folder}/daemon"));
    eventually("the broker ends with the daemon", || BARE.try_run(ALL_IS_FREE).0 == 0);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn alone_the_program_has_the_port_and_another_run_is_pointed_to_ibcmd() {
    let (_server, address) = rping::server(LINUX.v4, 64);
    let (ip, port) = (address.ip(), address.port());
    let mut ping = Process::start(format!(
        "ibcmctl run --alone bash -c 'exec rping -c -v -a {ip} -p {port} > >(head -1; cat >/dev/null)'"
    ));
    ping.job.wait_for("ping data");
    BARE.run(format!("ls -l /proc/{}/fd | grep umad", ping.pid));
    let (status, output) = BARE.try_run("ibcmctl run true");
    assert!(status == 1 && output.contains("share the port through ibcmd"), "{output}");
    ping.kill();
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_running_ibcmd_serves_a_user_who_may_not_open_umad() {
    let broker = Broker::start();
    let user = broker.as_user(Broker::USER);
    // Only root can read the lab's shared folder, so the user gets a copy of the program.
    let line = connect_to_itself().replace(&program(), &format!("{}/run", Broker::FOLDER));
    let copy = format!("install {} {}", program(), Broker::FOLDER);
    assert_connected(&BARE.run(format!("{copy}; {user} ibcmctl run {line}")));
    assert_eq!(broker.count("ibcm_setup_seconds_count"), 2.0);
}
