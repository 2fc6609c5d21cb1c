//! Our requests against those that OpenSM accepted.

use ibcm_mad::Pkey;
use ibcm_mad::cm::PortSpace;
use ibcm_mad::sa::{MemberMask, Method, Records, SaMad};
use ibcm_mcast::Join;
use ibcm_sa_client::{MemberCall, MemberMethod};

use crate::fixture::{Fixture, TIMEOUT, full, sender};

const TRACE: &str = include_str!("../../../tests/traces/opensm-sa.txt");

/// Fields outside the mask, which the SA ignores, may differ.
fn assert_recorded(ours: &MemberCall, comment: &str) {
    let line = TRACE.lines().skip_while(|line| !line.contains(comment)).nth(1).unwrap();
    let byte = |at| u8::from_str_radix(&line[at..at + 2], 16).unwrap();
    let mad = SaMad::parse(&(3..line.len()).step_by(2).map(byte).collect::<Vec<_>>()).unwrap();
    let Records::Members(records) = &mad.records else { panic!("{comment}") };
    let method = match ours.method {
        MemberMethod::Get => Method::Get,
        MemberMethod::Set => Method::Set,
        MemberMethod::Delete => Method::Delete,
    };
    assert_eq!((method, ours.mask.bits()), (mad.method, mad.mask), "{comment}");
    let [ours, theirs] = [ours.record, records[0]].map(|r| {
        let qkey = ours.mask.contains(MemberMask::QKEY).then_some(r.qkey);
        let pkey = ours.mask.contains(MemberMask::PKEY).then_some(r.pkey);
        (r.group, r.port, r.join_state, qkey, pkey, r.traffic_class, r.service_level, r.flow_label)
    });
    assert_eq!(ours, theirs, "{comment}");
}

fn calls_of(join: Join) -> Vec<MemberCall> {
    let mut fixture = Fixture::new();
    fixture.join(0, join).unwrap();
    fixture.leave(0);
    fixture.run(TIMEOUT);
    fixture.calls
}

#[test]
fn requests_are_those_of_the_recording() {
    let ib = |join| Join { space: PortSpace::InfiniBand, ..join };
    for (join, set, delete) in [
        (full("255.255.255.255"), "h2 joins the IPoIB", Some("h2 leaves the broadcast")),
        (sender("255.255.255.255"), "broadcast group as send-only", None),
        (ib(full("239.1.2.3")), "creates ff12:401b:ffff::f01:203", Some("the last member")),
        (ib(sender("239.1.2.4")), "creates ff12:401b:ffff::f01:204", Some("204 (JoinState 8)")),
        (Join { qkey: Some(0x0123_4567), ..ib(full("::")) }, "with a zero MGID", None),
    ] {
        let calls = calls_of(join);
        assert_recorded(&calls[1], set);
        if let Some(delete) = &delete {
            assert_recorded(&calls[2], delete);
        }
    }
    let calls = calls_of(Join { pkey: Pkey(1), ..full("239.1.2.3") });
    assert_recorded(&calls[0], "broadcast group of partition 0x8001");
    assert_eq!(calls[1].mask.bits(), 0x130c7 | 0x4330, "IPoIB adds MTU, rate and hop limit");
}
