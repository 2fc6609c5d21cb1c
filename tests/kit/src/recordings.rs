//! Reads the CM's MADs from the recordings in `tests/traces`, in which Linux talks to Linux over
//! RoCE. Tests use them as examples of what a real peer sends.

use std::fs::File;

use etherparse::{SlicedPacket, TransportSlice};
use pcap_file::pcap::PcapReader;

/// Where the recordings are.
pub const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../traces");

/// Everything that was sent to QP1 in one recording, in order.
pub fn recorded(name: &str) -> Vec<Vec<u8>> {
    const UD_SEND: u8 = 0x64;
    let mut reader = PcapReader::new(File::open(format!("{FOLDER}/{name}.pcap")).unwrap()).unwrap();
    let mut mads = Vec::new();
    while let Some(frame) = reader.next_packet() {
        let frame = frame.unwrap();
        let sliced = SlicedPacket::from_ethernet(frame.data()).unwrap();
        if let Some(TransportSlice::Udp(udp)) = sliced.transport
            && let Some(([UD_SEND, _, _, _, _, 0, 0, 1, ..], rest)) =
                udp.payload().split_first_chunk::<20>()
            && let Some((mad, _icrc)) = rest.split_last_chunk::<4>()
        {
            mads.push(mad.to_vec());
        }
    }
    mads
}
