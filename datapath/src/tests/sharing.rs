//! Shared receive queues, and queue pairs that threads share.

use super::*;
use crate::backend::WorkCompletion;

#[test]
fn shared_receives_end_in_any_order_and_the_rest_come_back_with_the_queue() {
    let Fixture { mock, domain, pool, mut completions, .. } = fixture(8);
    let mut shared = SharedReceiveQueue::new(&domain, &mut completions, 3).unwrap();
    let mut user = QueuePair::with_shared_receives(&shared, &mut completions, &sizes(4)).unwrap();
    (1..=3).for_each(|tag| shared.post_recv(pool.take().unwrap(), tag).unwrap());
    let refused = shared.post_recv(pool.take().unwrap(), 4).unwrap_err();
    assert!(matches!(refused.error, Error::QueueFull { depth: 3 }));
    assert!(matches!(
        user.post_recv(refused.buffers, 4).unwrap_err().error,
        Error::ReceivesAreShared
    ));

    let mut second = mock.state().receives.remove(1).unwrap();
    second.qpn = user.number().0;
    mock.state().report(&second, WorkCompletion { length: 5, ..Default::default() });
    let done = completions.poll().next().unwrap();
    assert_eq!((done.tag, done.qpn, done.buffers[0].len()), (2, user.number(), 5));

    mock.state().accept = Some(0);
    assert_eq!(shared.post_recv(pool.take().unwrap(), 5).unwrap_err().tag, 5);
    assert_eq!(shared.room(), 1);
    drop(shared);
    assert_eq!(outcomes(&mut completions), []);
    drop(user);
    let mut rest = outcomes(&mut completions);
    rest.sort_by_key(|&(tag, _)| tag);
    assert_eq!(rest, [(1, FLUSHED), (3, FLUSHED)]);
}

#[test]
fn each_poster_has_its_share_and_its_own_completions() {
    let Fixture { mock, pool, completions, mut queue_pair, .. } = fixture(4);
    queue_pair.post_recv(pool.take().unwrap(), 0).unwrap();
    let [mut first, mut second] = queue_pair.share(completions, 2).unwrap().try_into().unwrap();
    assert_eq!([first.send_room(), first.recv_room(), second.recv_room()], [2, 1, 1]);

    second.post(Operation::Send, (), 1).unwrap();
    first.post(Operation::Send, (), 2).unwrap();
    mock.state().accept = Some(0);
    second.post(Operation::Send, pool.take().unwrap(), 3).unwrap();
    assert!(matches!(
        second.post(Operation::Send, (), 4).unwrap_err().error,
        Error::QueueFull { .. }
    ));
    let too_long = first.post(Operation::Write(Remote::new(0, 0, 1)), pool.take().unwrap(), 5);
    assert_eq!(too_long.unwrap_err().buffers.len(), 1);

    mock.state().finish_sends();
    mock.state().finish_receive(WorkCompletion::default());
    let all = |poster: &mut Poster<u32>| {
        std::iter::from_fn(|| poster.poll()).map(|done| (done.tag, done.status)).collect::<Vec<_>>()
    };
    assert_eq!(all(&mut first), [(2, DONE), (0, DONE)]);
    assert_eq!(all(&mut second), [(3, Err(WcStatus::LocalOperation)), (1, DONE)]);
    assert!(second.wait(std::time::Duration::MAX).unwrap().is_none());
}

#[test]
fn a_queue_pair_on_a_shared_completion_queue_cannot_be_split() {
    let Fixture { domain, mut completions, queue_pair, .. } = fixture(4);
    let _other = connected(&domain, &mut completions, 4);
    assert!(matches!(queue_pair.share(completions, 2), Err(Error::CannotShare)));
}
