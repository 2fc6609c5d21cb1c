//! Replays recorded lookups between two Linux hosts. Given either host's numbers, we must send the
//! bytes that it sent.

use ibcm_test_kit::recordings::recorded;

use super::*;

/// Each recorded request's bytes, with those of its reply.
fn exchanges(name: &str) -> Vec<[Vec<u8>; 2]> {
    let all = recorded(name);
    let pairs: Vec<_> = (all.iter())
        .filter_map(|bytes| {
            let Message::SidrRequest(request) = parse(bytes).message else { return None };
            let answers = |bytes: &&Vec<u8>| matches!(parse(bytes).message, Message::SidrReply(reply) if reply.request_id == request.request_id);
            Some([bytes.clone(), all.iter().find(answers).unwrap().clone()])
        })
        .collect();
    assert!(!pairs.is_empty() && pairs.len() * 2 == all.len());
    pairs
}

fn parse(bytes: &[u8]) -> CmMad {
    CmMad::parse(bytes).unwrap()
}

#[test]
fn we_ask_as_linux_does_and_take_its_replies() {
    let now = Instant::now();
    for [request, reply] in ["udaddy", "udaddy-no-listener"].into_iter().flat_map(exchanges) {
        let CmMad { transaction_id, message: Message::SidrRequest(linux), .. } = parse(&request)
        else {
            panic!()
        };
        let mut choices = CountingChoices {
            comm_id: linux.request_id,
            psn: 0,
            transaction_id: transaction_id as u32,
        };
        let params = LookupParams {
            versions: Default::default(),
            service_id: linux.service_id,
            pkey: linux.pkey,
            private_data: linux.private_data,
            ..QUESTION
        };
        let mut client = Lookups::default();
        let id = client.resolve(now, SERVER, &params, &mut choices);
        let mut ours = sent(&mut client, SERVER);
        // The upper half is the kernel's number for its agent.
        ours.transaction_id |= transaction_id & !u64::from(u32::MAX);
        assert_eq!(ours.encode(), request);
        assert!(client.receive(now, SERVER, parse(&reply)).is_none());
        assert_eq!(client.poll_event(), Some((id, answered(&parse(&reply)))));
    }
}

#[test]
fn we_answer_as_linux_does() {
    let (now, mut server) = (Instant::now(), Lookups::default());
    for [request, reply] in exchanges("udaddy") {
        let id = admit(&mut server, now, CLIENT, &parse(&request));
        let qpn = reply_in(&parse(&reply)).qpn;
        server.answer(now, id, &Answer { qpn, private_data: [0; 136], ..ANSWER }).unwrap();
        assert_eq!(sent(&mut server, CLIENT).encode(), reply);
    }
}

#[test]
fn we_refuse_a_closed_port_as_linux_does() {
    let (now, mut server) = (Instant::now(), Lookups::default());
    for [request, reply] in exchanges("udaddy-no-listener") {
        let incoming = server.receive(now, CLIENT, parse(&request)).unwrap();
        server.refuse(now, incoming, SidrStatus::Unsupported);
        let ours = sent(&mut server, CLIENT);
        assert_eq!(ours, parse(&reply));
        assert_eq!(ours.encode(), reply);
    }
}
