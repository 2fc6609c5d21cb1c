//! The SA's messages: any bytes, and the places of the fields that no recording sets.

use ibcm_mad::sa::{MemberRecord, Method, PathRecord, Records, SaMad, Status, gigabits};
use ibcm_mad::{Lid, ParseError, Qpn};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

const DATA: usize = 56;
const ATTRIBUTES: &[u8] = &[0x01, 0x02, 0x03, 0x11, 0x31, 0x35, 0x38];
const METHODS: &[u8] = &[0x01, 0x02, 0x06, 0x12, 0x15, 0x81, 0x86, 0x92, 0x95, 0x33];

fn mad(method: u8, status: u16, attribute: u8, stride_words: u8, data: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; DATA];
    bytes[..4].copy_from_slice(&[1, 3, 2, method]);
    bytes[4..6].copy_from_slice(&status.to_be_bytes());
    (bytes[17], bytes[45]) = (attribute, stride_words);
    [&bytes, data].concat()
}

/// A record with nothing but these bytes, each run at its offset.
fn record_with(attribute: u8, status: u16, runs: &[(usize, &[u8])]) -> SaMad {
    let mut data = [0; 200];
    runs.iter().for_each(|&(at, run)| data[at..][..run.len()].copy_from_slice(run));
    let parsed = SaMad::parse(&mad(0x81, status, attribute, 0, &data)).unwrap();
    assert_eq!(parsed.encode()[DATA..], data);
    parsed
}

proptest! {
    #[test]
    fn garbage_never_panics(mut bytes in vec(any::<u8>(), 0..600), sound in 0..3usize) {
        bytes.splice(..sound.min(bytes.len()), [1, 3][..sound].iter().copied());
        let parsed = SaMad::parse(&bytes);
        prop_assert!(parsed.is_err() || bytes.len() >= DATA);
    }

    #[test]
    fn what_parses_survives_encoding(
        method in select(METHODS),
        status in prop_oneof![4 => Just(0), 1 => Just(2), 1 => any::<u16>()],
        attribute in select(ATTRIBUTES),
        stride_words in 0..20u8,
        data in vec(any::<u8>(), 0..900),
    ) {
        if let Ok(parsed) = SaMad::parse(&mad(method, status, attribute, stride_words, &data)) {
            prop_assert_eq!(SaMad::parse(&parsed.encode()), Ok(parsed));
        }
    }

    #[test]
    fn a_table_holds_each_whole_record_at_any_stride(words in 8..20u8, length in 0..3000usize) {
        let stride = usize::from(words) * 8;
        let data: Vec<_> = (0..length).map(|at| (at / stride) as u8).collect();
        let table = SaMad::parse(&mad(0x92, 0, 0x35, words, &data)).unwrap();
        let Records::Paths(paths) = table.records else { panic!() };
        let whole = (length + stride - 64) / stride;
        prop_assert!(paths.iter().map(|path| usize::from(path.preference)).eq(0..whole));
    }
}

#[test]
fn a_record_that_is_cut_short_is_refused() {
    assert_eq!(SaMad::parse(&mad(0x81, 0, 0x35, 8, &[0; 63])), Err(ParseError::Length(119)));
    assert_eq!(SaMad::parse(&mad(0x92, 0, 0x35, 7, &[0; 112])), Err(ParseError::Length(168)));
    assert_eq!(SaMad::parse(&mad(0x33, 0, 0x35, 8, &[0; 200])), Err(ParseError::Method(0x33)));
}

#[test]
fn packed_fields_lie_where_the_specification_puts_them() {
    let mut path = PathRecord { qos_class: 0xabc, preference: 9, ..Default::default() };
    (path.path.flow_label, path.path.hop_limit, path.path.traffic_class) = (0x12345, 6, 7);
    path.path.service_level = 0xd;
    let runs: [(_, &[u8]); 3] = [(44, &[1, 0x23, 0x45, 6, 7]), (52, &[0xab, 0xcd]), (57, &[9])];
    assert_eq!(record_with(0x35, 0, &runs).records, path.into());

    let member = MemberRecord {
        traffic_class: 7,
        service_level: 0xd,
        flow_label: 0x12345,
        hop_limit: 6,
        proxy: true,
        ..Default::default()
    };
    let runs: [(_, &[u8]); 2] = [(39, &[7]), (44, &[0xd1, 0x23, 0x45, 6, 0, 0x80])];
    assert_eq!(record_with(0x38, 0, &runs).records, member.into());
}

#[test]
fn a_redirect_carries_class_port_info_whatever_was_asked() {
    let mad = record_with(0x35, 2, &[(24, &[7, 0xd1, 0x23, 0x45, 0, 9]), (33, &[0, 1, 2])]);
    assert_eq!((mad.method, mad.status), (Method::GetResponse, Status::Redirect));
    let Records::ClassPortInfo(info) = mad.records else { panic!() };
    let to = info[0].redirect;
    assert_eq!((to.traffic_class, to.service_level, to.flow_label), (7, 0xd, 0x12345));
    assert_eq!((to.lid, to.qpn), (Lid(9), Qpn(0x102)));
}

#[test]
fn rate_codes_are_not_in_order_of_speed() {
    let known = [2, 4, 5, 12, 16, 17, 21, 24].map(|code| gigabits(code).unwrap());
    assert_eq!(known, [2.5, 30., 5., 56., 100., 200., 400., 1200.]);
    assert_eq!([0, 1, 25, 255].map(gigabits), [None; 4]);
}
