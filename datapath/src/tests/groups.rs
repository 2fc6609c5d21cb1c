//! Attaching a queue pair to multicast groups, and detaching it.

use ibcm_mad::{Gid, Lid};

use super::datagrams::{DatagramFixture, datagram_fixture};
use super::*;
use crate::backend::Object;

const GROUP: Gid = Gid([0xff; 16]);

fn lids(mock: &Mock) -> Vec<u16> {
    mock.state().groups.iter().map(|group| group.2.0).collect()
}

#[test]
fn the_last_guard_detaches_and_then_frees_the_queue_pair() {
    let DatagramFixture { mock, queue_pair, .. } = datagram_fixture(false);
    let attach = |gid, lid| queue_pair.control().attach_group(gid, Lid(lid)).unwrap();
    let (first, second) = (attach(GROUP, 0xc001), attach(GROUP, 0xc001));
    drop(attach(Gid([0xfe; 16]), 0xc002));
    drop((first, queue_pair));
    assert_eq!((lids(&mock), mock.state().count(Object::QueuePair)), (vec![0xc001], 1));
    drop(second);
    assert_eq!((lids(&mock), mock.state().count(Object::QueuePair)), (vec![], 0));
}

#[test]
fn a_group_moves_to_a_new_lid_or_stays_where_it_was() {
    let DatagramFixture { mock, queue_pair, .. } = datagram_fixture(false);
    let attach = |lid| queue_pair.control().attach_group(GROUP, Lid(lid));
    let old = attach(0xc001).unwrap();
    mock.state().refused_lid = Some(Lid(1));
    assert!(attach(1).is_err());
    assert_eq!(lids(&mock), [0xc001]);
    let new = attach(0xc002).unwrap();
    drop(old);
    assert_eq!(lids(&mock), [0xc002]);
    drop(new);
    assert_eq!(lids(&mock), []);
}

#[test]
fn a_connected_queue_pair_joins_no_group() {
    let attached = fixture(1).queue_pair.control().attach_group(GROUP, Lid(0));
    assert!(matches!(attached, Err(Error::NotForDatagrams)));
}
