//! The peers: UDP on loopback, with no headers, CRC or acknowledgements.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::c_int;

use crate::{MESSAGE, PING, Player, Waiting, pattern, time};

const MTU: usize = 4096;
/// With RoCE's base header and ICRC.
const DATAGRAM: usize = MTU + 16;
/// As many as fit in one call.
const SEGMENTS: usize = 15;

fn socket() -> UdpSocket {
    UdpSocket::bind("127.0.0.1:0").unwrap()
}

fn set(socket: &UdpSocket, name: c_int, value: c_int) {
    let (socket, size) = (socket.as_raw_fd(), size_of::<c_int>() as _);
    // SAFETY: the kernel only reads the value.
    let status =
        unsafe { libc::setsockopt(socket, libc::SOL_UDP, name, (&raw const value).cast(), size) };
    assert_eq!(status, 0);
}

/// One thread receives each call's datagrams at once, straight into their place.
pub fn stream(offload: bool) -> Vec<Duration> {
    let (sender, receiver) = (socket(), socket());
    if offload {
        set(&sender, libc::UDP_SEGMENT, DATAGRAM as c_int);
        set(&receiver, libc::UDP_GRO, 1);
    }
    let (to, source) = (receiver.local_addr().unwrap(), pattern(MESSAGE / MTU * DATAGRAM));
    let (mut target, call) = (vec![0; source.len()], DATAGRAM * if offload { SEGMENTS } else { 1 });
    let times = time(|| {
        for (from, into) in source.chunks(call).zip(target.chunks_mut(call)) {
            sender.send_to(from, to).unwrap();
            assert_eq!(receiver.recv(into).unwrap(), from.len());
        }
    });
    assert!(source == target);
    times
}

pub struct End(UdpSocket, SocketAddr);

pub fn players(waiting: Waiting) -> [End; 2] {
    let [ours, theirs] = [socket(), socket()];
    let [here, there] = [&ours, &theirs].map(|socket| {
        socket.set_nonblocking(waiting == Waiting::Polling).unwrap();
        socket.local_addr().unwrap()
    });
    [End(ours, there), End(theirs, here)]
}

impl Player for End {
    fn send(&mut self, ping: &[u8; PING]) {
        self.0.send_to(ping, self.1).unwrap();
    }

    fn receive(&mut self) -> [u8; PING] {
        let mut ping = [0; PING];
        while let Err(error) = self.0.recv_from(&mut ping) {
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
        }
        ping
    }
}
