//! A queue pair that has been through RESET serves the same Linux host again.

use std::time::Duration;

use ibcm::Stack;
use ibcm_tests::options;

use crate::harness::{BARE, LINUX, RXE, eventually};
use crate::rping;

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn one_rxe_queue_pair_serves_rping_three_times() {
    BARE.enter(|| {
        let stack = Stack::on(RXE.name).unwrap();
        let options = options().pool(1).ack_timeout(Duration::from_millis(250));
        let peers_of_linux = || {
            let (server, address) = rping::server(LINUX.v4, 4096);
            let connection = stack.connect_with(address, &options).unwrap();
            stack.fill_pools().unwrap();
            rping::ping(&connection, 4096);
            let pairs = LINUX.run("rdma resource show qp link rxe0/1 type RC state RTS");
            let ours = pairs.split_whitespace().skip_while(|&word| word != "rqpn").nth(1);
            let ours: u32 = ours.unwrap().parse().unwrap();
            connection.close().unwrap();
            server.finish();
            eventually("it is back in the pool", || stack.counters().pooled == 2);
            ours
        };
        let [first, second, third] = [(); 3].map(|()| peers_of_linux());
        assert_eq!([second, third], [first; 2]);
    });
}
