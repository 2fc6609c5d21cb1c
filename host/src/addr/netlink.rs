//! Requests and dumps on the kernel's routing socket (rtnetlink). `routes`, `neighbours` and
//! `changes` are built on these calls.

use std::io;

use ibcm_sys::Private;
use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload,
};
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
    send(socket, request, NLM_F_REQUEST)?;
    read(socket)
}

/// Asks for a list. An entry that cannot be parsed is left out.
pub(crate) fn dump(
    socket: &Socket,
    request: RouteNetlinkMessage,
) -> io::Result<Vec<RouteNetlinkMessage>> {
    send(socket, request, NLM_F_REQUEST | NLM_F_DUMP)?;
    let (mut entries, mut bytes) = (Vec::new(), Vec::with_capacity(32 * 1024));
    loop {
        bytes.clear();
        socket.recv(&mut bytes, 0)?;
        let mut rest = &bytes[..];
        while let Some(&length) = rest.first_chunk() {
            match NetlinkMessage::deserialize(rest).map(|message| message.payload) {
                Ok(NetlinkPayload::InnerMessage(entry)) => entries.push(entry),
                Ok(NetlinkPayload::Done(_)) => return Ok(entries),
                Ok(NetlinkPayload::Error(error)) => return Err(error.to_io()),
                _ => {}
            }
            let length = u32::from_ne_bytes(length).max(1).next_multiple_of(4);
            rest = rest.get(length as usize..).unwrap_or_default();
        }
    }
}

fn send(socket: &Socket, request: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
    let mut message = NetlinkMessage::new(NetlinkHeader::default(), request.into());
    message.header.flags = flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    socket.send(&bytes, 0).map(drop)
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
