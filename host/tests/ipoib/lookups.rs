//! Asking, waiting and remembering.

use super::*;

#[test]
fn identical_lookups_share_a_request_and_both_ends_learn() {
    for (ip, group) in FAMILIES.into_iter().zip(["255.255.255.255", "ff02::1:ff23:4567"]) {
        let (mut requester, mut owner) = (Host::new(1, ip(1)), Host::new(2, ip(0x23_4567)));
        assert!((0..2).all(|waiter| requester.resolve(owner.address, waiter).is_pending()));
        let [(to, request)] = &requester.sent()[..] else { panic!("not one request") };
        assert_eq!(
            (*to, requester.table.is_resolving()),
            (To::Group(group.parse().unwrap()), true)
        );
        owner.receive(request);
        let [(to, reply)] = &owner.sent()[..] else { panic!("not one reply") };
        assert_eq!(*to, To::Sender(WAY_BACK, link(1).qpn));
        requester.receive(reply);
        requester.receive(reply);
        assert_eq!(requester.answers(), [(0, Some(link(2))), (1, Some(link(2)))]);
        assert_eq!(
            (requester.table.is_resolving(), requester.table.next_deadline()),
            (false, None)
        );
        assert_eq!(requester.resolve(owner.address, 2), Poll::Ready(link(2)));
        assert_eq!(owner.resolve(ip(1), 0), Poll::Ready(link(1)));
        assert_eq!(owner.resolve(owner.address, 0), Poll::Ready(link(2)));
    }
}

#[test]
fn an_absent_host_is_asked_five_times_and_each_waiter_has_its_own_end() {
    let mut host = Host::new(1, v4(1));
    let _ = host.resolve(v4(2), 0);
    let _ = host.table.resolve(host.now, v4(1), v4(2), host.now + Duration::from_millis(300), 1);
    let late = host.now + Duration::from_millis(200);
    let _ = host.table.resolve(late, v4(1), v4(2), late + Duration::from_secs(9), 2);
    assert_eq!(host.run(), (vec![0, 250, 750, 1750, 2750], vec![(1, 300), (0, 3500), (2, 3700)]));
    assert!(!host.table.is_resolving());
}

#[test]
fn a_lookup_that_cannot_be_asked_is_refused_without_a_frame() {
    for [source, target] in [[v4(1), v6(2)], [[0; 4].into(), v4(2)], [v4(1), [255; 4].into()]] {
        let mut host = Host::new(1, v4(1));
        let deadline = host.now + Duration::from_secs(1);
        assert!(host.table.resolve(host.now, source, target, deadline, 7).is_pending());
        assert_eq!(host.run(), (vec![], vec![(7, 0)]));
    }
}

#[test]
fn an_entry_lasts_a_minute_or_until_its_port_is_forgotten() {
    let mut host = Host::new(1, v4(1));
    (2..4).for_each(|peer| host.receive(&Host::new(peer, v4(peer)).request_for(v4(1))));
    host.table.forget(link(3).gid);
    host.now += Duration::from_secs(59);
    assert_eq!([2, 3].map(|peer| host.resolve(v4(peer), 0).is_ready()), [true, false]);
    host.now += Duration::from_secs(1);
    assert!(host.resolve(v4(2), 0).is_pending());
}

#[test]
fn announcements_end_lookups_and_update_entries_but_make_none() {
    for (ip, group) in FAMILIES.into_iter().zip(["255.255.255.255", "ff02::1"]) {
        let mut host = Host::new(1, ip(1));
        assert_eq!(host.announcement.0, To::Group(group.parse().unwrap()));
        host.receive(&Host::new(2, ip(2)).announcement.1);
        host.receive(&Host::new(2, ip(2)).request_for(ip(9)));
        assert_eq!((host.sent(), host.resolve(ip(2), 0)), (vec![], Poll::Pending));
        host.receive(&Host::new(2, ip(2)).announcement.1);
        assert_eq!(host.answers(), [(0, Some(link(2)))]);
        host.receive(&Host::new(3, ip(2)).announcement.1);
        assert_eq!(host.resolve(ip(2), 0), Poll::Ready(link(3)));
    }
}

#[test]
fn a_flood_of_requests_is_bounded_and_evicts_the_oldest() {
    let mut host = Host::new(1, v4(1));
    for peer in 2..2 + 16_385 {
        host.now += Duration::from_micros(1);
        host.receive(&Host::new(peer, v4(peer)).request_for(v4(1)));
    }
    assert_eq!([2, 3].map(|peer| host.resolve(v4(peer), 0).is_ready()), [false, true]);
    assert_eq!(host.sent().len(), 1024 + 1, "the replies, and our own request");
}

#[test]
fn a_flood_of_lookups_is_bounded_and_each_is_answered_once() {
    for (limit, targets) in [(4096, u32::MAX), (65_536, 1)] {
        let mut host = Host::new(1, v4(1));
        assert!(
            (0..=limit).all(|waiter| host.resolve(v4(2 + waiter % targets), waiter).is_pending())
        );
        assert_eq!(host.answers(), [(limit, None)]);
        host.now += Duration::from_secs(1);
        host.table.handle_timers(host.now);
        assert!(host.sent().len() <= 4096);
        assert!(host.run().1.into_iter().eq((0..limit).map(|waiter| (waiter, 3500))));
    }
}
