//! The SA's messages against a recording of OpenSM.

use ibcm_mad::sa::{
    ClassPortInfo, InformInfo, JoinState, MemberMask, MemberRecord, Method, PathMask, PathRecord,
    Records, SaMad, Status, Trap, gigabits,
};
use ibcm_mad::{Gid, Lid, Mtu, Path, Pkey, Qpn, ServiceId, Timeout};

const SERVICE_RECORD: u16 = 0x31;
const BROADCAST: &str = "ff12:401b:ffff::ffff:ffff";

struct Recorded {
    comment: &'static str,
    bytes: Vec<u8>,
}

/// The MADs that went one way, `tx` or `rx`, without the padding that their comments mention.
fn recorded(direction: &str) -> Vec<Recorded> {
    let lines: Vec<_> = include_str!("../../tests/traces/opensm-sa.txt").lines().collect();
    let read = |pair: &[&'static str]| {
        let hex = pair[1].strip_prefix(direction)?.trim();
        let length = pair[0]
            .split_once(" bytes before padding")
            .map_or(256, |(start, _)| start.rsplit(' ').next().unwrap().parse().unwrap());
        let byte = |at: usize| u8::from_str_radix(&hex[2 * at..][..2], 16).unwrap();
        Some(Recorded { comment: pair[0], bytes: (0..length).map(byte).collect() })
    };
    lines.chunks(2).filter_map(read).collect()
}

fn response(transaction: u16) -> SaMad {
    let mut all = recorded("rx").into_iter().map(|mad| SaMad::parse(&mad.bytes).unwrap());
    all.find(|mad| mad.transaction_id as u16 == transaction).unwrap()
}

fn gid(text: &str) -> Gid {
    text.parse().unwrap()
}

fn host(number: u8) -> Gid {
    gid(&format!("fe80::2:c900:0:{number}1"))
}

fn path_query(method: Method, to: u8, pkey: u16, service: u64) -> SaMad {
    let mut record = PathRecord { reversible: true, path_count: 1, ..Default::default() };
    record.path = Path { source: host(2), destination: host(to), pkey: Pkey(pkey), ..record.path };
    record.service_id = ServiceId(service);
    let mut mask =
        PathMask::SOURCE | PathMask::DESTINATION | PathMask::REVERSIBLE | PathMask::PATH_COUNT;
    mask.set(PathMask::PKEY, pkey != 0);
    mask.set(PathMask::SERVICE_ID, service != 0);
    SaMad::request(0, method, mask.bits(), record)
}

fn membership(method: Method, group: &str, join_state: JoinState, creates: bool) -> SaMad {
    let mut mask = MemberMask::GROUP | MemberMask::PORT | MemberMask::JOIN_STATE;
    mask.set(MemberMask::PKEY, method == Method::Set);
    let to_create = MemberMask::QKEY
        | MemberMask::TRAFFIC_CLASS
        | MemberMask::SERVICE_LEVEL
        | MemberMask::FLOW_LABEL;
    mask.set(to_create, creates);
    let qkey = if group == "::" { 0x0123_4567 } else { 0xb1b };
    let record = MemberRecord {
        group: gid(group),
        port: host(2),
        pkey: Pkey::DEFAULT,
        qkey: if creates { qkey } else { 0 },
        join_state,
        ..Default::default()
    };
    SaMad::request(0, method, mask.bits(), record)
}

#[test]
fn the_same_fields_give_the_recorded_requests() {
    let (first, second) = ("ff12:401b:ffff::f01:203", "ff12:401b:ffff::f01:204");
    let (full, send_only) = (JoinState::FULL, JoinState::SEND_ONLY_FULL);
    let join = |group, state| membership(Method::Set, group, state, false);
    let create = |group, state| membership(Method::Set, group, state, true);
    let leave = |group, state| membership(Method::Delete, group, state, false);
    let inform = |trap, on| SaMad::request(0, Method::Set, 0, InformInfo::for_trap(trap, on));
    let group = MemberRecord { group: gid("ff12:401b:8001::ffff:ffff"), ..Default::default() };
    let ours = [
        SaMad::request(0, Method::Get, 0, ClassPortInfo::default()),
        path_query(Method::Get, 3, 0, 0),
        path_query(Method::Get, 3, 0x8001, 0x0106_1234),
        path_query(Method::Get, 4, 0x8001, 0),
        path_query(Method::Get, 9, 0, 0),
        path_query(Method::GetTable, 3, 0, 0),
        path_query(Method::GetTable, 4, 0x8001, 0),
        join(BROADCAST, full),
        SaMad::request(0, Method::Get, MemberMask::GROUP.bits(), group),
        leave(BROADCAST, full),
        join(first, full),
        inform(Trap::GroupCreated, true),
        inform(Trap::GroupDeleted, true),
        create(first, full),
        leave(first, full),
        inform(Trap::GroupCreated, false),
        inform(Trap::GroupDeleted, false),
        leave(first, full),
        join(BROADCAST, send_only),
        create(second, send_only),
        leave(second, send_only),
        create("ff12:401b:ffff::f01:205", JoinState::SEND_ONLY_NON_MEMBER),
        create("::", full),
    ];
    let mut theirs = recorded("tx");
    theirs.retain(|mad| !["ServiceRecord", "ReportResp"].iter().any(|s| mad.comment.contains(s)));
    assert_eq!(theirs.len(), ours.len());
    for (ours, theirs) in ours.into_iter().zip(theirs) {
        let transaction_id = u64::from_be_bytes(theirs.bytes[8..16].try_into().unwrap());
        let ours = SaMad { transaction_id, ..ours };
        assert_eq!(SaMad::parse(&theirs.bytes).as_ref(), Ok(&ours), "{}", theirs.comment);
        assert_eq!(ours.encode(), theirs.bytes, "{}", theirs.comment);
    }
}

#[test]
fn every_response_parses_with_its_method_and_status() {
    let mut responses = recorded("rx");
    responses.retain(|mad| !mad.comment.contains("Report"));
    assert_eq!(responses.len(), 27);
    for Recorded { comment, bytes } in responses {
        let mad = SaMad::parse(&bytes).unwrap();
        let start = format!("# {}, status {:#06x}", mad.method, u16::from(mad.status));
        assert!(comment.starts_with(&start), "{comment}: {mad:?}");
        if let Records::Unknown(attribute) = mad.records {
            assert_eq!(attribute, SERVICE_RECORD);
        }
    }
}

#[test]
fn paths_have_the_fields_of_the_subnet() {
    let path = Path {
        source: host(2),
        destination: host(3),
        source_lid: Lid(2),
        destination_lid: Lid(3),
        pkey: Pkey(0x8001),
        flow_label: 0,
        hop_limit: 0,
        traffic_class: 0,
        service_level: 0,
        mtu: Mtu::Bytes2048,
        rate: 3,
        packet_lifetime: Timeout::from_exponent(18),
    };
    assert_eq!(response(0x102).records, PathRecord::from(path).into());
    assert_eq!(response(0x106).records, PathRecord::from(path).into());
    assert_eq!(gigabits(path.rate), Some(10.));
    for (transaction, status) in [(0x104, Status::NoRecords), (0x107, Status::Success)] {
        let mad = response(transaction);
        assert_eq!((mad.status, mad.records), (status, Records::Paths(vec![])));
    }
}

#[test]
fn a_join_gives_the_group() {
    let Records::Members(members) = response(0x10a).records else { panic!() };
    let MemberRecord { group, qkey, lid, mtu, rate, scope, join_state, .. } = members[0];
    assert_eq!((group, qkey, lid), (gid(BROADCAST), 0xb1b, Lid(0xc000)));
    assert_eq!((mtu, rate, scope, join_state), (Mtu::Bytes2048, 3, 2, JoinState::FULL));
}

#[test]
fn class_port_info_is_what_saquery_prints() {
    let Records::ClassPortInfo(info) = response(0x101).records else { panic!() };
    let ClassPortInfo { capabilities, capabilities_2, response_time, redirect, .. } = info[0];
    assert_eq!((capabilities, capabilities_2, response_time.exponent()), (0x2602, 0xb5e8, 0x10));
    assert_eq!((redirect.qpn, redirect.qkey), (Qpn(1), 0x8001_0000));
}

#[test]
fn reports_name_their_group_and_get_the_recorded_answers() {
    let reports = |way| recorded(way).into_iter().filter(|mad| mad.comment.contains("Report"));
    let mut traps = Vec::new();
    for (report, answer) in reports("rx").zip(reports("tx")) {
        let report = SaMad::parse(&report.bytes).unwrap();
        let Records::Notices(notices) = &report.records else { panic!() };
        assert_eq!(notices[0].gid(), Some(gid("ff12:401b:ffff::f01:203")));
        assert_eq!(report.response(Status::Success, notices[0]).encode(), answer.bytes);
        traps.push(notices[0].trap);
    }
    assert_eq!(traps, [Trap::GroupCreated, Trap::GroupDeleted]);
}
