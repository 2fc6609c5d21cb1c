//! The kernel's routing socket.

use std::io;

use ibcm_sys::Private;
use netlink_packet_core::{NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

/// Opens a routing socket that never blocks.
pub(crate) fn open() -> io::Result<Private<Socket>> {
    let mut socket = Private::open(|| Socket::new(NETLINK_ROUTE))?;
    socket.bind_auto()?;
    socket.set_non_blocking(true)?;
    Ok(socket)
}

/// Sends one request, and reads its response. The kernel has answered by the time that the send
/// returns.
pub(crate) fn query(
    socket: &Socket,
    request: RouteNetlinkMessage,
) -> io::Result<RouteNetlinkMessage> {
    let mut message = NetlinkMessage::new(NetlinkHeader::default(), request.into());
    message.header.flags = NLM_F_REQUEST;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    socket.send(&bytes, 0)?;
    read(socket)
}

pub(crate) fn read(socket: &Socket) -> io::Result<RouteNetlinkMessage> {
    let mut bytes = Vec::with_capacity(32 * 1024);
    socket.recv(&mut bytes, 0)?;
    match NetlinkMessage::deserialize(&bytes).map_err(io::Error::other)?.payload {
        NetlinkPayload::InnerMessage(response) => Ok(response),
        NetlinkPayload::Error(error) => Err(error.to_io()),
        _ => Err(unexpected()),
    }
}

pub(crate) fn unexpected() -> io::Error {
    io::Error::other("unexpected answer from netlink")
}
