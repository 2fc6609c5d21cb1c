//! Parses and writes InfiniBand's transport headers (BTH, DETH, RETH, AETH and the rest), which
//! follow the UDP header in RoCE v2. The driver parses each packet into a `Header`, so the
//! transport never deals with offsets. Parsing never panics.

use ibcm_mad::{Pkey, Psn, Qpn, RnrTimer};

use crate::transport::MAX_LINK_HEADER;

pub const BTH_SIZE: usize = 12;
pub const ICRC_SIZE: usize = 4;
pub const MAX_MTU: usize = 4096;
/// A full datagram with immediate data and a GRH, on a simulated subnet.
pub const MAX_PACKET: usize = BTH_SIZE + 8 + 4 + MAX_LINK_HEADER + MAX_MTU + ICRC_SIZE;
/// The length of an ACK or a NAK.
pub const ACK_PACKET: usize = BTH_SIZE + 4 + ICRC_SIZE;

/// The bytes that an atomic operation works on, and their alignment.
pub const ATOMIC_SIZE: u32 = 8;

/// How many values [`Header::migrations`] has.
pub const MIGRATION_COUNTS: u8 = 128;

pub type Buffer = [u8; MAX_PACKET];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    Write,
    ReadRequest,
    ReadResponse,
    Acknowledge,
    CompareSwap,
    FetchAdd,
    AtomicAcknowledge,
    /// A UD send.
    Datagram,
    /// An RC request that we do not serve, by its opcode.
    Unsupported(u8),
}

impl Operation {
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    /// Whether this is a read or an atomic. Both bring data back, and so count against the
    /// initiator depth and the responder resources.
    pub fn fetches(self) -> bool {
        self == Self::ReadRequest || self.is_atomic()
    }

    /// Whether this is a response, and not a request.
    pub fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse | Self::Acknowledge | Self::AtomicAcknowledge)
    }
}

/// What an opcode says: the operation, the packet's position in its message, and its extra header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode {
    pub operation: Operation,
    pub first: bool,
    pub last: bool,
    pub extra: Extra,
}

/// The meaning of [`Header::extra`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    None,
    Immediate,
    KeyToInvalidate,
}

macro_rules! opcodes {
    ($($code:literal => $operation:ident, $first:literal, $last:literal, $extra:ident;)+) => {
        impl Opcode {
            fn from_code(code: u8) -> Option<Self> {
                let (operation, first, last, extra) = match code {
                    $($code => (Operation::$operation, $first, $last, Extra::$extra),)+
                    0x15 | 0x1c..=0x1f => return Some(Self::only(Operation::Unsupported(code))),
                    _ => return None,
                };
                Some(Self { operation, first, last, extra })
            }

            fn code(self) -> u8 {
                match (self.operation, self.first, self.last, self.extra) {
                    $((Operation::$operation, $first, $last, Extra::$extra) => $code,)+
                    (Operation::Unsupported(code), ..) => code,
                    _ => unreachable!("we never build {self:?}"),
                }
            }
        }
    };
}

opcodes! {
    0x00 => Send, true, false, None;
    0x01 => Send, false, false, None;
    0x02 => Send, false, true, None;
    0x03 => Send, false, true, Immediate;
    0x04 => Send, true, true, None;
    0x05 => Send, true, true, Immediate;
    0x06 => Write, true, false, None;
    0x07 => Write, false, false, None;
    0x08 => Write, false, true, None;
    0x09 => Write, false, true, Immediate;
    0x0a => Write, true, true, None;
    0x0b => Write, true, true, Immediate;
    0x0c => ReadRequest, true, true, None;
    0x0d => ReadResponse, true, false, None;
    0x0e => ReadResponse, false, false, None;
    0x0f => ReadResponse, false, true, None;
    0x10 => ReadResponse, true, true, None;
    0x11 => Acknowledge, true, true, None;
    0x12 => AtomicAcknowledge, true, true, None;
    0x13 => CompareSwap, true, true, None;
    0x14 => FetchAdd, true, true, None;
    0x16 => Send, false, true, KeyToInvalidate;
    0x17 => Send, true, true, KeyToInvalidate;
    0x64 => Datagram, true, true, None;
    0x65 => Datagram, true, true, Immediate;
}

impl Opcode {
    /// A message of one packet.
    pub fn only(operation: Operation) -> Self {
        Self { operation, first: true, last: true, extra: Extra::None }
    }

    /// Whether the packet has a RETH.
    fn has_remote(self) -> bool {
        self.first && matches!(self.operation, Operation::Write | Operation::ReadRequest)
    }

    /// Whether the packet has an AETH.
    fn has_syndrome(self) -> bool {
        (self.first || self.last) && self.operation.is_response()
    }
}

/// The responder's memory that a read, write or atomic names: the RETH, or part of the AtomicETH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
    pub length: u32,
}

/// The operands in an AtomicETH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operands {
    pub swap_or_add: u64,
    pub compare: u64,
}

/// The syndrome of an AETH: an ACK, or the kind of NAK.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syndrome(pub u8);

impl Syndrome {
    /// An ACK that gives no credit count.
    pub const ACK: Self = Self(0x1f);
    pub const OUT_OF_SEQUENCE: Self = Self(0x60);
    pub const INVALID_REQUEST: Self = Self(0x61);
    pub const ACCESS_ERROR: Self = Self(0x62);
    pub const OPERATION_ERROR: Self = Self(0x63);

    pub fn not_ready(timer: RnrTimer) -> Self {
        Self(0x20 | timer.code())
    }

    pub fn is_ack(self) -> bool {
        self.0 >> 5 == 0
    }

    pub fn rnr_timer(self) -> Option<RnrTimer> {
        (self.0 >> 5 == 1).then(|| RnrTimer::from_code(self.0))
    }
}

/// Every transport header of a packet. The opcode says which fields after `psn` are on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub opcode: Opcode,
    pub solicited: bool,
    /// The BTH's MigReq bit.
    pub migrated: bool,
    /// How many times the sender has migrated. This is our own extension, in the seven reserved
    /// bits after AckReq; `transport::migration` explains it.
    pub migrations: u8,
    pub pkey: Pkey,
    pub destination: Qpn,
    pub ack_request: bool,
    pub psn: Psn,
    pub qkey: u32,
    pub source: Qpn,
    pub remote: Remote,
    pub syndrome: Syndrome,
    /// The MSN: how many messages the responder has taken, in 24 bits.
    pub messages: u32,
    /// The immediate data (ImmDt), or the key to invalidate (IETH).
    pub extra: u32,
    pub operands: Operands,
    /// The value that the target of an atomic held before the operation (AtomicAckETH).
    pub original: u64,
}

/// Whether a packet is an ACK rather than a NAK or anything else. It parses only what it needs.
pub fn is_ack(packet: &[u8]) -> bool {
    packet.len() == ACK_PACKET
        && packet[0] == Opcode::only(Operation::Acknowledge).code()
        && Syndrome(packet[BTH_SIZE]).is_ack()
}

/// Whether a packet is one that a requester sends, without parsing all of it.
pub fn is_request(packet: &[u8]) -> bool {
    let opcode = packet.first().and_then(|&code| Opcode::from_code(code));
    opcode.is_some_and(|opcode| !opcode.operation.is_response())
}

const LOW_24: u32 = 0x00ff_ffff;

fn join(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn split(value: u64) -> [u32; 2] {
    [(value >> 32) as u32, value as u32]
}

impl Header {
    /// A header whose PSN is the low bits of `sequence`.
    pub fn new(opcode: Opcode, destination: Qpn, sequence: u64) -> Self {
        Self {
            opcode,
            solicited: false,
            migrated: true,
            migrations: 0,
            pkey: Pkey::DEFAULT,
            destination,
            ack_request: false,
            psn: Psn(sequence as u32 & Psn::MASK),
            qkey: 0,
            source: Qpn(0),
            remote: Remote::default(),
            syndrome: Syndrome::ACK,
            messages: 0,
            extra: 0,
            operands: Operands::default(),
            original: 0,
        }
    }

    /// Splits a UDP payload into its headers and its data, without padding or ICRC.
    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let mut rest = datagram.split_last_chunk::<{ ICRC_SIZE }>()?.0;
        let mut word = || {
            let bytes;
            (bytes, rest) = rest.split_first_chunk()?;
            Some(u32::from_be_bytes(*bytes))
        };
        let [code, flags, pkey @ ..] = word()?.to_be_bytes();
        let (opcode, version, padding) = (Opcode::from_code(code)?, flags & 0xf, flags >> 4 & 3);
        let (destination, sequence) = (Qpn(word()? & LOW_24), word()?);
        let mut header = Self {
            solicited: flags & 0x80 != 0,
            migrated: flags & 0x40 != 0,
            pkey: Pkey(u16::from_be_bytes(pkey)),
            migrations: (sequence >> 24) as u8 % MIGRATION_COUNTS,
            ack_request: sequence >> 31 != 0,
            ..Self::new(opcode, destination, sequence.into())
        };
        if opcode.operation == Operation::Datagram {
            (header.qkey, header.source) = (word()?, Qpn(word()? & LOW_24));
        }
        if opcode.has_remote() {
            let address = join(word()?, word()?);
            header.remote = Remote { address, key: word()?, length: word()? };
        }
        if opcode.operation.is_atomic() {
            let address = join(word()?, word()?);
            header.remote = Remote { address, key: word()?, length: ATOMIC_SIZE };
            header.operands.swap_or_add = join(word()?, word()?);
            header.operands.compare = join(word()?, word()?);
        }
        if opcode.has_syndrome() {
            let both = word()?;
            (header.syndrome, header.messages) = (Syndrome((both >> 24) as u8), both & LOW_24);
        }
        if opcode.operation == Operation::AtomicAcknowledge {
            header.original = join(word()?, word()?);
        }
        if opcode.extra != Extra::None {
            header.extra = word()?;
        }
        let data = &rest[..rest.len().checked_sub(padding.into())?];
        let well_formed = version == 0 && rest.len() % 4 == 0 && datagram.len() <= MAX_PACKET;
        well_formed.then_some((header, data))
    }

    /// Lays out a packet with `length` bytes of data, which must fit, and room for the ICRC.
    /// Returns the whole packet, and where its data is to go.
    pub fn emit<'a>(&self, length: usize, buffer: &'a mut Buffer) -> (&'a mut [u8], usize) {
        let padding = length.next_multiple_of(4) - length;
        let mut start = 0;
        let mut word = |value: u32| {
            buffer[start..start + 4].copy_from_slice(&value.to_be_bytes());
            start += 4;
        };
        let flags =
            u8::from(self.solicited) << 7 | u8::from(self.migrated) << 6 | (padding as u8) << 4;
        word(u32::from(self.opcode.code()) << 24 | u32::from(flags) << 16 | u32::from(self.pkey.0));
        word(self.destination.0 & LOW_24);
        word(u32::from(self.ack_request) << 31 | u32::from(self.migrations) << 24 | self.psn.0);
        if self.opcode.operation == Operation::Datagram {
            word(self.qkey);
            word(self.source.0);
        }
        if self.opcode.has_remote() {
            split(self.remote.address).into_iter().for_each(&mut word);
            word(self.remote.key);
            word(self.remote.length);
        }
        if self.opcode.operation.is_atomic() {
            split(self.remote.address).into_iter().for_each(&mut word);
            word(self.remote.key);
            split(self.operands.swap_or_add).into_iter().for_each(&mut word);
            split(self.operands.compare).into_iter().for_each(&mut word);
        }
        if self.opcode.has_syndrome() {
            word(u32::from(self.syndrome.0) << 24 | self.messages & LOW_24);
        }
        if self.opcode.operation == Operation::AtomicAcknowledge {
            split(self.original).into_iter().for_each(&mut word);
        }
        if self.opcode.extra != Extra::None {
            word(self.extra);
        }
        let packet = &mut buffer[..start + length + padding + ICRC_SIZE];
        packet[start + length..].fill(0);
        (packet, start)
    }
}
