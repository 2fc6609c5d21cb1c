//! A minimal client of RDMA netlink (nldev), the interface behind `rdma resource`.
//!
//! It has only the commands that `owners` needs: those for devices, queue pairs and protection
//! domains. The numbers are from Linux's `rdma/rdma_netlink.h`.

use std::io;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NlasIterator};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_RDMA;
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::addr::netlink::unexpected;

/// `RDMA_NL_NLDEV`, shifted to its place in a message's type.
const NLDEV: u16 = 5 << 10;

#[derive(Clone, Copy)]
pub(crate) enum Command {
    Device = 1,
    QueuePair = 10,
    Domain = 14,
}

#[derive(Clone, Copy)]
pub(crate) enum Attribute {
    DeviceIndex = 1,
    DeviceName = 2,
    /// A port's number. In the description of a device, it is the number of ports.
    Port = 3,
    QueuePairs = 19,
    Qpn = 21,
    Thread = 28,
    KernelName = 29,
    Domains = 46,
    Domain = 60,
    Context = 64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    sender: u32,
}

/// The attributes of an answer, or of one entry in it.
#[derive(Clone, Copy)]
pub(crate) struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    fn all(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        NlasIterator::new(self.0).map_while(Result::ok).map(|attribute| {
            let (kind, length) = (attribute.kind(), usize::from(attribute.length()));
            (kind, &attribute.into_inner()[4..length])
        })
    }

    fn get(self, wanted: Attribute) -> Option<&'a [u8]> {
        self.all().find(|(kind, _)| *kind == wanted as u16).map(|(_, value)| value)
    }

    /// Finds several attributes in one pass.
    pub fn several<const N: usize>(self, wanted: [Attribute; N]) -> [Option<&'a [u8]>; N] {
        let mut values = [None; N];
        for (kind, value) in self.all() {
            if let Some(index) = wanted.iter().position(|&it| it as u16 == kind) {
                values[index].get_or_insert(value);
            }
        }
        values
    }

    pub fn number(self, wanted: Attribute) -> Option<u32> {
        number(self.get(wanted))
    }

    pub fn text(self, wanted: Attribute) -> Option<&'a [u8]> {
        self.get(wanted)?.split(|&byte| byte == 0).next()
    }

    pub fn entries(self, table: Attribute) -> impl Iterator<Item = Self> {
        Self(self.get(table).unwrap_or_default()).all().map(|(_, entry)| Self(entry))
    }
}

/// An attribute's value as a number.
pub(crate) fn number(value: Option<&[u8]>) -> Option<u32> {
    u32::read_from_bytes(value?).ok()
}

pub(crate) struct Nldev {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Nldev {
    /// `None` if the kernel has no RDMA.
    pub fn open() -> io::Result<Option<Self>> {
        let socket = match Socket::new(NETLINK_RDMA) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::PROTONOSUPPORT) => {
                return Ok(None);
            }
            outcome => outcome?,
        };
        // The kernel has answered by the time that a send returns.
        socket.set_non_blocking(true)?;
        Ok(Some(Self { socket, sequence: 0, buffer: Vec::with_capacity(32 * 1024) }))
    }

    /// Asks for the one thing that `keys` name.
    pub fn get<T>(
        &mut self,
        command: Command,
        keys: &[(Attribute, u32)],
        read: impl Fn(Attributes<'_>) -> T,
    ) -> io::Result<T> {
        self.query(command, 0, keys, |response| Some(read(response)))?.ok_or_else(unexpected)
    }

    /// Dumps all objects of a kind, and returns the first for which `pick` gives a value.
    pub fn find<T>(
        &mut self,
        command: Command,
        keys: &[(Attribute, u32)],
        pick: impl FnMut(Attributes<'_>) -> Option<T>,
    ) -> io::Result<Option<T>> {
        self.query(command, NLM_F_DUMP, keys, pick)
    }

    fn query<T>(
        &mut self,
        command: Command,
        flags: u16,
        keys: &[(Attribute, u32)],
        mut pick: impl FnMut(Attributes<'_>) -> Option<T>,
    ) -> io::Result<Option<T>> {
        self.sequence = self.sequence.wrapping_add(1);
        let header = Header {
            length: (size_of::<Header>() + 8 * keys.len()) as u32,
            kind: NLDEV | command as u16,
            flags: NLM_F_REQUEST | flags,
            sequence: self.sequence,
            sender: 0,
        };
        self.buffer.clear();
        self.buffer.extend(header.as_bytes());
        for &(kind, value) in keys {
            self.buffer.extend([8, kind as u16].as_bytes().iter().chain(value.as_bytes()));
        }
        self.socket.send(&self.buffer, 0)?;

        // A dump is read to its end, as a socket can have only one under way.
        let mut found = None;
        loop {
            self.buffer.clear();
            let (_, sender) = self.socket.recv_from(&mut self.buffer, 0)?;
            // Any process can write to this socket, so only the kernel's messages (port 0) count.
            let mut rest = if sender.port_number() == 0 { &self.buffer[..] } else { &[] };
            while let Ok((header, _)) = Header::read_from_prefix(rest) {
                let length = header.length as usize;
                let body = rest.get(size_of::<Header>()..length).ok_or_else(unexpected)?;
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
                match header.kind {
                    _ if header.sequence != self.sequence => {}
                    NLMSG_DONE | NLMSG_ERROR => {
                        return match i32::read_from_prefix(body) {
                            Ok((code @ ..0, _)) => Err(io::Error::from_raw_os_error(-code)),
                            _ => Ok(found),
                        };
                    }
                    _ if flags == NLM_F_DUMP => found = found.or_else(|| pick(Attributes(body))),
                    _ => return Ok(pick(Attributes(body))),
                }
            }
        }
    }
}
