//! The end of a selftest that answers.

use std::thread;

use ibcm::{Access, Connection, Datagram, ErrorKind, Listener, Request, Stack};

use super::protocol::{
    ACCEPT, ANSWER, GROUP, Greeting, LAST, MEMORY_SIZE, MESSAGE_SIZE, TIMEOUT, WRITE_TO,
    decode_remote, options, pattern,
};
use crate::Result;

pub struct Server {
    listener: Listener,
    is_member: bool,
}

impl Server {
    /// Its datagrams are served from now on, until the stack stops.
    pub fn new(stack: &Stack, listener: Listener) -> Result<Self> {
        let socket = Datagram::bind_with(stack, listener.local_address(), &options())?;
        let is_member = socket.join(GROUP).is_ok();
        thread::Builder::new().spawn(move || echo_datagrams(&socket))?;
        Ok(Self { listener, is_member })
    }

    /// Serves one connection at a time, up to a client's last.
    pub fn serve(self) -> Result<()> {
        loop {
            let request = self.listener.next_request()?;
            // A listener by GID sees the IP header too.
            let asks = |for_what: &[u8]| {
                request.private_data().windows(for_what.len()).any(|it| it == for_what)
            };
            let is_last = asks(LAST);
            let outcome = match is_last || asks(ACCEPT) {
                true => self.answer(request),
                false => request.reject(ANSWER),
            };
            match outcome {
                _ if is_last => return Ok(()),
                Err(error) if error.kind() != ErrorKind::Stopped => tracing::warn!("{error}"),
                other => other?,
            }
        }
    }

    fn answer(&self, request: Request) -> ibcm::Result<()> {
        let connection: Connection = request.options(&options().private_data(ANSWER))?.accept()?;
        let has_atomics = connection.domain().device().limits().atomics;
        let atomics = if has_atomics { Access::REMOTE_ATOMIC } else { Access::empty() };
        let memory = connection
            .domain()
            .expose(MEMORY_SIZE, Access::REMOTE_READ | Access::REMOTE_WRITE | atomics)?;
        connection.send(
            &Greeting { memory: memory.remote(), has_atomics, is_member: self.is_member }.encode(),
        )?;
        while let Some(message) = connection.recv_timeout(TIMEOUT)? {
            if let Some(remote) = message.strip_prefix(WRITE_TO).and_then(decode_remote) {
                connection.write(remote, &pattern(MESSAGE_SIZE))?;
            }
            connection.send(&message)?;
        }
        Ok(())
    }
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
