//! The server of `selftest`. It runs on a thread beside the `checks`, or on a second host with
//! `--listen`, and echoes messages and datagrams as `protocol` describes.

use std::collections::HashMap;
use std::thread;

use ibcm::{Access, Address, Connection, Datagram, ErrorKind, Listener, Request, Stack};

use super::protocol::{
    ACCEPT, ANSWER, GROUP, Greeting, LAST, MEMORY_SIZE, MESSAGE_SIZE, TIMEOUT, WRITE_TO,
    decode_remote, options, pattern,
};
use crate::Result;

pub struct Server {
    stack: Stack,
    listener: Listener,
    /// The addresses at which datagrams are served, and whether each has joined the group.
    is_member: HashMap<Address, bool>,
}

impl Server {
    pub fn new(stack: &Stack, listener: Listener) -> Self {
        Self { stack: stack.clone(), listener, is_member: HashMap::new() }
    }

    /// Starts a thread that echoes datagrams at an address, unless one runs. Returns whether its
    /// socket has joined the group. A socket belongs to one port, so each address needs its own.
    fn serve_datagrams(&mut self, address: Address) -> Result<bool> {
        if let Some(&is_member) = self.is_member.get(&address) {
            return Ok(is_member);
        }
        let socket = Datagram::bind_with(&self.stack, address, &options())?;
        let is_member = socket.join(GROUP).is_ok();
        thread::Builder::new().spawn(move || echo_datagrams(&socket))?;
        self.is_member.insert(address, is_member);
        Ok(is_member)
    }

    /// Serves one connection at a time, up to a client's last.
    pub fn serve(mut self) -> Result<()> {
        loop {
            let request = self.listener.next_request()?;
            // A listener by GID sees the IP header too.
            let asks = |for_what: &[u8]| {
                request.private_data().windows(for_what.len()).any(|it| it == for_what)
            };
            let is_last = asks(LAST);
            let outcome = match is_last || asks(ACCEPT) {
                true => {
                    let is_member = self.serve_datagrams(request.local_address());
                    answer(
                        request,
                        is_member.inspect_err(|error| tracing::warn!("{error}")).unwrap_or(false),
                    )
                }
                false => request.reject(ANSWER),
            };
            match outcome {
                _ if is_last => return Ok(()),
                Err(error) if error.kind() != ErrorKind::Stopped => tracing::warn!("{error}"),
                other => other?,
            }
        }
    }
}

fn answer(request: Request, is_member: bool) -> ibcm::Result<()> {
    let connection: Connection = request.options(&options().private_data(ANSWER))?.accept()?;
    let has_atomics = connection.domain().device().limits().atomics;
    let atomics = if has_atomics { Access::REMOTE_ATOMIC } else { Access::empty() };
    let memory = connection
        .domain()
        .expose(MEMORY_SIZE, Access::REMOTE_READ | Access::REMOTE_WRITE | atomics)?;
    let greeting = Greeting { memory: memory.remote(), has_atomics, is_member };
    connection.send_timeout(&greeting.encode(), TIMEOUT)?;
    while let Some(message) = connection.recv_timeout(TIMEOUT)? {
        if let Some(remote) = message.strip_prefix(WRITE_TO).and_then(decode_remote) {
            connection.write_timeout(remote, &pattern(MESSAGE_SIZE), TIMEOUT)?;
        }
        connection.send_timeout(&message, TIMEOUT)?;
    }
    Ok(())
}

fn echo_datagrams(socket: &Datagram) {
    let mut bytes = vec![0; socket.mtu()];
    while let Ok((length, sender)) = socket.recv_from(&mut bytes) {
        // Two servers in the group must not answer each other.
        if !bytes[..length].starts_with(ANSWER) {
            let reply = [ANSWER, &bytes[..length]].concat();
            socket.send_to(&reply, &sender).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
    }
}
