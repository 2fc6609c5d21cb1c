//! Recordings, and captures made from them.

use std::time::Duration;

pub use ibcm_test_kit::replay::group;
use ibcm_trace::{Captured, Merged, Reader};
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapReader, PcapWriter};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionBlock;

pub fn recording(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../tests/traces/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

pub fn read(file: &[u8]) -> Vec<Captured> {
    Reader::new(file).unwrap().map(Result::unwrap).collect()
}

pub fn mads(name: &str) -> Vec<Captured> {
    read(&recording(name))
}

pub fn frames(name: &str) -> Vec<Vec<u8>> {
    let file = recording(name);
    let packets = PcapReader::new(&file[..]).unwrap().into_iter();
    packets.map(|packet| packet.unwrap().data().to_vec()).collect()
}

/// A pcap file of these frames, a second apart.
pub fn pcap(link_type: u32, snap_length: usize, frames: &[Vec<u8>]) -> Vec<u8> {
    let header = PcapHeader { datalink: link_type.into(), ..PcapHeader::default() };
    let mut file = Vec::new();
    let mut writer = PcapWriter::with_header(&mut file, header).unwrap();
    for (second, frame) in (100..).zip(frames) {
        let kept = &frame[..frame.len().min(snap_length)];
        let packet = PcapPacket::new(Duration::from_secs(second), frame.len() as u32, kept);
        writer.write_packet(&packet.unwrap()).unwrap();
    }
    file
}

/// A pcapng file of these frames, a second apart and each on an interface of its own.
pub fn pcapng(frames: &[(u32, Vec<u8>)]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut writer = PcapNgWriter::new(&mut file).unwrap();
    for (interface_id, (link_type, frame)) in (0..).zip(frames) {
        writer.write_pcapng_block(InterfaceDescriptionBlock::new((*link_type).into(), 0)).unwrap();
        let packet = EnhancedPacketBlock {
            interface_id,
            timestamp: Duration::from_secs(100 + u64::from(interface_id)),
            original_len: frame.len() as u32,
            data: frame.into(),
            options: Vec::new(),
        };
        writer.write_pcapng_block(packet).unwrap();
    }
    file
}

pub fn read_together(files: &[&[u8]]) -> Vec<Captured> {
    Merged::new(files.iter().map(|file| Reader::new(*file).unwrap()).collect())
        .map(Result::unwrap)
        .collect()
}

/// The findings about these MADs, each as `kind: text`.
pub fn findings(mads: &[Captured]) -> Vec<String> {
    let all = group(mads).into_iter().flat_map(|it| it.diagnose().findings());
    all.map(|it| format!("{}: {}", it.kind, it.text)).collect()
}
