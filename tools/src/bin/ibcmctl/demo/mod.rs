//! `demo`: connects two soft devices on loopback, moves and verifies data, and prints the `ladder`
//! of their messages. It needs no RDMA device and no privileges.

mod ladder;

use std::net::{Ipv4Addr, UdpSocket};
use std::thread;
use std::time::Duration;

use ibcm::{Access, Connection, Datagram, Devices, ErrorKind, Gid, SoftConfig, Stack};
use ladder::{Ladder, Side};
use serde_json::json;

use crate::{Context, Failure, Result};

const PORT: u16 = 7471;
const GREETING: &[u8] = b"hello";
const BLOCK: usize = 64 * 1024;
const TIMEOUT: Duration = Duration::from_secs(15);

pub fn run(context: &Context) -> Result<()> {
    let ladder = Ladder::default();
    let [client, server] = open_pair(context, &ladder)?;
    let (near, far) = connect(&client, &server)?;
    move_data(&near, &far, &ladder)?;
    let [from, to] = [&near, &far].map(|end| end.path().source.to_ip().to_string());
    near.close()?;
    exchange_datagrams(&client, &server, &ladder)?;

    let text = format!(
        "Two soft RoCE v2 devices on loopback; --- is a CM message and === is data.\n\n{}\n\n\
         Connected, sent, wrote, read and disconnected; then looked up a datagram service, and\n\
         sent to it and to a multicast group. All data was verified.",
        ladder.draw(&from, &to)
    );
    context.result(text, json!({ "client": from, "server": to, "steps": ladder.to_json() }))
}

/// Opens the client's and the server's stack. If RoCE's UDP port is taken, as by Linux's rxe, they
/// use a free one, since they talk only to each other.
fn open_pair(context: &Context, ladder: &Ladder) -> Result<[Stack; 2]> {
    let open = |config: SoftConfig| {
        let open_side = |side| {
            // On a busy machine, early resends would clutter the ladder.
            let builder = Stack::builder().early_resends(false);
            let builder = builder.devices(Devices::Soft(config.clone()));
            context.open_with(ladder.tap(builder, side))
        };
        Ok::<_, Failure>([open_side(Side::Client)?, open_side(Side::Server)?])
    };
    match open(SoftConfig::loopback()) {
        Err(failure) if failure.kind() == Some(ErrorKind::DeviceBusy) => {
            let port = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
            let notice = format!("RoCE's UDP port is in use here, so the demo takes port {port}");
            context.notice(notice, json!({ "udp_port": port }));
            open(SoftConfig::loopback().udp_port(port))
        }
        outcome => outcome,
    }
}

fn connect(client: &Stack, server: &Stack) -> Result<(Connection, Connection)> {
    let listener = server.listen(("0.0.0.0", PORT))?;
    let addresses = listener.addresses();
    thread::scope(|scope| {
        let accept = || listener.accept_timeout(TIMEOUT);
        let accepting = thread::Builder::new().spawn_scoped(scope, accept)?;
        let near = client.connect(&addresses[..]);
        if near.is_err() {
            server.shut_down();
        }
        match (near, accepting.join().expect("accepting does not panic")) {
            (Ok(near), Ok(far)) => Ok((near, far)),
            // The server's own failure says more than the refusal that the client got.
            (_, Err(error)) if error.kind() != ErrorKind::Stopped => Err(error.into()),
            (Err(error), _) | (_, Err(error)) => Err(error.into()),
        }
    })
}

fn move_data(near: &Connection, far: &Connection, ladder: &Ladder) -> Result<()> {
    near.send(GREETING)?;
    let message = far.recv_timeout(TIMEOUT)?.unwrap_or_default();
    ladder.verify(Side::Client, "SEND", GREETING, &message, "as a message")?;

    let block: Vec<u8> = (0..=250).cycle().take(BLOCK).collect();
    let memory = far.domain().expose(BLOCK, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let (mut written, mut read) = (vec![0; BLOCK], vec![0; BLOCK]);
    near.write(memory.remote(), &block)?;
    memory.read_at(0, &mut written)?;
    ladder.verify(Side::Client, "RDMA WRITE", &block, &written, "into the server's memory")?;
    near.read(memory.remote(), &mut read)?;
    ladder.verify(Side::Server, "RDMA READ", &block, &read, "fetched back by the client")
}

fn exchange_datagrams(client: &Stack, server: &Stack, ladder: &Ladder) -> Result<()> {
    let near = Datagram::bind(client, "0.0.0.0:0")?;
    let far = Datagram::bind(server, ("0.0.0.0", PORT))?;
    let mut arrived = [0; 64];
    near.send_to(GREETING, far.reachable_address())?;
    let (length, _) = far.recv_from_timeout(&mut arrived, TIMEOUT)?;
    ladder.verify(Side::Client, "DATAGRAM", GREETING, &arrived[..length], "to that queue pair")?;

    // A group of its own, so that two demos at once do not hear each other.
    let [.., high, middle, low] = Gid::from(server.addresses()[0]).0;
    let group = Ipv4Addr::new(239, high, middle, low);
    near.join(group)?;
    far.send_to(GREETING, (group, 0))?;
    let (length, _) = near.recv_from_timeout(&mut arrived, TIMEOUT)?;
    ladder.verify(
        Side::Server,
        "MULTICAST",
        GREETING,
        &arrived[..length],
        &format!("to the group {group}"),
    )
}
