//! UD queue pairs, and the cache of address handles.

use std::time::{Duration, Instant};

use ibcm_mad::{AddressVector, Lid, Qpn};
use rustix::io::Errno;

use super::*;
use crate::backend::{Object, WorkCompletion, opcode, status};

/// One UD queue pair in RTS.
pub struct DatagramFixture {
    pub mock: Arc<Mock>,
    pub pool: Pool,
    pub completions: CompletionQueue<u32>,
    pub queue_pair: DatagramQueuePair<u32>,
}

pub fn datagram_fixture(is_ethernet: bool) -> DatagramFixture {
    let (mock, domain) = domain();
    mock.state().is_ethernet = is_ethernet;
    let mut completions = CompletionQueue::new(domain.device(), 8).unwrap();
    let queue_pair = DatagramQueuePair::new(&domain, &mut completions, &sizes(4)).unwrap();
    for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
        queue_pair.control().modify(&QpAttributes::for_datagrams(state, 1, 0, 7)).unwrap();
    }
    DatagramFixture { mock, pool: domain.pool(8, 4096).unwrap(), completions, queue_pair }
}

fn at(lid: u16) -> AddressVector {
    AddressVector { lid: Lid(lid), ..AddressVector::default() }
}

pub fn destination(domain: &Domain) -> Destination {
    Destination { handle: domain.address_handle(1, &at(3)).unwrap(), qpn: Qpn(9), qkey: 0x0b1b }
}

fn state_of(queue_pair: &DatagramQueuePair<u32>) -> QpState {
    queue_pair.control().query().unwrap().state.unwrap()
}

#[test]
fn a_send_names_its_destination_and_holds_its_handle_until_polled() {
    let DatagramFixture { mock, pool, mut completions, mut queue_pair } = datagram_fixture(false);
    assert!(queue_pair.control().is_datagram() && !fixture(1).queue_pair.control().is_datagram());
    let to = destination(pool.domain());
    queue_pair.send([holding(&pool, b"he"), holding(&pool, b"llo")], &to, None, 0).unwrap();
    queue_pair.send((), &to, Some(5), 1).unwrap();
    let sends = mock.state().sends.clone();
    let target = sends[0].datagram;
    assert_eq!((target.address, target.qpn, target.qkey), (to.handle.handle(), 9, 0x0b1b));
    assert_eq!((sends[0].opcode, &*sends[0].bytes), (opcode::SEND, &b"hello"[..]));
    assert_eq!((sends[1].opcode, sends[1].immediate), (opcode::SEND_WITH_IMMEDIATE, 5u32.to_be()));
    drop(to);
    assert_eq!((mock.state().count(Object::Address), queue_pair.send_room()), (1, 2));
    mock.state().finish_sends();
    let done: Vec<_> = completions.poll().map(|it| (it.status, it.length, it.sender())).collect();
    assert_eq!(done, [(DONE, 5, None), (DONE, 0, None)]);
    assert_eq!(mock.state().count(Object::Address), 0);
}

#[test]
fn a_handle_outlives_a_send_that_is_never_reported() {
    let DatagramFixture { mock, pool, completions, mut queue_pair } = datagram_fixture(false);
    mock.state().never_flush = true;
    queue_pair.send((), &destination(pool.domain()), None, 0).unwrap();
    let control = queue_pair.control();
    drop((completions, queue_pair, pool));
    assert_eq!(mock.state().count(Object::Address), 1);
    drop(control);
    assert!(mock.state().live.is_empty());
}

#[test]
fn a_bad_request_comes_back_with_its_reason() {
    let DatagramFixture { mock, pool, mut completions, mut queue_pair } = datagram_fixture(false);
    let (own, to) = (pool.domain(), destination(pool.domain()));
    let refused =
        queue_pair.send([pool.take().unwrap(), holding(&pool, b"!")], &to, None, 1).unwrap_err();
    assert_eq!(refused.to_string(), "the length of a datagram is 4097, but must be from 0 to 4096");
    assert_eq!((refused.tag, refused.buffers.len()), (1, 2));
    let foreign = destination(&own.device().create_domain().unwrap());
    assert!(matches!(
        queue_pair.send((), &foreign, None, 2).unwrap_err().error,
        Error::ForeignAddress
    ));
    let too_high = Destination { qpn: Qpn(1 << 24), ..to.clone() };
    assert!(queue_pair.send((), &too_high, None, 3).unwrap_err().to_string().contains("QPN"));
    mock.state().accept = Some(0);
    assert_eq!(queue_pair.send(pool.take().unwrap(), &to, None, 4).unwrap_err().buffers.len(), 1);
    for short in [Buffers::default(), own.buffer(HEADER_ROOM - 1).unwrap().into()] {
        assert!(queue_pair.post_recv(short, 5).unwrap_err().to_string().contains("from 40"));
    }
    assert_eq!((queue_pair.send_room(), queue_pair.recv_room()), (4, 4));

    queue_pair.post_recv(own.buffer(HEADER_ROOM).unwrap(), 6).unwrap();
    queue_pair.send(pool.take().unwrap(), &to, None, 7).unwrap();
    mock.state().finish_sends();
    assert_eq!(outcomes(&mut completions), [(7, DONE)]);
}

#[test]
fn a_failed_send_spares_the_receives_and_sending_resumes() {
    let DatagramFixture { mock, pool, mut completions, mut queue_pair } = datagram_fixture(false);
    let to = destination(pool.domain());
    queue_pair.post_recv(pool.take().unwrap(), 0).unwrap();
    queue_pair.send((), &to, None, 1).unwrap();
    mock.state().states.insert(queue_pair.number().0 as usize, QpState::SendQueueError);
    mock.state().finish_send(status::LOCAL_LENGTH);
    assert_eq!(outcomes(&mut completions), [(1, Err(WcStatus::LocalLength))]);
    queue_pair.send((), &to, None, 2).unwrap();
    assert_eq!(state_of(&queue_pair), QpState::ReadyToSend);
    queue_pair.post_recv(pool.take().unwrap(), 3).unwrap();
    assert_eq!((outcomes(&mut completions), mock.state().receives.len()), (vec![], 2));
}

#[test]
fn after_a_failed_receive_later_ones_are_flushed_only_in_err() {
    for (state, expected) in [(QpState::ReadyToSend, vec![]), (QpState::Error, vec![(1, FLUSHED)])]
    {
        let DatagramFixture { mock, pool, mut completions, mut queue_pair } =
            datagram_fixture(false);
        queue_pair.post_recv(pool.take().unwrap(), 0).unwrap();
        mock.state().states.insert(queue_pair.number().0 as usize, state);
        mock.state()
            .finish_receive(WorkCompletion { status: status::LOCAL_LENGTH, ..Default::default() });
        assert_eq!(completions.poll().next().unwrap().sender(), None);
        queue_pair.post_recv(pool.take().unwrap(), 1).unwrap();
        assert_eq!((outcomes(&mut completions), state_of(&queue_pair)), (expected, state));
    }
}

#[test]
fn a_refused_transition_is_explained_by_the_rules_of_ud() {
    let (mock, domain) = domain();
    let mut completions = CompletionQueue::<u32>::new(domain.device(), 2).unwrap();
    let queue_pair = DatagramQueuePair::new(&domain, &mut completions, &sizes(1)).unwrap();
    mock.state().fail_modify = true;
    let mut init = QpAttributes::for_datagrams(QpState::Init, 1, 0, 7);
    (init.qkey, init.access) = (None, Some(Access::empty()));
    let error = queue_pair.control().modify(&init).unwrap_err().to_string();
    assert!(error.ends_with("qkey is missing, access is not allowed"), "{error}");
}

#[test]
fn the_cache_evicts_the_least_recently_used() {
    let (mock, domain) = domain();
    let (mut cache, now) = (AddressCache::new(&domain, 1, 2), Instant::now());
    let mut get = |lid| cache.get_at(now, &at(lid)).unwrap().handle();
    let [first, second, again, _third] = [1, 2, 1, 3].map(&mut get);
    assert_eq!((again, get(1), mock.state().count(Object::Address)), (first, first, 2));
    assert_ne!(get(2), second);
}

#[test]
fn the_cache_renews_even_a_busy_entry_and_keeps_no_failure() {
    let (mock, domain) = domain();
    let (mut cache, start) = (AddressCache::new(&domain, 1, 0), Instant::now());
    let mut get = |seconds| cache.get_at(start + Duration::from_secs(seconds), &at(1));
    let first = get(0).unwrap();
    assert_eq!(get(9).unwrap(), first);
    mock.state().fail_create = Some((Object::Address, Errno::HOSTUNREACH));
    assert!(get(10).is_err());
    mock.state().fail_create = None;
    assert_ne!(get(10).unwrap(), first);
}
