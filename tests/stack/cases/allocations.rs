//! Posting and polling allocate nothing, whatever is posted.

use ibcm::datapath::{CompletionQueue, Operation, QueuePair, SharedReceiveQueue};
use ibcm::{Access, QueueSizes};
use ibcm_test_kit::allocator::{Counting, allocations};
use ibcm_tests::{TIMEOUT, both, listen, options, queued_pair, soft};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What this thread allocates in many rounds, from the first on.
fn allocations_of(mut round: impl FnMut()) -> usize {
    let before = allocations();
    (0..300).for_each(|_| round());
    allocations() - before
}

#[test]
fn the_count_sees_an_allocation() {
    assert_eq!(allocations_of(|| drop(std::hint::black_box(Box::new(1)))), 300);
}

#[test]
fn no_kind_of_request_allocates() {
    let [mut near, mut far] = queued_pair(&QueueSizes::default().inline_bytes(8).loans(2));
    let [ours, theirs] = [&near, &far].map(|end| end.domain().pool(8, 5000).unwrap());
    let rights = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    let memory = far.domain().expose(5000, rights).unwrap();
    let count = allocations_of(|| {
        (0..2).for_each(|_| far.post_recv(theirs.take().unwrap(), ()).unwrap());
        near.post_recv((), ()).unwrap();
        let mut batch = near.batch();
        let [returned, revoked] =
            [(); 2].map(|()| batch.lend(ours.take().unwrap(), rights, ()).unwrap());
        batch.revoke(revoked).unwrap();
        batch.write(ours.take().unwrap(), memory.remote(), ()).unwrap().unsignalled();
        batch.read(ours.take().unwrap(), memory.remote(), ()).unwrap();
        batch.fetch_add(ours.take().unwrap(), memory.remote(), 1, ()).unwrap();
        batch.send_inline(b"inline", ()).unwrap();
        batch.send(ours.take().unwrap(), ()).unwrap().immediate(1);
        batch.submit().unwrap();
        (0..2).for_each(|_| far.next_completion(TIMEOUT).unwrap().status.unwrap());
        far.batch().send_and_invalidate((), returned.remote().key(), ()).unwrap();
        far.next_completion(TIMEOUT).unwrap().status.unwrap();
        (0..8).for_each(|_| near.next_completion(TIMEOUT).unwrap().status.unwrap());
    });
    assert_eq!(count, 0);
}

#[test]
fn neither_a_poster_nor_a_shared_receive_queue_allocates() {
    let listener = listen(&soft(), &options());
    let route = soft().route(listener.addresses()[0], &options()).unwrap();
    let sizes = QueueSizes::default();
    let (client, (server, _queue_pair, mut shared, mut completions)) = both(
        || route.prepare(&sizes).unwrap().connect().unwrap(),
        || {
            let request = listener.next_request().unwrap();
            let mut completions = CompletionQueue::new(request.domain().device(), 128).unwrap();
            let shared = SharedReceiveQueue::new(request.domain(), &mut completions, 4).unwrap();
            let queue_pair =
                QueuePair::with_shared_receives(&shared, &mut completions, &sizes).unwrap();
            let server = request.adopt(queue_pair.control()).unwrap().accept().unwrap();
            (server, queue_pair, shared, completions)
        },
    );
    let pool = server.domain().pool(1, 64).unwrap();
    let (_open, mut posters) = client.share(2).unwrap();
    let count = allocations_of(|| {
        for poster in &mut posters {
            shared.post_recv(pool.take().unwrap(), ()).unwrap();
            poster.post(Operation::Send, (), ()).unwrap();
            poster.wait(TIMEOUT).unwrap().unwrap().status.unwrap();
            completions.wait(TIMEOUT).unwrap();
            completions.poll().next().unwrap().status.unwrap();
        }
    });
    assert_eq!(count, 0);
}
