//! The attributes of each transition, with every number different so that a swap shows.

use ibcm_mad::{Access, Psn, QpAttributes, QpState, RnrTimer};

use super::*;

const WITH_READS: Access =
    Access::REMOTE_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_ATOMIC);

/// Each pair is responder resources, then initiator depth, as sent.
fn handshake(requested: [u8; 2], replied: [u8; 2]) -> [Side; 2] {
    let depths = |[responder_resources, initiator_depth]: [u8; 2]| ReadDepths {
        responder_resources,
        initiator_depth,
    };
    let (mut client, mut server) = pair();
    client.link.port.ack_delay = Timeout::from_exponent(19);
    server.link.port.ack_delay = Timeout::from_exponent(21);
    let proposal = ReqParams { depths: depths(requested), ..proposal() };
    client.id = client.cm.connect(client.now, client.link, &proposal);
    client.delivers_to(&mut server, "REQ");
    server.cm.set_depths(server.id, depths(replied)).unwrap();
    server.accept();
    server.delivers_to(&mut client, "REP");
    [client, server]
}

fn attributes(side: &Side, state: QpState) -> QpAttributes {
    side.cm.qp_attributes(side.id, state).unwrap()
}

#[test]
fn init_grants_reads_if_the_peers_message_asked_for_them() {
    let writes = Access::REMOTE_WRITE;
    for (requested, replied, granted) in
        [([1, 0], [2, 1], [WITH_READS, writes]), ([1, 2], [0, 0], [writes, WITH_READS])]
    {
        for (side, access) in handshake(requested, replied).iter().zip(granted) {
            let mut expected = QpAttributes::for_state(QpState::Init);
            (expected.port, expected.pkey_index, expected.access) =
                (Some(1), Some(2), Some(access));
            assert_eq!(attributes(side, QpState::Init), expected);
        }
    }
}

#[test]
fn rtr_expects_the_psn_that_we_announced() {
    let ends = [(0x5e, 0x101, 2), (0xc1, 0x201, 3)];
    for (side, (qpn, psn, resources)) in handshake([8, 9], [3, 2]).iter().zip(ends) {
        let mut expected = QpAttributes::for_state(QpState::ReadyToReceive);
        expected.address = Some(side.link.data);
        expected.mtu = Some(Mtu::Bytes1024);
        expected.peer_qpn = Some(Qpn(qpn));
        expected.receive_psn = Some(Psn(psn));
        expected.responder_resources = Some(resources);
        expected.rnr_timer = Some(RnrTimer::from_code(0));
        assert_eq!(attributes(side, QpState::ReadyToReceive), expected);
    }
}

#[test]
fn rts_takes_the_peers_psn_rnr_retries_and_ack_delay() {
    let ends = [(0x201, 4, 3, 20), (0x101, 6, 2, 19)];
    for (side, (psn, rnr_retries, depth, timeout)) in handshake([8, 9], [3, 2]).iter().zip(ends) {
        let mut expected = QpAttributes::for_state(QpState::ReadyToSend);
        expected.send_psn = Some(Psn(psn));
        expected.retry_count = Some(5);
        expected.rnr_retry_count = Some(rnr_retries);
        expected.initiator_depth = Some(depth);
        expected.ack_timeout = Some(Timeout::from_exponent(timeout));
        assert_eq!(attributes(side, QpState::ReadyToSend), expected);
    }
}

#[test]
fn a_request_is_answered_with_its_depths_crossed_by_default() {
    let (server, _) = side_in(State::RequestReceived);
    assert_eq!(attributes(&server, QpState::ReadyToReceive).responder_resources, Some(9));
    assert_eq!(attributes(&server, QpState::ReadyToSend).initiator_depth, Some(8));
}

#[test]
fn rtr_and_rts_need_a_peer_and_a_live_connection() {
    for state in [State::RequestSent, State::TimeWait] {
        let (side, _) = side_in(state);
        for step in [QpState::ReadyToReceive, QpState::ReadyToSend] {
            assert_eq!(side.cm.qp_attributes(side.id, step), Err(WrongState(state)));
        }
    }
}
