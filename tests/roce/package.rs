//! The Debian package, built from these programs and installed in a guest.

use std::env;

use crate::harness::{BARE, BRIDGE, LINUX};
use crate::{idler, rping};

const UNIT: &str = "/usr/lib/systemd/system/ibcmd.service";

/// Builds the package, and has systemd, man and bash read its files. This is done on the bridge,
/// because a guest is too slow.
fn build() -> String {
    let binary = env::current_exe().unwrap();
    let (programs, tests) = (binary.parent().unwrap().display(), env!("CARGO_MANIFEST_DIR"));
    let output =
        BRIDGE.run(format!("'{tests}/../packaging/deb' --programs '{programs}' --output $LAB"));
    let package = output.lines().last().unwrap().to_owned();
    let complaints = BRIDGE.run(format!(
        r#"set -e; root=$LAB/unpacked; dpkg-deb -x {package} $root; cd $root/usr/share
        $root/usr/bin/ibcmctl -d soft run -- sh -c 'echo $LD_PRELOAD && ibv_devinfo' >$root/devices
        grep -q '/usr/lib/ibcm/libibverbs.so.1$' $root/devices; grep -q PORT_ACTIVE $root/devices
        sed "s|^ExecStart=|&$root|" $root{UNIT} >$root/ibcmd.service
        MANPATH=$PWD/man systemd-analyze verify $root/ibcmd.service
        zgrep -q beside man/man8/ibcmd.8.gz; zgrep -q socket man/man1/ibcmctl-status.1.gz
        test -s zsh/vendor-completions/_ibcmd -a -s fish/vendor_completions.d/ibcmctl.fish
        for name in ibcmctl ibcmd; do
            . bash-completion/completions/$name; complete -p $name >/dev/null
        done"#
    ));
    assert!(!complaints.contains("ibcmd"), "{complaints}");
    package
}

/// The unit's command with the unit's capabilities, as the guest has no systemd to start it.
fn service(unit: &str) -> String {
    let setting = |name| unit.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    let kept = setting("CapabilityBoundingSet=").replace("CAP_", "+").replace(' ', ",");
    format!(
        ". /etc/default/ibcmd; exec setpriv --no-new-privs --bounding-set -all,{} {}",
        kept.to_lowercase(),
        setting("ExecStart="),
    )
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_package_installs_and_its_ping_passes_through_its_broker() {
    let package = build();
    let footprint = || {
        BARE.run(
            "cut -d ' ' -f 1 /proc/modules; ls -R /etc/systemd/system
            ! grep -sx ibcmd /proc/*/comm",
        )
    };
    let before = footprint();
    // A trigger would index every man page.
    let _installed = BARE.change(
        format!("dpkg --no-triggers --install {package}"),
        "dpkg --no-triggers --purge ibcm && test ! -e /usr/sbin/ibcmd &&
        groupdel ibcm && groupdel ibcm-umad && rm -rf /run/ibcm",
    );
    assert_eq!(footprint(), before, "installing unloads, enables and starts nothing");

    let service = service(&BARE.run(format!("cat {UNIT}")));
    let notices = "perl -MSocket -e '$| = 1; socket S, AF_UNIX, SOCK_DGRAM, 0;
        bind S, pack_sockaddr_un \"\\0notices\" or die; print \"bound\\n\"; recv S, $_, 999, 0; print'";
    let mut manager = BARE.start(notices);
    manager.wait_for("bound");
    let mut broker = BARE.start(format!(
        "export NOTIFY_SOCKET=@notices; ulimit -Sn 256; {service} --metrics 127.0.0.1:9471"
    ));
    broker.wait_for("serving rxe0");
    assert!(manager.succeed().contains("READY=1\nSTATUS=serving rxe0"));

    // The client has no access to umad, so only the broker can have sent its messages.
    let member = "exec setpriv --reuid 65534 --regid 65534 --groups ibcm /usr/bin/ibcmctl";
    let (server, address) = rping::server(LINUX.v4, 64);
    let mut ping = BARE.start(format!("{member} {}", idler::after_one_ping(address)));
    ping.wait_for("bytes from");

    let status = BARE.run(format!("{member} status"));
    let row = status.lines().find(|line| line.starts_with("ESTABLISHED")).unwrap();
    assert!(row.contains(&format!(" {address} ")) && row.contains("\"ibcmctl\",pid="), "{row}");
    let pid = status.split(['(', ')']).nth(1).unwrap().strip_prefix("pid ").unwrap();
    let limit = BARE.run(format!("grep 'open files' /proc/{pid}/limits"));
    assert!(!limit.contains(" 256 "), "{limit}");
    let metrics = BARE.run("busybox wget -qO- http://127.0.0.1:9471/metrics");
    for line in ["ibcm_connections 1", "ibcm_setup_seconds_count{side=\"active\"} 1"] {
        assert!(metrics.lines().any(|found| found == line), "{metrics}");
    }

    ping.signal("INT");
    assert!(ping.succeed().contains("received and verified"));
    assert!(server.succeed().contains("server DISCONNECT EVENT"));

    assert!(!BARE.run("ldconfig -p; ldd /usr/bin/rping").contains("/ibcm/"));
    let (server, address) = rping::server(LINUX.v4, 64);
    let (ip, port) = (address.ip(), address.port());
    let output = BARE.run(format!(
        "{member} run -- sh -c 'echo $LD_PRELOAD; timeout 60 rping -c -C 3 -vV -a {ip} -p {port}'"
    ));
    assert!(output.contains("/usr/lib/ibcm/librdmacm.so.1\n"), "{output}");
    assert_eq!(output.matches("ping data").count(), 3, "{output}");
    server.succeed();

    broker.signal("TERM");
    assert!(broker.succeed().contains("stopped"));
}
