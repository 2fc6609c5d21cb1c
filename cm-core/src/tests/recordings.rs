//! Replays recorded exchanges between two Linux hosts. Given either host's comm ID and PSN, an
//! endpoint must send the messages that it sent.

use ibcm_mad::cm::{RejectReason, Reply};
use ibcm_test_kit::recordings;

use super::*;

fn recorded(name: &str) -> Vec<CmMad> {
    recordings::recorded(name).iter().map(|bytes| CmMad::parse(bytes).unwrap()).collect()
}

fn request_in(mads: &[CmMad]) -> &Request {
    let Message::Request(request) = &mads[0].message else { panic!() };
    request
}

fn reply_in(mads: &[CmMad]) -> &Reply {
    let reply = mads.iter().find_map(|mad| match &mad.message {
        Message::Reply(reply) => Some(reply),
        _ => None,
    });
    reply.unwrap()
}

fn client_of(mads: &[CmMad]) -> Side {
    let request = request_in(mads);
    let choices = CountingChoices {
        comm_id: request.sender.0,
        psn: request.starting_psn.0,
        transaction_id: 0,
    };
    let mut client = Side::new(CLIENT, SERVER, choices);
    client.link.port.node_guid = request.node_guid;
    client.link.path.flow_label = request.primary.flow_label;
    let Request { responder_resources, initiator_depth, .. } = *request;
    let proposal = ReqParams {
        transport: request.transport,
        ece: request.ece,
        psn: None,
        service_id: request.service_id,
        qpn: request.qpn,
        depths: ReadDepths { responder_resources, initiator_depth },
        retry_count: request.retry_count,
        rnr_retry_count: request.rnr_retry_count,
        flow_control: request.flow_control,
        private_data: request.private_data,
        ..proposal()
    };
    client.id = client.cm.connect(client.now, client.link, &proposal);
    client
}

fn server_of(mads: &[CmMad]) -> Side {
    let reply = reply_in(mads);
    let choices =
        CountingChoices { comm_id: reply.sender.0, psn: reply.starting_psn.0, transaction_id: 0 };
    let mut server = Side::new(SERVER, CLIENT, choices);
    server.link.port.node_guid = reply.node_guid;
    server
}

/// Does what the application or the clock did, for `side` to send `mad`.
fn prompt(side: &mut Side, mad: &CmMad) {
    match (&mad.message, side.state()) {
        (Message::Reply(reply), State::RequestReceived) => {
            let Reply { qpn, rnr_retry_count, flow_control, private_data, .. } = *reply;
            let Reply { responder_resources, initiator_depth, .. } = *reply;
            let acceptance = RepParams {
                ece: reply.ece,
                qpn,
                rnr_retry_count,
                flow_control,
                srq: false,
                private_data,
            };
            side.cm
                .set_depths(side.id, ReadDepths { responder_resources, initiator_depth })
                .unwrap();
            side.cm.accept(side.now, side.id, &acceptance).unwrap();
        }
        (Message::Rtu(_), _) => side.confirm(),
        (Message::DisconnectRequest(_) | Message::DisconnectReply(_), _) => side.disconnect(),
        _ => drop(side.waits()),
    }
}

#[test]
fn both_sides_send_what_linux_sent() {
    // Who sent each MAD: the client or the server, in lower case if it was lost.
    for (name, senders) in [
        ("rping-ipv4", "CSCCS"),
        ("nvme-discovery", "CSCCS"),
        ("slow-accept", "CCSSCCS"),
        ("lost-req", "cCSCSC"),
        ("lost-rep", "CsSCSC"),
        ("lost-rtu", "CScSCSC"),
    ] {
        let mads = recorded(name);
        assert_eq!(mads.len(), senders.len());
        let mut sides = [client_of(&mads), server_of(&mads)];
        for (linux, sender) in mads.iter().zip(senders.chars()) {
            let from = usize::from(sender.eq_ignore_ascii_case(&'s'));
            let side = &mut sides[from];
            let ours = side.cm.poll_transmit().or_else(|| {
                prompt(side, linux);
                side.cm.poll_transmit()
            });
            let ours = ours.unwrap().mad;
            assert_eq!(ours.message, linux.message, "{name}");
            if ["REP", "MRA", "DREP"].contains(&ours.message.name()) {
                assert_eq!(ours.transaction_id, linux.transaction_id, "{name}");
            }
            if sender.is_uppercase() {
                sides[1 - from].gets(linux);
            }
        }
        for side in sides {
            assert_eq!((side.state(), side.drops()), (State::TimeWait, 0), "{name}");
        }
    }
}

#[test]
fn a_refusal_is_linuxs() {
    let mads = recorded("no-listener");
    let (_, mut server) = pair();
    let incoming = server.cm.receive(server.now, server.link.via(), &mads[0].encode());
    server.cm.refuse(incoming.unwrap(), RejectReason::InvalidServiceId);
    assert_eq!(server.sends("REJ 8 REQ"), mads[1]);
    assert!(server.is_empty());
}

#[test]
fn the_rej_of_a_dying_listener_is_linuxs() {
    let mads = recorded("listener-dies");
    let Message::Reject(reject) = &mads[1].message else { panic!() };
    let mut server = Side::new(SERVER, CLIENT, counting(reject.sender.0));
    server.gets(&mads[0]);
    server.release();
    assert_eq!(server.sends("REJ 28 REQ"), mads[1]);
}

#[test]
fn linuxs_rejs_end_our_request() {
    for (name, output) in
        [("no-listener", "REQ, Rejected 8"), ("listener-dies", "REQ, Rejected 28")]
    {
        let mads = recorded(name);
        let mut client = client_of(&mads);
        client.gets(&mads[1]);
        assert_eq!(client.output(), output);
    }
}
