//! One of ibsim's ten client slots, and the control requests that read its port's state.
//!
//! A client has two Unix sockets. `IbsimPort` makes its requests on the control socket, and
//! `worker` uses the other for packets.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use ibcm_sys::{Mutex, Private};
use rustix::net::{RecvFlags, recv};

use super::IbsimError;
use super::packet::{Packet, SM_INFO, field};

const MAGIC: u32 = 0xdead_beef;
const HEADER: usize = 16;
const DATA: usize = 64;
const MAX_NAME_LENGTH: usize = 31;
const REFUSAL: u32 = 0;
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum ControlType {
    Connect = 1,
    Disconnect = 2,
    NodeInfo = 7,
    PortInfo = 8,
    Pkeys = 10,
}

pub struct Client {
    control: Mutex<Private<UnixDatagram>>,
    pub packets: Private<UnixDatagram>,
    index: u32,
}

impl Client {
    /// Becomes the one client that gets the node's requests.
    pub fn take_node(subnet: &str, node: &str) -> Result<Self, IbsimError> {
        // An empty name would mean the simulator's default node.
        if !(1..=MAX_NAME_LENGTH).contains(&node.len()) || node.contains('\0') {
            return Err(IbsimError::NoSuchNode(node.into()));
        }
        let failed = |cause: io::Error| match cause.kind() {
            ErrorKind::ConnectionRefused => {
                IbsimError::NoSimulator { node: node.into(), subnet: subnet.into() }
            }
            _ => IbsimError::System { node: node.into(), cause },
        };
        let connect = |takes_requests| Self::connect(subnet, node, takes_requests).map_err(failed);
        if let Some(client) = connect(true)? {
            return Ok(client);
        }
        let second = connect(false)?.ok_or_else(|| IbsimError::NoSuchNode(node.into()))?;
        second.probe_owner().map_err(failed)?;
        connect(true)?.ok_or_else(|| IbsimError::NodeTaken(node.into()))
    }

    fn connect(subnet: &str, node: &str, takes_requests: bool) -> io::Result<Option<Self>> {
        let address = |name: &str| SocketAddr::from_abstract_name(format!("{subnet}:{name}\0"));
        // Other clients use their process IDs, which are lower.
        let id: u32 = rand::random_range(1 << 23..1 << 31);
        let control = Private::open(|| UnixDatagram::bind_addr(&address(&format!("ctl{id}"))?))?;
        let packets = Private::open(|| UnixDatagram::bind_addr(&address(&format!("in{id}"))?))?;
        control.set_read_timeout(Some(TIMEOUT))?;
        control.set_write_timeout(Some(TIMEOUT))?;
        control.connect_addr(&address("ctl")?)?;
        packets.set_nonblocking(true)?;

        let mut request = [id, 0, takes_requests.into()].map(u32::to_ne_bytes).concat();
        request.extend(node.as_bytes());
        let Some(reply) = exchange(&control, 0, ControlType::Connect, &request)? else {
            return Ok(None);
        };
        let index = u32::from_ne_bytes(field(&reply, 0));
        let client = Self { control: Mutex::new(control), packets, index };
        client.packets.connect_addr(&address(&format!("out{index}"))?)?;
        Ok(Some(client))
    }

    /// Sends a harmless request to the client that has the node. ibsim finds out that a client is
    /// dead, and frees its slot, only when it has something for it.
    fn probe_owner(self) -> io::Result<()> {
        self.packets.send(Packet::local_get(SM_INFO).bytes())?;
        // Each of the simulator's rounds takes a control request and then a packet.
        self.control(ControlType::NodeInfo).map(drop)
    }

    pub fn control(&self, control_type: ControlType) -> io::Result<[u8; DATA]> {
        let control = self.control.try_lock_for(TIMEOUT).ok_or_else(timed_out)?;
        exchange(&control, self.index, control_type, &[])?
            .ok_or_else(|| io::Error::other("the simulator has dropped this port; open it again"))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // The simulator may be gone.
        let _ = self.control(ControlType::Disconnect);
        // If it did not get that, it must not wait for us to read.
        let _ = self.packets.shutdown(Shutdown::Both);
    }
}

fn timed_out() -> io::Error {
    let message = "the simulator does not answer; resume or end any stopped client of it";
    io::Error::new(ErrorKind::TimedOut, message)
}

/// Makes one control request. Returns the answer's data, or `None` for a refusal.
fn exchange(
    control: &UnixDatagram,
    index: u32,
    control_type: ControlType,
    data: &[u8],
) -> io::Result<Option<[u8; DATA]>> {
    let mut message =
        [MAGIC, index, control_type as u32, DATA as u32].map(u32::to_ne_bytes).concat();
    message.extend(data);
    message.resize(HEADER + DATA, 0);
    let mut reply = [0; HEADER + DATA];
    // Discard any answers that came too late for earlier requests.
    while recv(control, &mut reply, RecvFlags::DONTWAIT).is_ok() {}
    retry_interrupted(|| control.send(&message))?;
    loop {
        let whole = retry_interrupted(|| control.recv(&mut reply))? == reply.len();
        match u32::from_ne_bytes(field(&reply, 8)) {
            REFUSAL if whole => return Ok(None),
            kind if whole && kind == control_type as u32 => return Ok(Some(field(&reply, HEADER))),
            _ => {}
        }
    }
}

fn retry_interrupted(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        return match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(timed_out()),
            result => result,
        };
    }
}
