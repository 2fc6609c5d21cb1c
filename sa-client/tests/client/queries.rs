//! What goes into a request, and what its response means.

use ibcm_mad::port::Envelope;
use ibcm_mad::sa::{ClassPortInfo, MemberMask, MemberRecord, Method, NodeRecord, PathMask};
use ibcm_mad::sa::{PathRecord, Records, Status};
use ibcm_mad::{Guid, Lid, Pkey};
use ibcm_sa_client::{Answer, Class, MemberCall, MemberMethod, PathQuery, SaError};

use crate::fixture::*;

const PLAIN: u64 = 0x380c;

#[test]
fn a_query_names_both_ports_and_the_partition_and_no_more() {
    let sent = Fixture::new().request(to(3));
    let PathRecord { path, path_count, reversible, .. } = sent.path();
    assert_eq!((sent.to, sent.mad.method, sent.mad.mask), (at_lid(1), Method::Get, PLAIN));
    assert_eq!((path.source, path.destination, path.pkey), (host(0), host(3), Pkey(0x8001)));
    assert_eq!((path_count, reversible), (1, true));
}

#[test]
fn a_traffic_class_is_named_at_once() {
    let sent = Fixture::new().request(PathQuery { class: Class::Traffic(32), ..to(3) });
    assert_eq!(sent.mad.mask, PLAIN | PathMask::TRAFFIC_CLASS.bits());
    assert_eq!(sent.path().path.traffic_class, 32);
}

#[test]
fn a_qos_class_is_named_only_to_an_sa_that_has_qos() {
    for (status, capabilities_2, named) in [
        (Status::Success, ClassPortInfo::QOS, true),
        (Status::Success, !ClassPortInfo::QOS, false),
        (Status::UnsupportedAttribute, ClassPortInfo::QOS, false),
    ] {
        let mut fixture = Fixture::new();
        let first = fixture.request(PathQuery { class: Class::Qos(5), ..to(3) });
        fixture.deliver(
            &first.response(status, ClassPortInfo { capabilities_2, ..Default::default() }),
        );
        for sent in [fixture.one(), fixture.request(PathQuery { class: Class::Qos(5), ..to(4) })] {
            let expected = if named { (PLAIN | PathMask::QOS_CLASS.bits(), 5) } else { (PLAIN, 0) };
            assert_eq!((sent.mad.mask, sent.path().qos_class), expected);
        }
    }
}

#[test]
fn a_table_comes_sorted_by_preference_and_without_padding() {
    let mut fixture = Fixture::new();
    let sent = fixture.request(PathQuery { all: true, ..to(3) });
    assert_eq!((sent.mad.method, sent.path().path_count), (Method::GetTable, 127));
    let [best, worse] = [0, 1].map(|preference| PathRecord { preference, ..sent.path() });
    let table = Records::Paths(vec![worse, best, PathRecord::default()]);
    fixture.deliver(&sent.response(Status::Success, table));
    assert_eq!(fixture.outcome(), Ok(Answer::Paths([best, worse].into())));
}

#[test]
fn one_node_lookup_tells_an_unknown_gid_from_a_missing_path() {
    let no_path = SaError::NoPath { destination: host(3), pkey: Pkey(0x8001) };
    for (all, no_records) in [(false, Status::NoRecords), (true, Status::Success)] {
        for (status, error) in [
            (Some(Status::NoRecords), SaError::UnknownGid(host(3))),
            (Some(Status::Success), no_path.clone()),
            (Some(Status::Denied), no_path.clone()),
            (None, no_path.clone()),
        ] {
            let mut fixture = Fixture::new();
            let sent = fixture.request(PathQuery { all, ..to(3) });
            fixture.deliver(&sent.response(no_records, Records::Paths(vec![])));
            let lookup = fixture.one();
            let node = NodeRecord { port_guid: Guid(0x1_0003), ..Default::default() };
            assert_eq!((lookup.mad.mask, &lookup.mad.records), (0x100, &node.into()));
            if let Some(status) = status {
                fixture.deliver(&lookup.echo(status));
            }
            fixture.pass(TIMEOUT);
            assert_eq!((fixture.outcome(), fixture.counters().path_queries), (Err(error), 1));
        }
    }
}

#[test]
fn a_port_of_another_subnet_is_not_looked_up() {
    let (mut fixture, destination) = (Fixture::new(), "fec0::1:3".parse().unwrap());
    let sent = fixture.request(PathQuery { destination, ..to(3) });
    fixture.deliver(&sent.echo(Status::NoRecords));
    assert_eq!(fixture.outcome(), Err(SaError::NoPath { destination, pkey: Pkey(0x8001) }));
}

#[test]
fn other_statuses_end_a_query_at_once() {
    for (status, error) in [
        (Status::InvalidGid, SaError::UnknownGid(host(3))),
        (Status::Denied, SaError::Refused(Status::Denied)),
    ] {
        let mut fixture = Fixture::new();
        let sent = fixture.request(to(3));
        fixture.deliver(&sent.echo(status));
        assert_eq!(fixture.outcome(), Err(error));
    }
}

#[test]
fn only_the_sas_own_answer_to_this_request_counts_and_only_once() {
    let mut fixture = Fixture::new();
    let sent = fixture.request(to(3));
    let good = sent.echo(Status::Success);
    let altered = |at: usize| {
        let mut mad = good.clone();
        mad.bytes[at] ^= 0x14;
        mad
    };
    let (method, transaction) = (3, 13);
    for wrong in [
        Envelope { peer: at_lid(9), ..good.clone() },
        Envelope { bytes: good.bytes[..100].to_vec(), ..good.clone() },
        altered(method),
        altered(transaction),
        sent.response(Status::Success, MemberRecord::default()),
    ] {
        fixture.deliver(&wrong);
    }
    assert_eq!((fixture.answers(), fixture.counters().dropped), (vec![], 5));
    fixture.deliver(&good);
    fixture.deliver(&good);
    assert_eq!((fixture.outcome().is_ok(), fixture.counters().dropped), (true, 6));
}

#[test]
fn member_calls_pass_through_and_only_gets_are_shared() {
    let record = MemberRecord { group: "ff12::1".parse().unwrap(), ..Default::default() };
    let group = MemberRecord { lid: Lid(0xc001), ..record };
    for (method, on_wire, mads) in [
        (MemberMethod::Get, Method::Get, 1),
        (MemberMethod::Set, Method::Set, 2),
        (MemberMethod::Delete, Method::Delete, 2),
    ] {
        let (mut fixture, call) =
            (Fixture::new(), MemberCall { method, record, mask: MemberMask::GROUP });
        let now = fixture.now;
        (1..=2).for_each(|waiter| fixture.member(now, call, now + TIMEOUT, waiter));
        let sent = fixture.sent();
        assert_eq!((sent.len(), sent[0].mad.method, sent[0].mad.mask), (mads, on_wire, 1));
        assert_eq!(sent[0].mad.records, record.into());
        sent.iter().for_each(|sent| fixture.deliver(&sent.response(Status::Success, group)));
        assert_eq!(fixture.answers(), [1, 2].map(|waiter| (waiter, Ok(Answer::Member(group)))));

        fixture.member(now, call, now + TIMEOUT, 3);
        let refusal = fixture.one().echo(Status::NoRecords);
        fixture.deliver(&refusal);
        assert_eq!(fixture.outcome(), Err(SaError::Refused(Status::NoRecords)));
    }
}
