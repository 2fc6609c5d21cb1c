//! Runs a test's server and client code at once, at the two ends of a connection.
//!
//! The test runs on the bridge with the soft device, and starts itself again on bare1 with rxe. The
//! two sides keep in step, and exchange ports and keys, over a TCP connection.

use std::fmt::Display;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::{env, thread};

use ibcm::{Remote, Stack};
use ibcm_tests::{TIMEOUT, both};

use super::{BARE, BRIDGE, RXE, SOFT, eventually};

/// The variable that gives the guest the address of the bridge's TCP listener.
const PARTNER: &str = "LAB_PARTNER";

/// One end of the test: its stack, its address, and the TCP connection to the other end.
pub struct Side {
    pub stack: Stack,
    pub ip: IpAddr,
    pub is_soft: bool,
    line: TcpStream,
}

/// Runs `server` beside `client` three times: both on rxe, then the server on rxe and the client on
/// the soft device, and then the other way round. The test must do nothing else, because it is
/// started again on the guest.
pub fn duet(server: impl Fn(&Side) + Sync, client: impl Fn(&Side) + Sync) {
    duet_behind("", server, client);
}

/// Does what [`duet`] does, but starts the guest's process behind the command `wrapper`.
pub fn duet_behind(
    wrapper: impl Display,
    server: impl Fn(&Side) + Sync,
    client: impl Fn(&Side) + Sync,
) {
    let Ok(partner) = env::var(PARTNER) else {
        let listener = TcpListener::bind((BRIDGE.v4, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        let guest = BARE.start_test(format!("{PARTNER}={address} {wrapper}"));
        let soft = Stack::on(SOFT.name).unwrap();
        return thread::scope(|scope| {
            scope.spawn(|| {
                let side = Side::new(&soft, accept(&listener));
                side.play(&client);
                side.play(&server);
            });
            guest.pass();
        });
    };
    let rxe = Stack::on(RXE.name).unwrap();
    let side = Side::new(&rxe, TcpStream::connect(partner).unwrap());
    let listener = TcpListener::bind((BARE.v4, 0)).unwrap();
    let near = Side::new(&rxe, TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    let (far, (server, client)) = (Side::new(&rxe, accept(&listener)), (&server, &client));
    println!("rxe serves rxe");
    both(move || { near }.play(server), move || far.play(client));
    println!("rxe serves the soft device");
    side.play(server);
    println!("the soft device serves rxe");
    side.play(client);
}

fn accept(listener: &TcpListener) -> TcpStream {
    listener.set_nonblocking(true).unwrap();
    let mut line = None;
    eventually("the other side starts", || {
        line = listener.accept().ok();
        line.is_some()
    });
    line.unwrap().0
}

impl Side {
    fn new(stack: &Stack, line: TcpStream) -> Self {
        line.set_nodelay(true).unwrap();
        line.set_read_timeout(Some(TIMEOUT)).unwrap();
        let ip = line.local_addr().unwrap().ip();
        Self { stack: stack.clone(), ip, is_soft: ip == SOFT.ip, line }
    }

    fn play(&self, part: impl Fn(&Self)) {
        self.meet();
        part(self);
        self.meet();
    }

    /// Sends a number, which the other side reads with `hear`.
    pub fn tell(&self, number: u64) {
        (&self.line).write_all(&number.to_be_bytes()).unwrap();
    }

    /// Waits for the next number from the other side's `tell`.
    #[track_caller]
    pub fn hear(&self) -> u64 {
        let mut number = [0; 8];
        (&self.line).read_exact(&mut number).expect("the other side goes on");
        u64::from_be_bytes(number)
    }

    /// Waits until the other side calls this too.
    #[track_caller]
    pub fn meet(&self) {
        self.tell(u64::MAX);
        assert_eq!(self.hear(), u64::MAX, "the two sides are out of step");
    }

    pub fn tell_remote(&self, remote: Remote) {
        for number in [remote.address(), remote.key().into(), remote.length()] {
            self.tell(number);
        }
    }

    #[track_caller]
    pub fn hear_remote(&self) -> Remote {
        Remote::new(self.hear(), self.hear() as u32, self.hear())
    }

    /// Listens, and tells the other side where.
    pub fn listen(&self, options: &ibcm::Options) -> ibcm::Listener {
        let listener = self.stack.listen_with((self.ip, 0), options).unwrap();
        self.tell(listener.local_address().port().into());
        listener
    }

    /// Waits until the other side has called `listen`, and returns its listener's address.
    pub fn server(&self) -> SocketAddr {
        (self.line.peer_addr().unwrap().ip(), self.hear() as u16).into()
    }
}
