//! Reads the UD packets in a capture of InfiniBand hardware: ERF records in a pcap file.
//!
//! Tests compare our messages with these. This parser shares no code with `ibcm-trace`.

use std::fs::File;
use std::path::Path;

use pcap_file::DataLink;
use pcap_file::pcap::PcapReader;

const ERF_INFINIBAND: u8 = 21;
const UD_SEND_ONLY: u8 = 0x64;

/// One packet of an unreliable datagram queue pair.
pub struct Datagram {
    /// The LRH's SLID.
    pub source_lid: u16,
    /// The LRH's DLID.
    pub destination_lid: u16,
    /// The LRH's SL.
    pub service_level: u8,
    /// The source and destination GIDs, if it has a global route header.
    pub gids: Option<[[u8; 16]; 2]>,
    /// The BTH's P_Key.
    pub pkey: u16,
    /// The DETH's Q_Key.
    pub qkey: u32,
    /// The DETH's source QP.
    pub source_qpn: u32,
    /// The BTH's destination QP.
    pub destination_qpn: u32,
    /// The payload, without padding and checksums.
    pub payload: Vec<u8>,
}

/// The datagrams of the file with this name in the folder that `IBCM_CAPTURES` names.
pub fn datagrams(name: &str) -> Vec<Datagram> {
    let folder = std::env::var_os("IBCM_CAPTURES").expect("IBCM_CAPTURES must name a folder");
    let path = Path::new(&folder).join(name);
    let file = File::open(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let mut reader = PcapReader::new(file).unwrap();
    assert_eq!(reader.header().datalink, DataLink::ERF);
    let mut found = Vec::new();
    while let Some(record) = reader.next_raw_packet() {
        let record = record.unwrap().data;
        assert_eq!(record[8], ERF_INFINIBAND, "another type of record, or an extension header");
        found.extend(datagram(&record[16..]));
    }
    found
}

/// Reads a big-endian number of up to four bytes.
fn number(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |sum, &byte| sum << 8 | u32::from(byte))
}

fn datagram(packet: &[u8]) -> Option<Datagram> {
    // The LRH's packet length counts 4-byte words up to the end of the invariant CRC.
    let words = number(&packet[4..6]) as usize & 0x7ff;
    let (local, rest) = packet[..4 * words - 4].split_at(8);
    // The LRH's next header is 2 for a BTH, and 3 for a GRH.
    let (gids, transport) = match local[1] & 3 {
        2 => (None, rest),
        3 => (Some([8, 24].map(|at| rest[at..at + 16].try_into().unwrap())), &rest[40..]),
        _ => return None,
    };
    let padding = usize::from(transport[1] >> 4 & 3);
    (transport[0] == UD_SEND_ONLY).then(|| Datagram {
        source_lid: number(&local[6..8]) as u16,
        destination_lid: number(&local[2..4]) as u16,
        service_level: local[1] >> 4,
        gids,
        pkey: number(&transport[2..4]) as u16,
        qkey: number(&transport[12..16]),
        source_qpn: number(&transport[17..20]),
        destination_qpn: number(&transport[5..8]),
        payload: transport[20..transport.len() - padding].to_vec(),
    })
}
