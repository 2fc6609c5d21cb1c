//! Test code at both ends at once, with a TCP line between them to keep in step.

use std::fmt::Display;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::{env, thread};

use ibcm::{Remote, Stack};
use ibcm_tests::{TIMEOUT, both};

use super::{BARE, BRIDGE, RXE, SOFT, eventually};

/// Tells the guest where the bridge awaits its line.
const PARTNER: &str = "LAB_PARTNER";

/// One end.
pub struct Side {
    pub stack: Stack,
    pub ip: IpAddr,
    pub is_soft: bool,
    line: TcpStream,
}

/// Runs `server` beside `client` three times: on rxe and rxe, on rxe and the soft device, and the
/// other way round. The test must do nothing else.
pub fn duet(server: impl Fn(&Side) + Sync, client: impl Fn(&Side) + Sync) {
    duet_behind("", server, client);
}

/// Runs both sides, with the guest's process started by `wrapper`.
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

    pub fn tell(&self, number: u64) {
        (&self.line).write_all(&number.to_be_bytes()).unwrap();
    }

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

    /// Where the other side has just begun to listen.
    pub fn server(&self) -> SocketAddr {
        (self.line.peer_addr().unwrap().ip(), self.hear() as u16).into()
    }
}
