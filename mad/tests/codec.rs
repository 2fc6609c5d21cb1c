//! The codec against the specification's offsets, and against garbage.

use std::net::{IpAddr, SocketAddr};

use ibcm_mad::cm::{CmMad, IpHeader, IpHeaderError, Message, RejectReason, Rtu, Transport};
use ibcm_mad::{CommId, ParseError};
use proptest::collection::vec;
use proptest::prelude::*;

const BODY: usize = 24;

/// Byte, bit and width.
type Field = (usize, usize, usize);

/// Each attribute, with its reserved fields.
const RESERVED: [(u8, &[Field]); 11] = [
    (0x10, REQUEST_RESERVED),
    (0x11, &[(8, 2, 6), (9, 5, 3)]),
    (0x12, &[(8, 2, 6), (9, 7, 1)]),
    (0x13, &[(27, 4, 4)]),
    (0x14, &[]),
    (0x15, &[(11, 0, 8)]),
    (0x16, &[]),
    (0x17, &[(6, 0, 16)]),
    (0x18, &[]),
    (0x19, &[(8, 0, 32), (15, 5, 35), (58, 4, 4), (61, 0, 2), (62, 5, 3), (63, 5, 3)]),
    (0x1a, &[(10, 0, 16)]),
];
#[rustfmt::skip]
const REQUEST_RESERVED: &[Field] = &[
    (4, 0, 8), (24, 0, 32),
    (90, 4, 6), (94, 5, 3), (95, 5, 3),
    (134, 4, 6), (138, 5, 3), (139, 5, 3),
];

fn mad(attribute: u8, body: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; 256];
    bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
    bytes[17] = attribute;
    bytes[BODY..][..body.len()].copy_from_slice(body);
    bytes
}

/// A message whose every byte holds its own offset.
fn numbered(attribute: u8) -> Message {
    CmMad::parse(&mad(attribute, &Vec::from_iter(0..232))).unwrap().message
}

#[test]
fn fields_that_the_recordings_leave_zero_are_at_their_offsets() {
    let Message::Request(request) = numbered(0x10) else { panic!() };
    assert_eq!((request.responder_resources, request.initiator_depth), (35, 39));
    assert_eq!((request.ece.vendor, request.qkey), (0x05_0607, 0x1c1d_1e1f));
    assert_eq!((request.primary.traffic_class, request.alternate.hop_limit), (92, 137));
    let Message::Reply(reply) = numbered(0x13) else { panic!() };
    assert_eq!((reply.responder_resources, reply.initiator_depth), (24, 25));
    assert_eq!((reply.ece.vendor, reply.eecn), (0x0f_1317, 0x10_1112));
    let Message::Reject(reject) = numbered(0x12) else { panic!() };
    assert_eq!((reject.info.bytes(), reject.private_data[0]), (&[12, 13, 14, 15][..], 84));
    let Message::SidrReply(found) = numbered(0x18) else { panic!() };
    assert_eq!((found.ece.vendor, found.info.bytes()), (0x06_070b, &[24, 25, 26, 27, 28][..]));
    let Message::LoadAlternatePath(load) = numbered(0x19) else { panic!() };
    assert_eq!((load.path.traffic_class, load.path.hop_limit, load.path.rate), (59, 60, 61));
    assert_eq!((load.path.local_gid.0[0], load.path.remote_lid.0), (24, 0x1617));
    let Message::AlternatePathResponse(verdict) = numbered(0x1a) else { panic!() };
    assert_eq!((verdict.info.bytes().len(), u8::from(verdict.status)), (8, 9));
}

#[test]
fn xrc_is_transport_3_with_extension_1() {
    let mut body = [0; 52];
    (body[43], body[51]) = (3 << 1, 1);
    let Message::Request(request) = CmMad::parse(&mad(0x10, &body)).unwrap().message else {
        panic!()
    };
    assert_eq!(request.transport, Transport::ExtendedReliable);
}

#[test]
fn an_unknown_value_keeps_its_number_and_an_overlong_info_its_room() {
    let bytes = mad(0x12, &[0, 0, 0, 0, 0, 0, 0, 0, 0xc0, 0xfe, 0x12, 0x34]);
    let parsed = CmMad::parse(&bytes).unwrap();
    assert_eq!(parsed.encode(), bytes);
    let Message::Reject(reject) = parsed.message else { panic!() };
    assert_eq!((reject.reason, reject.info.bytes().len()), (RejectReason::Unknown(0x1234), 72));
    assert_eq!(reject.reason.to_string(), "unknown value 4660");
}

#[test]
fn each_fault_of_a_header_has_its_error() {
    use ParseError::*;
    for (offset, error) in [(0, BaseVersion(9)), (1, Class(9)), (3, Method(9)), (17, Attribute(9))]
    {
        let mut bytes = mad(0x10, &[]);
        bytes[offset] = 9;
        assert_eq!(CmMad::parse(&bytes), Err(error));
    }
    for length in [0, 23, 24, 255, 257] {
        let mut bytes = mad(0x10, &[]);
        bytes.resize(length, 0);
        assert_eq!(CmMad::parse(&bytes), Err(Length(length)));
    }
}

#[test]
fn an_ip_header_needs_its_length_version_and_family() {
    let parse = |start: [u8; 2], length: usize| {
        IpHeader::parse(&[&start[..], &[0; 34]].concat()[..length]).err()
    };
    assert_eq!(parse([0, 0x40], 36), None);
    assert_eq!(parse([0, 0x40], 35), Some(IpHeaderError::Absent));
    assert_eq!(parse([0, 0x50], 36), Some(IpHeaderError::Absent));
    assert_eq!(parse([1, 0x40], 36), Some(IpHeaderError::Version(1)));
}

proptest! {
    #[test]
    fn garbage_never_panics(mut bytes in vec(any::<u8>(), 256), sound in 0..5usize, length in 0..512usize) {
        bytes[..sound].copy_from_slice(&[1, 7, 2, 3][..sound]);
        bytes.truncate(length);
        if let Ok(parsed) = CmMad::parse(&bytes) {
            prop_assert_eq!(CmMad::parse(&parsed.encode()), Ok(parsed));
        }
        if let Ok((_, rest)) = IpHeader::parse(&bytes) {
            prop_assert_eq!(rest, &bytes[36..]);
        }
    }

    #[test]
    fn every_message_keeps_all_but_its_reserved_bits(body in vec(any::<u8>(), 232), id: [u8; 8], options: [u8; 4]) {
        for (attribute, reserved) in RESERVED {
            let mut bytes = mad(attribute, &body);
            bytes[8..16].copy_from_slice(&id);
            if [0x10, 0x13, 0x18].contains(&attribute) {
                bytes[20..24].copy_from_slice(&options);
            }
            let parsed = CmMad::parse(&bytes).unwrap();
            for &(byte, bit, width) in reserved {
                for position in (byte * 8 + bit..).take(width) {
                    bytes[BODY + position / 8] &= !(0x80 >> (position % 8));
                }
            }
            prop_assert_eq!(&parsed.encode(), &bytes, "{}", parsed.message.name());
            prop_assert_eq!(CmMad::parse(&bytes), Ok(parsed));
        }
    }

    #[test]
    fn an_ip_header_survives_a_round_trip(v4: [[u8; 4]; 2], v6: [[u8; 16]; 2], port: u16) {
        for [source, destination] in [v4.map(IpAddr::from), v6.map(IpAddr::from)] {
            let header = IpHeader { source: SocketAddr::new(source, port), destination };
            let bytes = [&header.encode()[..], b"user"].concat();
            prop_assert_eq!(IpHeader::parse(&bytes), Ok((header, &b"user"[..])));
        }
    }
}

#[test]
fn encoding_into_a_vector_replaces_its_contents_and_keeps_its_memory() {
    let message = Message::Rtu(Rtu::new(CommId(1), CommId(2)));
    let mad = CmMad { class_version: 2, transaction_id: 3, message };
    for length in [0, 256, 300] {
        let mut bytes = vec![0xff; 300];
        bytes.truncate(length);
        let memory = bytes.as_ptr();
        mad.encode_into(&mut bytes);
        assert_eq!((&bytes, bytes.as_ptr()), (&mad.encode(), memory));
    }
}
