//! Every message and every call, in every state.

use ibcm_mad::cm::{Answered, DisconnectRequest, Mra, Reject, RejectReason, Rtu};

use super::*;
use crate::State::*;

/// One row of a stimulus's table: the state in which it comes, the next state, and the output.
type Row = (State, State, &'static str);

fn wrap(message: Message) -> CmMad {
    CmMad { class_version: 2, transaction_id: 7, message }
}

/// Sends a message in every state, and checks it against `rows`. In a state with no row it must be
/// dropped and counted. From a third host it must be dropped in every state.
#[track_caller]
fn on_message(message: impl Fn(&Side, &Side) -> Message, rows: &[Row]) {
    for state in STATES {
        let (mut side, peer) = side_in(state);
        let mad = wrap(message(&side, &peer));
        let row = rows.iter().find(|row| row.0 == state);
        let (_, next, output) = *row.unwrap_or(&(state, state, ""));
        let deadline = side.cm.next_deadline();
        side.gets(&mad);
        assert_eq!((side.state(), side.output().as_str()), (next, output), "in {state:?}");
        assert_eq!(side.drops(), u64::from(row.is_none()), "in {state:?}");
        assert!(row.is_some() || side.cm.next_deadline() == deadline, "in {state:?}");

        // Without a peer, a DREQ names no connection, and anyone gets a DREP for that.
        if (state, output) != (RequestSent, "DREP") {
            let (mut side, _) = side_in(state);
            assert!(side.cm.receive(side.now, link(0, 99).via(), &mad.encode()).is_none());
            assert_eq!((side.state(), side.output().as_str(), side.drops()), (state, "", 1));
        }
    }
}

fn reject(side: &Side, peer: &Side, reason: RejectReason) -> Message {
    let answered = if side.state() == RequestSent { Answered::Request } else { Answered::Other };
    Message::Reject(Reject::new(peer.id, side.id, answered, reason))
}

fn own_qpn(side: &Side) -> Qpn {
    if side.link == link(CLIENT, SERVER) { proposal().qpn } else { acceptance().qpn }
}

fn disconnect_request(side: &Side, peer: &Side, receiver_qpn: Qpn) -> Message {
    let (sender, receiver, private_data) = (peer.id, side.id, [0; 220]);
    Message::DisconnectRequest(DisconnectRequest { sender, receiver, receiver_qpn, private_data })
}

#[test]
fn rep_in_each_state() {
    let (mut server, _) = side_in(RequestReceived);
    server.accept();
    let Message::Reply(reply) = server.sends("REP").message else { panic!() };
    on_message(
        |side, peer| {
            Message::Reply(ibcm_mad::cm::Reply { sender: peer.id, receiver: side.id, ..reply })
        },
        &[
            (RequestSent, ReplyReceived, "Replied"),
            (ReplyReceived, ReplyReceived, "MRA REP"),
            (Established, Established, "RTU"),
        ],
    );
}

#[test]
fn rtu_in_each_state() {
    on_message(
        |side, peer| Message::Rtu(Rtu::new(peer.id, side.id)),
        &[(ReplySent, Established, "Established"), (DisconnectSent, DisconnectSent, "DREQ")],
    );
}

#[test]
fn mra_in_each_state() {
    for (answered, state) in [(Answered::Request, RequestSent), (Answered::Reply, ReplySent)] {
        let (service_timeout, private_data) = (Timeout::from_exponent(24), [0; 222]);
        let mra = |side: &Side, peer: &Side| {
            let (sender, receiver) = (peer.id, side.id);
            Message::Mra(Mra { sender, receiver, answered, service_timeout, private_data })
        };
        on_message(mra, &[(state, state, "")]);
    }
}

#[test]
fn rej_in_each_state() {
    for (reason, early, event) in [
        (RejectReason::Consumer, Idle, "Rejected 28"),
        (RejectReason::StaleConnection, TimeWait, "Rejected 10"),
    ] {
        on_message(
            |side, peer| reject(side, peer, reason),
            &[
                (RequestSent, early, event),
                (RequestReceived, early, event),
                (ReplySent, early, event),
                (ReplyReceived, TimeWait, event),
                (Established, TimeWait, event),
                (DisconnectSent, TimeWait, event),
            ],
        );
    }
}

#[test]
fn dreq_in_each_state() {
    on_message(
        |side, peer| disconnect_request(side, peer, own_qpn(side)),
        &[
            (RequestSent, RequestSent, "DREP"),
            (ReplySent, DisconnectReceived, "DisconnectRequested"),
            (Established, DisconnectReceived, "DisconnectRequested"),
            (DisconnectSent, DisconnectReceived, "DisconnectRequested"),
            (TimeWait, TimeWait, "DREP"),
        ],
    );
}

#[test]
fn dreq_with_the_senders_qpn_is_ignored() {
    on_message(
        |side, peer| disconnect_request(side, peer, own_qpn(peer)),
        &[(RequestSent, RequestSent, "DREP")],
    );
}

#[test]
fn drep_in_each_state() {
    on_message(
        |side, peer| Message::DisconnectReply(Rtu::new(peer.id, side.id)),
        &[
            (DisconnectSent, TimeWait, "Disconnected"),
            (DisconnectReceived, TimeWait, "Disconnected"),
        ],
    );
}

#[test]
fn lap_in_each_state() {
    on_message(
        |side, peer| {
            Message::LoadAlternatePath(ibcm_mad::cm::LoadAlternatePath {
                sender: peer.id,
                receiver: side.id,
                receiver_qpn: own_qpn(side),
                remote_cm_timeout: Timeout::from_exponent(20),
                path: peer.other_link(1).for_req(),
                private_data: [0; 168],
            })
        },
        &[
            (ReplySent, Established, "Established, AlternateProposed"),
            (Established, Established, "AlternateProposed"),
        ],
    );
}

#[test]
fn another_senders_comm_id_finds_nothing() {
    on_message(|side, _| Message::Rtu(Rtu::new(CommId(99), side.id)), &[]);
    on_message(|side, _| Message::DisconnectReply(Rtu::new(CommId(99), side.id)), &[]);
}

/// Makes a call in every state, and checks it against `rows`. In a state with no row it must fail
/// and change nothing.
#[track_caller]
fn on_call(call: fn(&mut Endpoint, Instant, CommId) -> Result<(), WrongState>, rows: &[Row]) {
    for state in STATES {
        let (mut side, _) = side_in(state);
        let row = rows.iter().find(|row| row.0 == state);
        let (_, next, output) = *row.unwrap_or(&(state, state, ""));
        assert_eq!(call(&mut side.cm, side.now, side.id), row.map(drop).ok_or(WrongState(state)));
        assert_eq!((side.state(), side.output().as_str()), (next, output), "in {state:?}");
        assert_eq!(call(&mut side.cm, side.now, CommId(99)), Err(WrongState(Idle)));
    }
}

#[test]
fn each_call_in_each_state() {
    on_call(
        |cm, now, id| cm.accept(now, id, &acceptance()),
        &[(RequestReceived, ReplySent, "REP")],
    );
    on_call(
        |cm, now, id| cm.load_alternate(now, id, link(1, 2)),
        &[(Established, Established, "LAP")],
    );
    on_call(|cm, now, id| cm.answer_alternate(now, id, Ok(link(1, 2))), &[]);
    on_call(|cm, _, id| cm.migrated(id), &[]);
    on_call(Endpoint::send_rtu, &[(ReplyReceived, Established, "RTU")]);
    on_call(Endpoint::notify, &[(ReplySent, Established, "Established")]);
    on_call(
        Endpoint::disconnect,
        &[(Established, DisconnectSent, "DREQ"), (DisconnectReceived, TimeWait, "DREP")],
    );
    on_call(
        |cm, now, id| cm.reject(now, id, RejectReason::NoResources, [0; 148]),
        &[
            (RequestReceived, Idle, "REJ 3 REQ"),
            (ReplyReceived, Idle, "REJ 3 REP"),
            (ReplySent, TimeWait, "REJ 3 other"),
        ],
    );
}

#[test]
fn release_in_each_state_tells_the_peer_and_leaves_nothing() {
    for (state, next, output) in [
        (RequestSent, Idle, "REJ 4 other"),
        (RequestReceived, Idle, "REJ 28 REQ"),
        (ReplySent, TimeWait, "REJ 28 other"),
        (ReplyReceived, Idle, "REJ 28 REP"),
        (Established, DisconnectSent, "DREQ"),
        (DisconnectSent, DisconnectSent, ""),
        (DisconnectReceived, TimeWait, "DREP"),
        (TimeWait, TimeWait, ""),
    ] {
        let (mut side, _) = side_in(state);
        side.release();
        side.release();
        assert_eq!((side.state(), side.output().as_str()), (next, output), "in {state:?}");
        side.run_out_timers();
        assert!(side.is_empty() && side.cm.poll_event().is_none(), "in {state:?}");
    }
}

#[test]
fn silence_in_each_waiting_state_draws_15_resends() {
    for (state, name, interval, next, event) in [
        (RequestSent, "REQ", time(20) + time(17), Idle, "TimedOut"),
        (ReplySent, "REP", time(20), Idle, "TimedOut"),
        (DisconnectSent, "DREQ", time(20) + time(17), TimeWait, "Disconnected"),
    ] {
        let (mut side, _) = side_in(state);
        for _ in 0..15 {
            assert_eq!((side.waits(), side.output().as_str()), (interval, name));
        }
        assert_eq!((side.waits(), side.output().as_str()), (interval, event));
        assert_eq!((side.state(), side.cm.counters().resent), (next, 15));
    }
}
