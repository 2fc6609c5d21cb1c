//! What the handshake agrees on.

use ibcm::testing::Network;
use ibcm::{Access, QueueSizes};
use ibcm_tests::{TIMEOUT, both, listen, nodes, options, pattern, queued_pair};

#[test]
fn sixteen_reads_are_agreed_on_and_complete_together() {
    const PART: usize = 10_000;
    let mut ends = queued_pair::<usize>(&QueueSizes::default());
    let data = pattern(16 * PART);
    for _each_direction in 0..2 {
        let [reader, owner] = &mut ends;
        let held = reader.qp_attributes().unwrap();
        assert_eq!([held.initiator_depth, held.responder_resources], [Some(16); 2]);
        let memory = owner.domain().expose(data.len(), Access::REMOTE_READ).unwrap();
        memory.write_at(0, &data).unwrap();
        let pool = reader.domain().pool(16, PART).unwrap();
        let mut batch = reader.batch();
        for part in 0..16 {
            let from = memory.remote().slice((part * PART) as u64, PART as u64).unwrap();
            batch.read(pool.take().unwrap(), from, part).unwrap();
        }
        batch.submit().unwrap();
        for (part, expected) in data.chunks(PART).enumerate() {
            let done = reader.next_completion(TIMEOUT).unwrap();
            assert_eq!((done.tag, done.status), (part, Ok(())));
            assert!(done.buffers[0][..] == *expected);
        }
        ends.reverse();
    }
}

#[test]
fn the_requests_path_carries_the_type_of_service() {
    let [client, server] = nodes(&Network::new(0)).map(|node| node.stack());
    let listener = listen(&server, &options());
    let (_, path) = both(
        || client.connect_with(listener.addresses()[0], &options().type_of_service(104)),
        || listener.next_request_timeout(TIMEOUT).unwrap().path(),
    );
    assert_eq!(path.traffic_class, 104);
}
