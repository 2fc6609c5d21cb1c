//! The few NVMe over Fabrics messages that discovery needs. All are little-endian.

use std::fmt;

use ibcm::Remote;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Result;

pub const PORT: u16 = 4420;
/// The size of the log's header, and of each entry.
pub const RECORD: usize = 1024;
/// A bit of the controller's status.
pub const READY: u64 = 1;

const FABRICS: u8 = 0x7f;
const KEYED_DATA: u8 = 0x40;
const AND_INVALIDATE: u8 = 0x0f;
const MAX_RECORDS: u64 = 1 << 16;

/// The private data that asks for queue 0, the admin queue.
pub fn request(size: u16) -> Vec<u8> {
    let (format, queue, receives, last_send) = (0, 0, size, size - 1);
    [format, queue, receives, last_send].map(u16::to_le_bytes).concat()
}

/// Explains the private data of a refusal.
pub fn refusal(bytes: &[u8]) -> String {
    const CAUSES: &[&str] = &[
        "none given",
        "invalid private data length",
        "invalid record format",
        "invalid queue ID",
        "invalid host send queue size",
        "invalid host receive queue size",
        "no resources",
        "invalid IRD",
        "invalid ORD",
        "invalid controller ID",
    ];
    let status = u16::from_le_bytes([bytes[2], bytes[3]]);
    format!("NVMe status {status} ({})", name(CAUSES, status))
}

/// The data of a Connect: who we are, and that any discovery controller will do.
pub fn connect_data(host: u128) -> [u8; 1024] {
    let hex = format!("{host:032x}");
    let uuid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    let mut data = [0; 1024];
    let mut put = |at: usize, bytes: &[u8]| data[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, &host.to_be_bytes());
    put(16, &[0xff; 2]);
    put(256, b"nqn.2014-08.org.nvmexpress.discovery");
    put(512, format!("nqn.2014-08.org.nvmexpress:uuid:{uuid}").as_bytes());
    data
}

#[derive(FromZeros, Immutable, IntoBytes)]
#[repr(C)]
pub struct Command {
    opcode: u8,
    flags: u8,
    id: U16,
    fabrics_type: u8,
    _unused: [u8; 19],
    address: U64,
    length: [u8; 3],
    key: U32,
    descriptor: u8,
    dwords_from_10: [U32; 6],
}

impl Command {
    fn new(opcode: u8, fabrics_type: u8, [a, b, c]: [u32; 3]) -> Self {
        const USES_DESCRIPTOR: u8 = 0x40;
        Self {
            opcode,
            flags: USES_DESCRIPTOR,
            fabrics_type,
            descriptor: KEYED_DATA,
            dwords_from_10: [a, b, c, 0, 0, 0].map(U32::new),
            ..Self::new_zeroed()
        }
    }

    pub fn connect(queue_size: u16) -> Self {
        Self::new(FABRICS, 1, [0, u32::from(queue_size) - 1, 0])
    }

    /// Sets the property CC: commands of 2⁶ bytes, responses of 2⁴, and enabled.
    pub fn enable() -> Self {
        Self::new(FABRICS, 0, [0, 0x14, 6 << 16 | 4 << 20 | 1])
    }

    /// Gets the property CSTS.
    pub fn get_status() -> Self {
        Self::new(FABRICS, 4, [0, 0x1c, 0])
    }

    /// Gets part of log page 0x70, the discovery log.
    pub fn get_log(offset: usize, length: usize) -> Self {
        let last_dword = length as u32 / 4 - 1;
        Self::new(2, 0, [0x70 | last_dword << 16, last_dword >> 16, offset as u32])
    }

    /// Says where the data is, and whether the response is to invalidate its key.
    pub fn point_at(&mut self, data: Remote, invalidate: bool) {
        self.address = data.address().into();
        self.length.copy_from_slice(&data.length().to_le_bytes()[..3]);
        self.key = data.key().into();
        self.descriptor = if invalidate { KEYED_DATA | AND_INVALIDATE } else { KEYED_DATA };
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Response {
    result: U64,
    _queue: [U16; 2],
    id: U16,
    status: U16,
}

impl Response {
    pub fn result_of(command: &Command, bytes: &[u8]) -> Result<u64> {
        let response = Self::read_from_bytes(bytes).ok().filter(|found| found.id == command.id);
        let response = response.ok_or("the target sent something other than a response")?;
        match response.status.get() >> 1 & 0x7ff {
            0 => Ok(response.result.get()),
            status => {
                let Command { opcode, fabrics_type, .. } = command;
                let name = format!("command {opcode:#04x} of type {fabrics_type}");
                Err(format!("{name} failed with NVMe status {status:#05x}").into())
            }
        }
    }
}

#[derive(FromBytes, PartialEq)]
#[repr(C)]
pub struct LogHeader {
    pub generation: U64,
    records: U64,
}

impl LogHeader {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Ok(Self::read_from_prefix(bytes).map_err(|_| "the log's header is cut short")?.0)
    }

    pub fn log_length(&self) -> Result<usize> {
        match self.records.get() {
            records @ ..=MAX_RECORDS => Ok((1 + records as usize) * RECORD),
            records => Err(format!("the log claims to have {records} records").into()),
        }
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Entry {
    transport: u8,
    family: u8,
    subsystem_type: u8,
    requirements: u8,
    port_id: U16,
    _unused: [u8; 26],
    service: [u8; 32],
    _reserved: [u8; 192],
    subsystem: [u8; 256],
    address: [u8; 256],
    _transport_details: [u8; 256],
}

impl Entry {
    pub fn parse_all(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.chunks(RECORD).filter_map(|record| Self::read_from_bytes(record).ok())
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const TRANSPORTS: &[&str] = &["pcie", "rdma", "fc", "tcp"];
        const FAMILIES: &[&str] = &["pcie", "ipv4", "ipv6", "infiniband", "fibre-channel"];
        const TYPES: &[&str] = &["unknown", "referral", "nvme subsystem", "current discovery"];
        const SECURE_CHANNEL: &[&str] = &["not specified", "required", "not required"];
        writeln!(f, "trtype:  {}", name(TRANSPORTS, self.transport))?;
        writeln!(f, "adrfam:  {}", name(FAMILIES, self.family))?;
        writeln!(f, "subtype: {}", name(TYPES, self.subsystem_type))?;
        writeln!(f, "treq:    {}", name(SECURE_CHANNEL, self.requirements & 3))?;
        writeln!(f, "portid:  {}", self.port_id)?;
        writeln!(f, "trsvcid: {}", text(&self.service))?;
        writeln!(f, "subnqn:  {}", text(&self.subsystem))?;
        write!(f, "traddr:  {}", text(&self.address))
    }
}

fn name(names: &[&'static str], code: impl Into<usize>) -> &'static str {
    names.get(code.into()).unwrap_or(&"unknown")
}

/// A field that is padded with zeros or spaces, made safe for a terminal.
fn text(field: &[u8]) -> impl fmt::Display {
    field.split(|&byte| byte == 0).next().unwrap_or_default().trim_ascii_end().escape_ascii()
}

#[test]
fn a_targets_bytes_are_escaped() {
    let mut record = [0xff; RECORD];
    record[256..][..11].copy_from_slice(b"a\x1b[2J\n\x9bb  \0");
    let shown = Entry::parse_all(&record).next().unwrap().to_string();
    assert!(shown.contains("subnqn:  a\\x1b[2J\\n\\x9bb\n"), "{shown}");
    assert!(shown.is_ascii() && shown.contains("trtype:  unknown\n"), "{shown}");
}

#[test]
fn a_log_of_absurd_length_is_refused() {
    assert!(LogHeader::parse(&[0xff; RECORD]).unwrap().log_length().is_err());
}
