//! Many connections at once.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use ibcm::cm::{Dropped, EventKind};
use ibcm::testing::Network;
use ibcm_tests::{TIMEOUT, eventually, nodes, options};

use super::ends::End;

#[test]
fn waves_of_ten_thousand_take_the_same_work_and_leave_nothing() {
    const WAVE: usize = 10_000;
    // As many MADs as the smallest socket buffer that Linux grants by default is sure to hold.
    const AT_ONCE: usize = 50;
    let [mut near, mut far] = nodes(&Network::new(0)).map(|node| End::new(node.stack()));
    (near.early_resends, far.early_resends) = (false, false);
    let (_listener, address) = far.listen(0);
    let counters = || [&near, &far].map(|end| end.stack.counters());
    for wave in 1..=3 {
        let mut open = Vec::new();
        for _ in 0..WAVE / AT_ONCE {
            // No resend would come in time to hide a stall.
            let clients: Vec<_> = (0..AT_ONCE).map(|_| near.ask(address, 2 * TIMEOUT)).collect();
            open.push((far.serve(&near, &clients), clients));
        }
        assert_eq!(counters().map(|counters| counters.connections), [WAVE; 2]);

        let refused = near.ask(address, 2 * TIMEOUT);
        drop(far.next());
        let refusal = near.next().kind.into_result().unwrap_err();
        assert!(refusal.to_string().contains("the peer refused the connection"), "{refusal}");
        drop(refused);

        let received = || near.stack.counters().mads.received as usize;
        let before = received();
        for (done, (servers, clients)) in open.into_iter().enumerate() {
            // The DREPs must not pile up unread, or some would be dropped.
            eventually(|| received() + 20 * AT_ONCE >= before + done * AT_ONCE);
            drop(clients);
            let mut ended = 0;
            while ended < servers.len() {
                ended += usize::from(matches!(far.next().kind, EventKind::Disconnected));
            }
        }
        eventually(|| counters().map(|counters| counters.connections) == [0; 2]);
        // REQ, RTU and DREQ one way, REP and DREP the other, and the refusal.
        let sent = [3 * WAVE + 1, 2 * WAVE + 1].map(|each| (wave * each as u64, 0));
        assert_eq!(counters().map(|counters| (counters.mads.sent, counters.mads.resent)), sent);
    }
}

#[test]
fn sixty_four_requests_pass_a_backlog_of_one_and_none_is_rejected() {
    let [near, far] = nodes(&Network::new(0)).map(|node| End::new(node.stack()));
    let (_listener, address) = far.listen(1);
    let clients: Vec<_> = (0..64).map(|_| near.ask(address, Duration::from_secs(2))).collect();
    eventually(|| far.stack.counters().mads.dropped(Dropped::BacklogFull) >= 63);

    let mut requests = Vec::new();
    while requests.len() < clients.len() {
        let event = far.next();
        let EventKind::ConnectRequest(id, _) = event.kind else { panic!("{event:?}") };
        requests.push(id);
    }
    requests.iter().for_each(|id| id.accept(&far.parameters()).unwrap());
    near.expect(64, |kind| matches!(kind, EventKind::ConnectResponse(_)));
    clients.iter().for_each(|id| id.establish().unwrap());
    far.expect(64, |kind| matches!(kind, EventKind::Established(_)));
    assert!(near.stack.counters().mads.resent >= 63);
    assert_eq!(far.stack.counters().mads.rejects_sent.iter().map(|(_, sent)| sent).sum::<u64>(), 0);
}

#[test]
fn silent_destinations_hold_up_no_live_one_and_each_gets_one_error() {
    let network = Network::new(0);
    let [client, live] = nodes(&network);
    let near = End::new(client.stack());
    // These addresses are not nodes of the network, so nothing is sent to them.
    let ask = |third, interval| -> Vec<_> {
        (1..=200).map(|last| near.ask((IpAddr::from([127, 0, third, last]), 7), interval)).collect()
    };
    let _pending = ask(1, TIMEOUT);
    let giving_up = ask(2, Duration::from_millis(50));

    let (ours, theirs) = network.connect(&client, &live, &options()).unwrap();
    ours.send(b"alive").unwrap();
    assert_eq!(theirs.recv().unwrap().unwrap(), b"alive");

    let mut pending: HashSet<_> = giving_up.iter().map(|id| id.key()).collect();
    while !pending.is_empty() {
        let event = near.next();
        assert!(pending.remove(&event.id), "{event:?}");
        assert!(matches!(event.kind, EventKind::Unreachable), "{event:?}");
    }
    assert!(near.is_quiet());
}
