//! The one-line summary of a MAD that `ladder` and `json` print, and the formats for times and
//! private data that they share with `diagnosis`.

use std::fmt::{self, Display, Formatter};
use std::net::SocketAddr;
use std::time::Duration;

use ibcm_mad::ServiceId;
use ibcm_mad::cm::{IpHeader, Message, PortSpace, SidrStatus};
use ibcm_mad::sa::{Method, Records, SaMad, Status};

use crate::content::{Content, Header, unpadded};
use crate::nvme;

/// A length of time, to three or four digits.
pub struct Span(pub Duration);

impl Display for Span {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0.as_micros() {
            micros @ ..1000 => write!(f, "{micros} us"),
            micros @ ..1_000_000 => write!(f, "{}.{} ms", micros / 1000, micros % 1000 / 100),
            _ => write!(f, "{}.{:02} s", self.0.as_secs(), self.0.subsec_millis() / 10),
        }
    }
}

/// A QPN or PSN, as those types show themselves. `{:#08x}` pads with one zero at a time, which is
/// slow enough to count in `decode`.
struct Hex24(u32);

impl Display for Hex24 {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut text = *b"0x000000";
        for (place, digit) in text[2..].iter_mut().rev().enumerate() {
            *digit = b"0123456789abcdef"[(self.0 >> (4 * place) & 15) as usize];
        }
        f.write_str(str::from_utf8(&text).map_err(|_| fmt::Error)?)
    }
}

pub struct Hex<'a>(pub &'a [u8]);

impl Display for Hex<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let digits = self.0.iter().flat_map(|byte| [byte >> 4, byte & 15]);
        f.write_str(&digits.flat_map(|it| char::from_digit(it.into(), 16)).collect::<String>())
    }
}

/// A peer's bytes, safe for a terminal: quoted if they are text, and else in hex.
pub struct Private<'a>(pub &'a [u8]);

impl Display for Private<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let bytes = unpadded(self.0);
        if bytes.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) {
            write!(f, "\"{}\"", bytes.escape_ascii())
        } else {
            write!(f, "0x{}", Hex(bytes))
        }
    }
}

/// The port space of a service ID, if it is one of rdma_cm's.
pub fn port_space(service: ServiceId) -> Option<PortSpace> {
    let space = PortSpace::from(u16::try_from(service.0 >> 16).ok()?);
    (!matches!(space, PortSpace::Unknown(_))).then_some(space)
}

/// rdma_cm's header, if there is one, and the user's bytes.
pub fn split_private(service: ServiceId, data: &[u8]) -> (Option<IpHeader>, &[u8]) {
    match IpHeader::parse(data) {
        Ok((header, rest)) if port_space(service).is_some() => (Some(header), rest),
        _ => (None, data),
    }
}

fn service(f: &mut Formatter<'_>, id: ServiceId, data: &[u8]) -> fmt::Result {
    match (port_space(id), split_private(id, data)) {
        (Some(space), (Some(header), rest)) => {
            write!(f, "{space} {}", SocketAddr::new(header.destination, id.port()))?;
            let queue = (id.port() == nvme::PORT).then(|| nvme::queue(rest)).flatten();
            queue.map_or(Ok(()), |queue| write!(f, ", {queue}"))
        }
        _ => write!(f, "service {id}"),
    }
}

pub struct Attribute(pub u16);

impl Display for Attribute {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            0x01 => "ClassPortInfo",
            0x02 => "Notice",
            0x03 => "InformInfo",
            0x11 => "NodeRecord",
            0x12 => "PortInfoRecord",
            0x30 => "GUIDInfoRecord",
            0x31 => "ServiceRecord",
            0x35 => "PathRecord",
            0x38 => "MCMemberRecord",
            other => return write!(f, "attribute {other:#06x}"),
        })
    }
}

pub struct Summary<'a>(pub &'a Content, pub &'a [u8; 256]);

impl Display for Summary<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            Content::Cm(mad) => cm(f, &mad.message),
            Content::Sa(mad) => sa(f, mad),
            Content::Transfer { segment, whole: Some(Ok(mad)), .. } => {
                write!(f, "segment {segment}, the last of ")?;
                sa(f, mad)
            }
            Content::Transfer { segment, .. } => write!(f, "segment {segment}"),
            Content::Malformed(error) => error.fmt(f),
            Content::Foreign => {
                let Header { method, attribute, status, .. } = Header::of(self.1);
                write!(f, "method {method:#04x}, attribute {attribute:#06x}, status {status:#06x}")
            }
        }
    }
}

fn cm(f: &mut Formatter<'_>, message: &Message) -> fmt::Result {
    match message {
        Message::Request(it) => {
            service(f, it.service_id, &it.private_data)?;
            write!(
                f,
                ", {} QP {}, PSN {}, MTU {}",
                it.transport,
                Hex24(it.qpn.0),
                Hex24(it.starting_psn.0),
                it.mtu
            )
        }
        Message::Mra(it) => {
            write!(f, "wait up to {} more", Span(it.service_timeout.duration()))
        }
        Message::Reject(it) => write!(f, "reason {}, {}", u16::from(it.reason), it.reason),
        Message::Reply(it) if it.qpn.0 == 0 && it.eecn != 0 => {
            write!(f, "accepted, XRC QP {}, PSN {}", ibcm_mad::Qpn(it.eecn), it.starting_psn)
        }
        Message::Reply(it) => {
            write!(f, "accepted, QP {}, PSN {}", Hex24(it.qpn.0), Hex24(it.starting_psn.0))
        }
        Message::Rtu(_) => f.write_str("ready to use"),
        Message::DisconnectRequest(it) => write!(f, "disconnect QP {}", Hex24(it.receiver_qpn.0)),
        Message::DisconnectReply(_) => f.write_str("disconnected"),
        Message::SidrRequest(it) => service(f, it.service_id, &it.private_data),
        Message::SidrReply(it) if it.status == SidrStatus::Success => {
            write!(f, "QP {}, Q_Key {:#010x}", it.qpn, it.qkey)
        }
        Message::SidrReply(it) => it.status.fmt(f),
        Message::LoadAlternatePath(it) => write!(f, "alternate path to {}", it.path.remote_gid),
        Message::AlternatePathResponse(it) => it.status.fmt(f),
    }
}

fn sa(f: &mut Formatter<'_>, mad: &SaMad) -> fmt::Result {
    Attribute(mad.records.attribute()).fmt(f)?;
    if mad.status != Status::Success {
        return write!(f, ": {}", mad.status);
    }
    match &mad.records {
        Records::Paths(paths) if paths.is_empty() => f.write_str(": none"),
        Records::Paths(paths) => paths.iter().try_for_each(|record| {
            let path = &record.path;
            write!(f, " to {}", path.destination)?;
            if mad.method.is_response() {
                write!(f, " (LID {}, MTU {})", path.destination_lid, path.mtu)?;
            }
            Ok(())
        }),
        Records::Members(members) => members.iter().try_for_each(|it| write!(f, " {}", it.group)),
        Records::Notices(notices) if mad.method == Method::Report => {
            notices.iter().try_for_each(|it| write!(f, ": {}", it.trap))
        }
        _ => Ok(()),
    }
}
