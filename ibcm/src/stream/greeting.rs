//! A stream's handshake. Each end's private data is a greeting, and then the program's own bytes.
//! The greeting keeps a stream from being connected to a peer that speaks another protocol.

use std::time::Duration;

use ibcm_mad::cm::IpHeader;

use super::flow::foreign;
use super::{Flow, Stream};
use crate::connection::{Handshake, Shared};
use crate::{
    Connection, Error, ErrorKind, Listener, Options, Pending, Request, Result, Stack, ToAddresses,
};

/// By AF_IB, a client puts zeros before this, where the IP header would be.
const GREETING: &[u8] = b"ibcm stream 1\n";
/// The private data of a request after its IP header, and that of a reply.
const REQUEST_ROOM: usize = 56;
const REPLY_ROOM: usize = 196;

/// The program's part of a peer's private data, if that peer is a stream.
pub(crate) fn after_greeting(private_data: &[u8]) -> Option<&[u8]> {
    let after_header = || private_data.get(IpHeader::SIZE..)?.strip_prefix(GREETING);
    private_data.strip_prefix(GREETING).or_else(after_header)
}

fn require_fit(private_data: &[u8], room: usize) -> Result<()> {
    let (length, most) = (private_data.len(), room - GREETING.len());
    if length > most {
        let cause = format!("the private data is {length} bytes, but a stream carries {most} here");
        return Err(Error::new(ErrorKind::InvalidInput, cause));
    }
    Ok(())
}

/// The options to connect a stream with.
pub(crate) fn client_options(options: &Options) -> Result<Options> {
    require_fit(&options.private_data, REQUEST_ROOM)?;
    let mut options = options.clone();
    options.for_stream = true;
    Ok(options)
}

/// Makes a client's queues.
pub(crate) fn prepare(handshake: &mut Handshake) -> Result<Shared<Flow>> {
    let header = if handshake.peer.ip().is_some() { &[][..] } else { &[0; IpHeader::SIZE] };
    handshake.options.private_data = [header, GREETING, &handshake.options.private_data].concat();
    Flow::open(handshake)
}

pub(crate) fn require_greeting<Q>(connection: Connection<Q>) -> Result<Connection<Q>> {
    if !connection.private_data().starts_with(GREETING) {
        let error = foreign("the server speaks another protocol");
        return Err(error.during("connect to", connection.peer_address()));
    }
    Ok(connection)
}

impl Stack {
    /// Opens a byte stream to a listener that [accepts one](Listener::accept_stream). The options'
    /// private data may have 42 bytes. Their settings for messages and RNR retries do not apply.
    ///
    /// It fails as [`Stack::connect_with`] does, or with [`ErrorKind::Protocol`] if the server
    /// accepts but is no stream.
    pub fn connect_stream(&self, peer: impl ToAddresses, options: &Options) -> Result<Stream> {
        require_greeting(self.dial(peer, &client_options(options)?, prepare)?).map(Stream::new)
    }
}

impl Stream {
    /// The bytes of the peer's program from the handshake, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        after_greeting(self.connection.private_data()).unwrap_or_default()
    }
}

impl Listener {
    /// Waits for a client that asks for a byte stream, and refuses any others meanwhile.
    ///
    /// It fails as [`accept`](Self::accept) does.
    pub fn accept_stream(&self) -> Result<Stream> {
        self.accept_stream_timeout(Duration::MAX)
    }

    /// Accepts a stream, or fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn accept_stream_timeout(&self, timeout: Duration) -> Result<Stream> {
        self.first_accepted(timeout, Request::accept_stream)
    }

    /// Accepts a stream if a client waits, or fails with [`ErrorKind::WouldBlock`].
    pub fn try_accept_stream(&self) -> Result<Stream> {
        self.accept_stream_timeout(Duration::ZERO).map_err(Error::of_try)
    }
}

impl Request {
    /// If the client asks for a byte stream: its program's 42 bytes, padded with zeros.
    pub fn stream_private_data(&self) -> Option<&[u8]> {
        after_greeting(self.private_data())
    }

    /// Accepts a request for a byte stream, or refuses any other with [`ErrorKind::Protocol`]. The
    /// options' private data may have 182 bytes.
    ///
    /// If it has more, this fails with [`ErrorKind::InvalidInput`], and otherwise as
    /// [`accept`](Self::accept) does.
    pub fn accept_stream(self) -> Result<Stream> {
        self.accept_flow().map(Stream::new)
    }

    pub(crate) fn accept_flow(mut self) -> Result<Connection<Shared<Flow>>> {
        if self.stream_private_data().is_none() {
            let error = self.failed(foreign("the client speaks another protocol"));
            self.reject(GREETING)?;
            return Err(error);
        }
        let reply = [GREETING, &self.handshake.options.private_data].concat();
        let flow = require_fit(&self.handshake.options.private_data, REPLY_ROOM)
            .and_then(|()| Flow::open(&mut self.handshake))
            .map_err(|error| self.failed(error))?;
        Pending::new(self, flow).private_data(&reply).accept_unconfirmed()
    }
}
