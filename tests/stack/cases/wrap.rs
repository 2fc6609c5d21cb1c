//! Comm IDs, transaction IDs, PSNs and ring indices that wrap while MADs and packets are lost.

use std::sync::Arc;
use std::time::Duration;

use ibcm::cm::CountingChoices;
use ibcm::mad::Psn;
use ibcm::mad::port::{Faults, FaultyPort};
use ibcm::{Devices, SoftConfig, Stack};
use ibcm_tests::{both, connect, listen, options, pattern};

const SEED_THAT_LOSES_THE_FIRST: u64 = 3;
const STEPS_TO_WRAP: u32 = 4;

fn unlucky(seed: u64) -> Stack {
    let mut faults = Faults::default();
    (faults.seed, faults.send_loss) = (seed, 0.2);
    ibcm_tests::builder()
        .devices(Devices::Soft(SoftConfig::loopback().loss(0.1, seed)))
        .choices(CountingChoices::below_wrap(STEPS_TO_WRAP))
        .wrap_ports(move |port| Arc::new(FaultyPort::new(port, faults)))
        .open()
        .unwrap()
}

#[test]
fn connections_and_their_data_cross_every_wrap_with_loss() {
    let (near, far) = (unlucky(SEED_THAT_LOSES_THE_FIRST), unlucky(1));
    let quick = options().resend_interval(Duration::from_millis(250)).message_size(20_000);
    let listener = listen(&far, &quick);
    let mut first_psns = Vec::new();
    for _ in 0..2 * STEPS_TO_WRAP {
        let (client, server) = connect(&near, &listener, &quick);
        assert!(near.counters().mads.resent > 0);
        first_psns.push(client.qp_attributes().unwrap().receive_psn.unwrap());
        both(
            || (0..8).for_each(|_| client.send(&pattern(20_000)).unwrap()),
            || (0..8).for_each(|_| assert!(server.recv().unwrap().unwrap() == pattern(20_000))),
        );
    }
    assert_eq!(first_psns[3..5], [Psn(Psn::MASK), Psn(0)]);
}
