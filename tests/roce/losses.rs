//! Lost messages, slow and vanishing peers and stale connections, against Linux in both roles.
//!
//! Each case waits for a resend timer, so the cases of a test run at once.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use ibcm::mad::cm::Message;
use ibcm::mad::port::Direction::{self, Received, Sent};
use ibcm::{Connection, Datagram, ErrorKind, Listener, RejectReason, Remote};
use ibcm_tests::{TIMEOUT, both, options, receive};

use crate::harness::{Job, LINUX, eventually};
use crate::rping;
use crate::saboteur::{Fault, Kind, Saboteur};

type Case = fn(&Saboteur);

fn at_once(cases: impl IntoIterator<Item = (Fault, Case)>) {
    thread::scope(|scope| {
        for (fault, case) in cases {
            scope.spawn(move || Saboteur::run(fault, case));
        }
    });
}

fn losing<const N: usize>(kinds: [Kind; N], case: Case) -> [(Fault, Case); N] {
    kinds.map(|kind| (Fault::Lose(kind), case))
}

/// A stock program that listens on Linux.
struct Server {
    job: Job,
    pid: String,
    address: SocketAddr,
}

impl Server {
    fn start(line: String, port: u16) -> Self {
        let mut job = LINUX.start(format!("echo pid $$; exec {line}"));
        let pid = job.wait_for("pid ").replace("pid ", "");
        let listens = |line: &str| line.contains("LISTEN") && line.contains(&format!(":{port} "));
        eventually("Linux listens", || LINUX.run("rdma resource show cm_id").lines().any(listens));
        Self { job, pid, address: SocketAddr::new(LINUX.v4, port) }
    }

    fn rping(port: u16) -> Self {
        Self::start(format!("rping -s -V -a {} -p {port} -S 64", LINUX.v4), port)
    }

    fn signal(&self, name: &str) {
        LINUX.run(format!("kill -{name} {}", self.pid));
    }

    fn connect(&self, ours: &Saboteur) -> ibcm::Result<Connection> {
        ours.stack.connect_with(self.address, &options())
    }

    /// Pings this rping server, and disconnects.
    fn finish(self, connection: Connection) {
        rping::ping(&connection, 64);
        connection.close().unwrap();
        assert!(self.job.succeed().contains("server DISCONNECT EVENT"));
    }
}

fn listen(ours: &Saboteur) -> Listener {
    ours.stack.listen_with(ours.address, &options()).unwrap()
}

/// Serves the one ping of an rping client, which verifies it and leaves.
fn echo(connection: &Connection, client: Job) {
    let next_advert = || {
        let advert = connection.recv_timeout(TIMEOUT).unwrap().expect("rping stays connected");
        let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        Remote::new(number(&advert[..8]), number(&advert[8..12]) as u32, number(&advert[12..]))
    };
    let source = next_advert();
    let mut text = vec![0; source.length() as usize];
    connection.read(source, &mut text).unwrap();
    connection.send(&[0; 16]).unwrap();
    connection.write(next_advert(), &text).unwrap();
    // The client may be gone before it acknowledges this.
    connection.send(&[0; 16]).ok();
    assert!(client.succeed().contains("ping data: rdma-ping-0"));
    assert!(connection.wait_closed(TIMEOUT));
}

fn one_ping(ours: &Saboteur) -> Job {
    rping::client(ours.address, "-v -C 1")
}

#[track_caller]
fn assert_rejects(ours: &Saboteur, direction: Direction, reason: RejectReason) {
    let Message::Reject(reject) = ours.wait_for((direction, "REJ")) else { unreachable!() };
    assert_eq!(reject.reason, reason);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn our_client_survives_the_loss_of_each_message() {
    let kinds =
        [(Sent, "REQ"), (Received, "REP"), (Sent, "RTU"), (Sent, "DREQ"), (Received, "DREP")];
    at_once(losing(kinds, |ours| {
        let server = Server::rping(ours.address.port());
        let connection = server.connect(ours).unwrap();
        // rping cannot take data before its RTU.
        ours.wait_for((Sent, "RTU"));
        server.finish(connection);
        assert!(!ours.delivered((Received, "DREP")).is_empty());
    }));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn our_server_survives_the_loss_of_each_message() {
    let opening = losing([(Received, "REQ"), (Sent, "REP"), (Received, "RTU")], |ours| {
        let (listener, client) = (listen(ours), one_ping(ours));
        echo(&listener.accept_timeout(TIMEOUT).unwrap(), client);
    });
    // With no data to stand in for the RTU, only a second REP brings one.
    let kinds = [(Received, "RTU"), (Sent, "DREQ"), (Received, "DREP")];
    let closing = losing(kinds, |ours| {
        let (listener, ip, port) = (listen(ours), ours.address.ip(), ours.address.port());
        let client = LINUX.start(format!("ucmatose -s {ip} -p {port} -C 0"));
        let connection = listener.accept_timeout(TIMEOUT).unwrap();
        connection.wait_confirmed().unwrap();
        connection.close().unwrap();
        assert!(client.succeed().contains("test complete"));
        assert!(!ours.delivered((Received, "RTU")).is_empty());
        assert!(!ours.delivered((Received, "DREP")).is_empty());
    });
    at_once(opening.into_iter().chain(closing));
}

/// ucmatose waits for its DREP, whereas rping leaves before Linux would resend.
#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn linuxs_disconnect_survives_the_loss_of_each_message() {
    at_once(losing([(Received, "DREQ"), (Sent, "DREP")], |ours| {
        let port = ours.address.port();
        let server = Server::start(format!("ucmatose -b {} -p {port} -C 0", LINUX.v4), port);
        assert!(server.connect(ours).unwrap().wait_closed(TIMEOUT));
        assert!(server.job.succeed().contains("disconnected"));
        assert!(!ours.delivered((Sent, "DREP")).is_empty());
    }));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_lookup_survives_a_lost_answer() {
    /// The only port that udaddy uses.
    const PORT: u16 = 7174;
    let asking: Case = |ours| {
        // Linux forgets a lookup that it has answered, and takes the repeat for a second client.
        let server = Server::start(format!("udaddy -b {} -c 2 -C 0", LINUX.v4), PORT);
        let socket = Datagram::bind_with(&ours.stack, ours.address, &options()).unwrap();
        let peer = socket.look_up(server.address).unwrap();
        let Message::SidrReply(reply) = ours.wait_for((Received, "SIDR_REP")) else { panic!() };
        assert_eq!(peer.qpn(), reply.qpn);
        assert!(ours.delivered((Sent, "SIDR_REQ")).len() >= 2);
        server.job.succeed();
    };
    let answering: Case = |ours| {
        let socket = Datagram::bind(&ours.stack, (ours.address.ip(), PORT)).unwrap();
        let client = LINUX.start(format!("udaddy -s {} -C 1", ours.address.ip()));
        let (bytes, peer) = receive(&socket);
        socket.send_to(&bytes, &peer).unwrap();
        assert!(client.succeed().contains("data transfers complete"));
        assert!(ours.delivered((Received, "SIDR_REQ")).len() >= 2);
    };
    at_once([
        (Fault::Lose((Received, "SIDR_REP")), asking),
        (Fault::Lose((Sent, "SIDR_REP")), answering),
    ]);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn an_accept_later_than_the_retry_timer_is_covered_by_mra() {
    let linux_is_slow: Case = |ours| {
        let server = Server::rping(ours.address.port());
        server.signal("STOP");
        let address = server.address;
        let wake = || {
            ours.wait_for((Received, "MRA"));
            server.signal("CONT");
        };
        let ((), connection) = both(wake, || ours.stack.connect_with(address, &options()));
        server.finish(connection.unwrap());
        assert!(ours.delivered((Sent, "REQ")).len() >= 2);
    };
    let we_are_slow: Case = |ours| {
        let (listener, client) = (listen(ours), one_ping(ours));
        let request = listener.next_request_timeout(TIMEOUT).unwrap();
        let start = Instant::now();
        ours.wait_for((Sent, "MRA"));
        // The MRA came after one of Linux's resend intervals. If Linux ignored it, a third REQ
        // would come after the next.
        thread::sleep(start.elapsed().mul_f64(1.5));
        assert_eq!(ours.delivered((Received, "REQ")).len(), 2);
        echo(&request.accept().unwrap(), client);
    };
    at_once([linux_is_slow, we_are_slow].map(|case| (Fault::None, case)));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_peer_that_gives_up_is_heard() {
    let linuxs_client: Case = |ours| {
        let (listener, client) = (listen(ours), one_ping(ours));
        let request = listener.next_request_timeout(TIMEOUT).unwrap();
        drop(client);
        assert_rejects(ours, Received, RejectReason::Timeout);
        let refusal = request.accept().and_then(|connection| connection.wait_confirmed());
        assert!(matches!(refusal.unwrap_err().kind(), ErrorKind::Closed | ErrorKind::Rejected));
        let client = one_ping(ours);
        echo(&listener.accept_timeout(TIMEOUT).unwrap(), client);
    };
    let linuxs_server: Case = |ours| {
        let server = Server::rping(ours.address.port());
        server.signal("STOP");
        let address = server.address;
        let kill = || {
            ours.wait_for((Received, "MRA"));
            server.signal("KILL");
        };
        let ((), outcome) = both(kill, || ours.stack.connect_with(address, &options()));
        assert_eq!(outcome.unwrap_err().rejection().unwrap().reason, RejectReason::Consumer);
    };
    let our_client: Case = |ours| {
        let server = Server::rping(ours.address.port());
        server.signal("STOP");
        let hasty = options().timeout(Duration::from_secs(10));
        let error = ours.stack.connect_with(server.address, &hasty).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert_rejects(ours, Sent, RejectReason::Timeout);
        server.signal("CONT");
        assert_ne!(server.job.finish().0, 0);
        assert!(ours.delivered((Received, "REP")).is_empty(), "Linux ignored our REJ");
    };
    let our_server: Case = |ours| {
        let (listener, mut client) = (listen(ours), one_ping(ours));
        drop(listener.next_request_timeout(TIMEOUT).unwrap());
        client.wait_for("RDMA_CM_EVENT_REJECTED, error 28");
    };
    at_once([linuxs_client, linuxs_server, our_client, our_server].map(|case| (Fault::None, case)));
}

/// An end that is offered a queue pair to which it is already connected refuses it, and ends the
/// old connection.
#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_stale_connection_is_refused_and_ended() {
    fn as_client(ours: &Saboteur, refusal: Direction) {
        let [first, second] = [0, 1].map(|step| Server::rping(ours.address.port() + step));
        let old = first.connect(ours).unwrap();
        rping::ping(&old, 64);
        // A client that is refused tries once more, with another queue pair.
        assert_eq!(second.connect(ours).is_ok(), refusal == Received);
        assert_rejects(ours, refusal, RejectReason::StaleConnection);
        ours.wait_for((refusal, "DREQ"));
        assert!(old.wait_closed(TIMEOUT));
        assert!(first.job.finish().1.contains("server DISCONNECT EVENT"));
    }
    fn as_server(ours: &Saboteur, refusal: Direction) {
        let (listener, mut first) = (listen(ours), one_ping(ours));
        let old = listener.accept_timeout(TIMEOUT).unwrap();
        old.recv_timeout(TIMEOUT).unwrap().expect("rping sends its first advert");
        let mut second = one_ping(ours);
        if refusal == Sent {
            second.wait_for("RDMA_CM_EVENT_REJECTED, error 10");
        } else {
            let new = listener.accept_timeout(TIMEOUT);
            assert!(new.and_then(|new| new.wait_confirmed()).is_err());
        }
        assert_rejects(ours, refusal, RejectReason::StaleConnection);
        ours.wait_for((refusal, "DREQ"));
        first.wait_for("client DISCONNECT EVENT");
        drop(first);
        assert!(old.wait_closed(TIMEOUT));
    }
    let cases: [(Kind, Case); 4] = [
        ((Sent, "REQ"), |ours| as_client(ours, Received)),
        ((Received, "REP"), |ours| as_client(ours, Sent)),
        ((Received, "REQ"), |ours| as_server(ours, Sent)),
        ((Sent, "REP"), |ours| as_server(ours, Received)),
    ];
    at_once(cases.map(|(kind, case)| (Fault::ReuseQpn(kind), case)));
}
