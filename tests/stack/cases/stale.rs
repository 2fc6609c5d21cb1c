//! A connect that is refused as stale is made once more.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use ibcm::cm::{EventKind, Parameters};
use ibcm::mad::Qpn;
use ibcm::mad::cm::{CmMad, Message};
use ibcm::mad::port::{Envelope, TappedPort};
use ibcm::{Address, RejectReason, Stack};
use ibcm_tests::{TIMEOUT, both, builder, options, soft};

type Connect = fn(&Stack, Address) -> ibcm::Result<()>;

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

const FORMS: [Connect; 4] = [
    |stack, to| stack.connect_with(to, &options()).map(drop),
    |stack, to| stack.connect_stream(to, &options()).map(|stream| stream.abort()),
    |stack, to| block_on(ibcm::tokio::Connection::connect_with(stack, to, &options())).map(drop),
    |stack, to| block_on(ibcm::tokio::Stream::connect(stack, to, &options())).map(drop),
];

/// Gives each request its answer: a refusal, or `None` to accept. Returns the reason of the
/// client's error, and how many comm IDs and QPNs it has used.
fn answer(
    connect: Connect,
    answers: &[Option<RejectReason>],
) -> (Option<RejectReason>, [usize; 2]) {
    let seen = Arc::new(Mutex::new((HashSet::new(), HashSet::new())));
    let record = seen.clone();
    let client = builder().devices("soft".parse().unwrap()).wrap_ports(move |port| {
        let record = record.clone();
        Arc::new(TappedPort::new(port, move |_, mad: &Envelope| {
            if let Ok(Message::Request(request)) = CmMad::parse(&mad.bytes).map(|mad| mad.message) {
                let (comm_ids, qpns) = &mut *record.lock().unwrap();
                comm_ids.insert(request.sender);
                qpns.insert(request.qpn);
            }
        }))
    });
    let (client, server) = (client.open().unwrap(), soft());
    let (channel, address) = (server.event_channel(), (server.addresses()[0], 7471).into());
    let listener = channel.create_id().unwrap();
    listener.bind(address).and_then(|()| listener.listen(0)).unwrap();
    let serve = |answer: &Option<RejectReason>| loop {
        let event = channel.next_event_timeout(TIMEOUT).unwrap().unwrap();
        if let EventKind::ConnectRequest(id, _) = event.kind {
            let mut terms = Parameters::default();
            (terms.qpn, terms.private_data) = (Some(Qpn(77)), b"ibcm stream 1\n".to_vec());
            answer.map_or_else(|| id.accept(&terms), |reason| id.reject_for(reason, &[])).unwrap();
            break id;
        }
    };
    let (outcome, _ids) =
        both(|| connect(&client, address), || answers.iter().map(serve).collect::<Vec<_>>());
    let (comm_ids, qpns) = &*seen.lock().unwrap();
    (outcome.err().map(|error| error.rejection().unwrap().reason), [comm_ids.len(), qpns.len()])
}

#[test]
fn a_stale_refusal_is_followed_by_one_request_with_a_new_comm_id_and_qpn() {
    let stale = Some(RejectReason::StaleConnection);
    for connect in FORMS {
        assert_eq!(answer(connect, &[stale, None]), (None, [2, 2]));
        assert_eq!(answer(connect, &[stale, stale]), (stale, [2, 2]));
    }
}

#[test]
fn any_other_refusal_is_final() {
    let refusal = Some(RejectReason::Consumer);
    for connect in FORMS {
        assert_eq!(answer(connect, &[refusal]), (refusal, [1, 1]));
    }
}
