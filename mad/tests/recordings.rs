//! The codec against what Linux sent. Expected values are tshark's, unless a comment says otherwise.

use std::collections::BTreeMap;

use ibcm_mad::cm::{Answered, CmMad, IpHeader, Message, PortSpace, RejectReason, SidrStatus};
use ibcm_mad::{CommId, Guid, Mtu, Psn, Qpn, ServiceId};
use ibcm_test_kit::recordings::{FOLDER, recorded};

fn message(name: &str, position: usize) -> Message {
    CmMad::parse(&recorded(name)[position]).unwrap().message
}

#[test]
fn every_recorded_mad_is_encoded_as_it_came() {
    let mut counts = BTreeMap::new();
    for entry in std::fs::read_dir(FOLDER).unwrap() {
        let file = entry.unwrap().file_name().into_string().unwrap();
        for bytes in file.strip_suffix(".pcap").map(recorded).unwrap_or_default() {
            let mad = CmMad::parse(&bytes).unwrap();
            assert_eq!(mad.encode(), bytes, "{file}: {mad:?}");
            *counts.entry(mad.message.name()).or_insert(0) += 1;
        }
    }
    assert_eq!((counts.len(), counts.values().sum()), (9, 59), "{counts:?}");
}

#[test]
fn a_request_reads_as_linux_meant_it() {
    let Message::Request(request) = message("rping-ipv4", 0) else { panic!() };
    assert_eq!((request.sender, request.node_guid), (CommId(0x09cd_726a), Guid(0xff_fe00_0012)));
    assert_eq!(request.service_id, ServiceId::of_port(PortSpace::Tcp, 7174));
    assert_eq!((request.qpn, request.starting_psn), (Qpn(0x19), Psn(0x86_dbf3)));
    assert_eq!((request.mtu, request.max_cm_retries), (Mtu::Bytes1024, 15));
    assert_eq!(request.alternate_path(), None);

    let (header, _) = IpHeader::parse(&request.private_data).unwrap();
    assert_eq!(header.source.to_string(), "192.0.2.12:46729");
    assert_eq!(header.destination.to_string(), "192.0.2.11");
    assert_eq!(header.encode(), request.private_data[..36]);

    let back = request.path_back(&request.primary);
    assert_eq!(back.source, header.destination.into());
    assert_eq!(back.destination, header.source.ip().into());
    assert_eq!((back.hop_limit, back.packet_lifetime.exponent()), (64, 16));
    // tshark misreads these two. Linux derives the label from the ports.
    assert_eq!((back.flow_label, back.rate), ((46729 * 31 + 7174) & 0xf_ffff, 0));
}

#[test]
fn the_answers_read_as_linux_meant_them() {
    let Message::Reply(reply) = message("rping-ipv4", 1) else { panic!() };
    assert_eq!((reply.sender, reply.receiver), (CommId(0xb865_5450), CommId(0x09cd_726a)));
    assert_eq!((reply.qpn, reply.starting_psn), (Qpn(0x16), Psn(0x9a_578d)));
    assert_eq!((reply.target_ack_delay.exponent(), reply.rnr_retry_count), (15, 7));

    let Message::DisconnectRequest(request) = message("rping-ipv4", 3) else { panic!() };
    assert_eq!(request.receiver_qpn, reply.qpn);

    // The rest are constants of Linux's rdma_cm.
    let Message::Mra(mra) = message("slow-accept", 2) else { panic!() };
    assert_eq!((mra.answered, mra.service_timeout.exponent()), (Answered::Request, 24));
    let Message::Reject(reject) = message("no-listener", 1) else { panic!() };
    assert_eq!(reject.reason, RejectReason::InvalidServiceId);
    let Message::SidrReply(found) = message("udaddy", 1) else { panic!() };
    assert_eq!((found.status, found.qkey), (SidrStatus::Success, 0x0123_4567));
}
