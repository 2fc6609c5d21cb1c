//! The client of `selftest`. It runs each of `CHECKS` against the `server`, and adds the outcome to
//! the `report`.

use std::time::{Duration, Instant};

use ibcm::datapath::Kind;
use ibcm::{
    Access, Address, Connection, Datagram, ErrorKind, Peer, QueueSizes, Queues, Stack, ToAddresses,
    ToPeer,
};

use super::protocol::{
    ACCEPT, ANSWER, GROUP, Greeting, LAST, MEMORY_SIZE, MESSAGE_SIZE, REFUSE, TIMEOUT, WRITE_TO,
    encode_remote, options, pattern,
};
use super::report::{Outcome, Report};
use crate::{Failure, Result};

const CONNECTIONS: usize = 10;
/// A datagram may be lost, above all while the switches learn of a group.
const DATAGRAM_INTERVAL: Duration = Duration::from_millis(250);

type Check = fn(&Client<'_>) -> Result<Outcome>;

const CHECKS: [(&str, &str, Check); 8] = [
    ("connection", "connect and close", connections),
    ("connection", "refusal", refusal),
    ("datapath", "send", sends),
    ("datapath", "write and read", writes_and_reads),
    ("datapath", "atomics", atomics),
    ("datapath", "inline and loan", inline_and_loan),
    ("datagram", "lookup and echo", datagrams),
    ("multicast", "join and echo", multicast),
];

struct Client<'a> {
    stack: &'a Stack,
    /// Our address, and the server's.
    ends: [Address; 2],
    is_server_a_member: bool,
}

pub fn run(stack: &Stack, peer: &impl ToAddresses, mut report: Report) -> Report {
    let client = match connect(stack, peer, ACCEPT) {
        Ok((first, greeting)) => {
            report.describe(&first);
            let ends = [first.local_address().with_port(0), first.peer_address()];
            Client { stack, ends, is_server_a_member: greeting.is_member }
        }
        Err(failure) => {
            report.add("connection", "connect", Err(failure));
            return report;
        }
    };
    for (area, name, check) in CHECKS {
        report.add(area, name, check(&client));
    }
    // Tell the server that the test is over. If that fails, it just keeps listening.
    let _ = connect(stack, &client.ends[1], LAST).map(|(last, _)| last.close());
    report
}

fn require(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Failure::Peer(otherwise.into())) }
}

fn greeting_in(message: Option<&[u8]>) -> Result<Greeting> {
    message
        .and_then(Greeting::decode)
        .ok_or(Failure::Peer("the peer is no `selftest --listen`".into()))
}

fn connect(
    stack: &Stack,
    peer: &impl ToAddresses,
    asking: &[u8],
) -> Result<(Connection, Greeting)> {
    let connection = stack.connect_with(peer, &options().private_data(asking))?;
    require(connection.private_data().starts_with(ANSWER), "the peer is no `selftest --listen`")?;
    let greeting = greeting_in(connection.recv_timeout(TIMEOUT)?.as_deref())?;
    Ok((connection, greeting))
}

impl Client<'_> {
    fn connect(&self) -> Result<(Connection, Greeting)> {
        connect(self.stack, &self.ends[1], ACCEPT)
    }

    fn bind(&self) -> Result<Datagram> {
        Ok(Datagram::bind_with(self.stack, self.ends[0], &options())?)
    }
}

fn connections(client: &Client<'_>) -> Result<Outcome> {
    for _ in 0..CONNECTIONS {
        client.connect()?.0.close()?;
    }
    Ok(Outcome::Passed)
}

fn refusal(client: &Client<'_>) -> Result<Outcome> {
    let Err(error) = client.stack.connect_with(client.ends[1], &options().private_data(REFUSE))
    else {
        return Err(Failure::Peer("it was accepted".into()));
    };
    let is_whole = error.rejection().is_some_and(|it| it.private_data.starts_with(ANSWER));
    if is_whole { Ok(Outcome::Passed) } else { Err(error.into()) }
}

fn sends(client: &Client<'_>) -> Result<Outcome> {
    let (connection, _) = client.connect()?;
    let mtu = connection.path().mtu.bytes().unwrap_or(1);
    for message in [0, 1, 64, mtu - 1, mtu, mtu + 1, MESSAGE_SIZE].map(pattern) {
        connection.send_timeout(&message, TIMEOUT)?;
        require(connection.recv_timeout(TIMEOUT)? == Some(message), "a message came back changed")?;
    }
    Ok(Outcome::Passed)
}

fn writes_and_reads(client: &Client<'_>) -> Result<Outcome> {
    let (connection, Greeting { memory, .. }) = client.connect()?;
    let (written, mut read) = (pattern(MEMORY_SIZE), vec![0; MEMORY_SIZE]);
    connection.write_timeout(memory, &written, TIMEOUT)?;
    connection.read_timeout(memory, &mut read, TIMEOUT)?;
    require(read == written, "what was read is not what was written")?;
    Ok(Outcome::Passed)
}

fn atomics(client: &Client<'_>) -> Result<Outcome> {
    let (connection, Greeting { memory, has_atomics, .. }) = client.connect()?;
    if !has_atomics || !connection.domain().device().limits().atomics {
        return Ok(Outcome::Skipped("a device has no atomics"));
    }
    let seen = [
        connection.fetch_add(memory, 0x0102)?,
        connection.compare_swap(memory, 0x0102, 7)?,
        connection.fetch_add(memory, 0)?,
    ];
    require(seen == [0, 0x0102, 7], &format!("they gave {seen:?}, not [0, 258, 7]"))?;
    Ok(Outcome::Passed)
}

/// Lends a buffer, names it in an inline message, and has the server fill it.
fn inline_and_loan(client: &Client<'_>) -> Result<Outcome> {
    let route = client.stack.route(client.ends[1], &options().private_data(ACCEPT))?;
    let sizes = QueueSizes::default().inline_bytes(64).loans(1);
    let mut connection = route.prepare::<()>(&sizes)?.connect()?;
    let pool = connection.domain().pool(3, MESSAGE_SIZE)?;
    for _ in 0..2 {
        connection.post_recv(pool.take()?, ()).map_err(|refused| refused.error)?;
    }
    let loan = connection
        .batch()
        .lend(pool.take()?, Access::REMOTE_WRITE, ())
        .map_err(|refused| refused.error)?;
    let message = [WRITE_TO, &encode_remote(loan.remote())].concat();
    connection.batch().send_inline(&message, ()).map_err(|refused| refused.error)?;
    next_of(&mut connection, Kind::Receive).and_then(|greeting| greeting_in(Some(&greeting)))?;
    require(
        next_of(&mut connection, Kind::Receive)? == message,
        "the inline message came back changed",
    )?;
    connection.batch().revoke(loan)?;
    require(
        next_of(&mut connection, Kind::Loan)? == pattern(MESSAGE_SIZE),
        "the peer's write arrived changed",
    )?;
    Ok(Outcome::Passed)
}

/// The bytes of the next completion of a kind. Those before it must have succeeded too.
fn next_of(connection: &mut Connection<Queues<()>>, kind: Kind) -> Result<Vec<u8>> {
    loop {
        let mut done = connection.next_completion(TIMEOUT)?;
        done.status.map_err(ibcm::Error::from)?;
        if done.kind == kind {
            return Ok(done.take_buffer().map(|buffer| buffer.to_vec()).unwrap_or_default());
        }
    }
}

/// Sends a datagram until the server has echoed it.
fn echo(socket: &Datagram, to: impl ToPeer, bytes: &[u8]) -> Result<()> {
    let (to, expected, start): (Peer, _, _) =
        (to.to_peer(socket)?, [ANSWER, bytes].concat(), Instant::now());
    let mut reply = vec![0; socket.mtu()];
    socket.send_to(bytes, &to)?;
    while start.elapsed() < TIMEOUT {
        match socket.recv_from_timeout(&mut reply, DATAGRAM_INTERVAL) {
            Ok((length, _)) if reply[..length] == expected => return Ok(()),
            // This is our own datagram to the group, or a late echo.
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::TimedOut => socket.send_to(bytes, &to)?,
            Err(error) => return Err(error.into()),
        }
    }
    Err(Failure::Peer(format!("no datagram of {} bytes came back whole", bytes.len())))
}

fn datagrams(client: &Client<'_>) -> Result<Outcome> {
    // The server's MTU may be smaller than ours, which only a connection finds out.
    let mtu = client.connect()?.0.path().mtu.bytes().unwrap_or(ANSWER.len());
    let socket = client.bind()?;
    for length in [1, mtu - ANSWER.len()] {
        echo(&socket, client.ends[1], &pattern(length))?;
    }
    Ok(Outcome::Passed)
}

fn multicast(client: &Client<'_>) -> Result<Outcome> {
    let socket = client.bind()?;
    if client.ends[0].ip().is_some_and(|ip| ip.is_ipv6()) {
        return Ok(Outcome::Skipped("the group is IPv4's, and our address is not"));
    }
    match socket.join(GROUP) {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            Ok(Outcome::Skipped("the device has no multicast"))
        }
        Err(error) => Err(error.into()),
        Ok(_) if !client.is_server_a_member => Ok(Outcome::Skipped("the other end could not join")),
        Ok(_) => echo(&socket, (GROUP, 0), &pattern(64)).map(|()| Outcome::Passed),
    }
}
