//! Requests that arrive more than once.

use super::*;

fn changed(request: &CmMad, change: impl FnOnce(&mut ibcm_mad::cm::SidrRequest)) -> CmMad {
    let mut mad = request.clone();
    let Message::SidrRequest(request) = &mut mad.message else { panic!() };
    change(request);
    mad
}

#[test]
fn an_unanswered_repeat_raises_nothing_but_another_client_may_share_its_id() {
    let (now, mut server) = (Instant::now(), Lookups::default());
    let request = asked(now, SERVER).2;
    let clients = [CLIENT, via(0, Some(3), 64), via(4, None, 0), via(5, None, 0)];
    let ids = clients.map(|from| admit(&mut server, now, from, &request));
    for (from, id) in clients.into_iter().zip(ids) {
        assert!(server.receive(now, from, request.clone()).is_none());
        server.answer(now, id, &ANSWER).unwrap();
        sent(&mut server, from);
    }
    assert_eq!(server.counters().dropped(Dropped::Duplicate), 4);
}

#[test]
fn a_reused_request_id_is_a_new_lookup_and_ends_the_old() {
    let now = Instant::now();
    let request = asked(now, SERVER).2;
    let other_tid = CmMad { transaction_id: 5, ..request.clone() };
    for next in [other_tid, changed(&request, |request| request.private_data[2] = 0)] {
        let mut server = Lookups::default();
        serve(&mut server, now, CLIENT, &request);
        serve(&mut server, now, CLIENT, &next);
        let old = admit(&mut server, now, CLIENT, &request);
        let mut server_with_no_answers = Lookups::default();
        let older = admit(&mut server_with_no_answers, now, CLIENT, &request);
        serve(&mut server_with_no_answers, now, CLIENT, &next);
        assert_eq!(server_with_no_answers.answer(now, older, &ANSWER), Err(NotPending));
        // A late copy of a lookup that has had its answer ends nothing.
        assert!(server.receive(now, CLIENT, next).is_none());
        assert_eq!(server.answer(now, old, &ANSWER), Ok(()));
    }
}

#[test]
fn an_answer_is_repeated_for_ten_seconds() {
    let (start, mut server) = (Instant::now(), Lookups::default());
    let request = asked(start, SERVER).2;
    let reply = serve(&mut server, start, CLIENT, &request);
    assert!(server.receive(start + 9 * INTERVAL, CLIENT, request.clone()).is_none());
    assert_eq!(sent(&mut server, CLIENT), reply);
    assert!(server.receive(start + 10 * INTERVAL, CLIENT, request).is_some());
}

#[test]
fn only_the_newest_answers_are_remembered() {
    let (now, mut server) = (Instant::now(), Lookups::default());
    let request = asked(now, SERVER).2;
    let numbered = |id| changed(&request, |request| request.request_id = id);
    (0..=1024).for_each(|id| _ = serve(&mut server, now, CLIENT, &numbered(id)));
    assert!(server.receive(now, CLIENT, numbered(0)).is_some());
    assert!(server.receive(now, CLIENT, numbered(1)).is_none());
}

#[test]
fn a_refusal_is_not_remembered() {
    let (now, mut server) = (Instant::now(), Lookups::default());
    let request = asked(now, SERVER).2;
    for status in [SidrStatus::Unsupported, SidrStatus::Rejected] {
        let incoming = server.receive(now, CLIENT, request.clone()).unwrap();
        server.refuse(now, incoming, status);
        assert_eq!(reply_in(&sent(&mut server, CLIENT)).status, status);
    }
}
