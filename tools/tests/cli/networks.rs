//! The soft device between two network namespaces.

use std::process::Command;

use crate::running::Outcome;

/// Makes a second namespace, in which `far` runs a command.
const NAMESPACES: &str = r#"
    trap 'kill $(jobs -p)' EXIT
    unshare -n sleep 600 & other=$!
    while [ /proc/$other/ns/net -ef /proc/self/ns/net ]; do sleep 0.01; done
    far="nsenter -t $other -n"
"#;

const ADDRESSES: &str = r#"
    ip link set far netns $other
    ip link set near up mtu 9000; ip address add 192.0.2.1/24 dev near
    $far ip link set far up mtu 9000; $far ip address add 192.0.2.2/24 dev far
"#;

/// Copies packets between two tun interfaces, as a VPN does.
const VPN: &str = r#"
    python3 -c "
import fcntl, os, select, struct
ends = [os.open('/dev/net/tun', os.O_RDWR) for _ in range(2)]
for end, name in zip(ends, [b'near', b'far']):
    fcntl.ioctl(end, 0x400454ca, struct.pack('16sH22x', name, 0x1001))
while True:
    for end in select.select(ends, [], [])[0]:
        try: os.write(sum(ends) - end, os.read(end, 65536))
        except OSError: pass
" &
    until ip link show far >/dev/null 2>&1; do kill -0 $!; sleep 0.01; done
"#;

const VETH: &str = "ip link add near type veth peer name far";

/// Pings from `near` to `far`, and gives the output and then that of `path`.
fn ping(link: &str, routes: &str) -> String {
    let script = format!(
        "{NAMESPACES}\n{link}\n{ADDRESSES}\n{routes}
        exec 3< <(exec $far \"$0\" --device soft:192.0.2.2 ping --listen 7174 2>&1); server=$!
        trap 'kill $server $(jobs -p)' EXIT
        read -r <&3
        export IBCM_DEVICE=soft:192.0.2.1
        \"$0\" ping 192.0.2.2 -c 2 -s 20000; \"$0\" path 192.0.2.2"
    );
    let mut command = Command::new("unshare");
    command.args(["-Urn", "bash", "-ec", &script, env!("CARGO_BIN_EXE_ibcmctl")]);
    Outcome::from(command.output().unwrap()).success()
}

#[test]
#[ignore = "needs user namespaces, tun, iproute2 and Python"]
fn a_link_without_neighbours_carries_connections() {
    assert!(ping(VPN, "").contains("4096 bytes"));
}

#[test]
#[ignore = "needs user namespaces, veth and iproute2"]
fn the_mtu_of_either_ends_route_is_kept_to() {
    assert!(ping(VETH, "ip route add 192.0.2.2 dev near mtu lock 1500").contains("1024 bytes"));
    assert!(ping(VETH, "$far ip route add 192.0.2.1 dev far mtu lock 1500").contains("4096 bytes"));
}
