//! Pools, exposed memory and the program's own memory: bounds, alignment and clearing.

use rustix::io::Errno;

use super::*;
use crate::backend::Object;

#[test]
fn buffers_are_zeroed_disjoint_and_return_at_full_length() {
    let pool = domain().1.pool(2, 100).unwrap();
    let (mut first, second) = (pool.take().unwrap(), pool.take().unwrap());
    assert!(matches!(pool.take(), Err(Error::PoolEmpty { count: 2 })));
    assert_eq!(first.as_ptr().addr() % 4096, 0);
    first.fill(7);
    assert_eq!(*second, [0; 100]);

    first.fill_from(b"abc").unwrap();
    assert!(first.set_len(101).is_err() && first.fill_from(&[0; 101]).is_err());
    assert_eq!((&*first, first.capacity()), (&b"abc"[..], 100));
    drop(first);
    assert_eq!(pool.take().unwrap().len(), 100);
}

#[test]
fn impossible_sizes_are_errors() {
    let (_, domain) = domain();
    for (count, size) in [(0, 1), (1, 0), (usize::MAX, 1), (1, usize::MAX), (1 << 24, 1 << 31)] {
        assert!(domain.pool(count, size).is_err(), "{count} of {size}");
    }
    assert!(domain.expose(usize::MAX, Access::REMOTE_READ).is_err());
    assert!(CompletionQueue::<u32>::new(domain.device(), 1025).is_err());
    let mut completions = CompletionQueue::<u32>::new(domain.device(), 1024).unwrap();
    for sizes in [sizes(257), sizes(1).send_segments(5), sizes(1).inline_bytes(u32::MAX)] {
        let refused = QueuePair::new(&domain, &mut completions, &sizes);
        assert!(matches!(refused, Err(Error::OutOfRange { .. })), "{sizes:?}");
    }
}

#[test]
fn exposed_memory_is_copied_within_its_bounds() {
    let exposed = domain().1.expose(13, Access::REMOTE_WRITE).unwrap();
    exposed.write_at(10, b"abc").unwrap();
    let mut bytes = [1; 4];
    exposed.read_at(9, &mut bytes).unwrap();
    assert_eq!(&bytes, b"\0abc");
    assert!(exposed.write_at(11, b"abc").is_err());
    assert!(exposed.read_at(usize::MAX, &mut bytes).is_err());
    // The mock's key is the region's rights.
    let rights = Access::REMOTE_WRITE | Access::LOCAL_WRITE | Access::BIND_WINDOW;
    assert_eq!((exposed.remote().key(), exposed.remote().length()), (rights.bits(), 13));
}

#[test]
fn a_remote_slice_stays_inside_and_never_wraps() {
    let remote = Remote::new(100, 5, 10);
    assert_eq!(remote.slice(4, 6).unwrap(), Remote::new(104, 5, 6));
    assert!(remote.slice(4, 7).is_err() && remote.slice(u64::MAX, 2).is_err());
    assert!(Remote::new(u64::MAX - 1, 5, 10).slice(4, 1).is_err());
}

#[test]
fn the_memlock_limit_is_blamed_only_where_there_is_one() {
    let explain = |limit, cause: Errno| Error::registration_under(limit, 9000, cause.into());
    for cause in [Errno::NOMEM, Errno::PERM] {
        let words = explain(Some(4096), cause).to_string();
        for part in ["9000", "4096", "ulimit -l", "LimitMEMLOCK="] {
            assert!(words.contains(part), "{words}");
        }
    }
    assert!(matches!(explain(None, Errno::NOMEM), Error::Device { .. }));
    assert!(matches!(explain(Some(4096), Errno::INVAL), Error::Device { .. }));
}

#[test]
fn memory_that_cannot_be_deregistered_stays_mapped() {
    let (mock, domain) = domain();
    let mut buffer = domain.buffer(1).unwrap();
    buffer[0] = 7;
    let start = buffer.as_ptr();
    mock.state().fail_destroy = Some(Object::Region);
    drop((buffer, domain));
    assert_eq!(mock.state().count(Object::Domain), 1);
    // SAFETY: the mapping is leaked, which is what is tested.
    assert_eq!(unsafe { start.read_volatile() }, 7);
}

#[test]
fn the_users_memory_is_used_in_place_and_its_owner_dropped_last() {
    struct Owner([u8; 100], #[expect(dead_code, reason = "counted")] Arc<()>);
    impl AsMut<[u8]> for Owner {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    let ((_, domain), alive) = (domain(), Arc::new(()));
    let owner = Owner(std::array::from_fn(|at| at as u8), alive.clone());
    let pool = domain.pool_in(Memory::new(owner), 30).unwrap();
    let (_first, second) = (pool.take().unwrap(), pool.take().unwrap());
    assert_eq!((pool.count(), second[0]), (3, 30));
    drop((pool, _first));
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(second);
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[test]
fn alignment_is_kept_or_refused() {
    let (_, domain) = domain();
    let pool = domain.pool_in(Memory::aligned(4 << 20, 1 << 21).unwrap(), 1 << 21).unwrap();
    assert!((0..2).all(|_| pool.take().unwrap().as_ptr().addr().is_multiple_of(1 << 21)));
    assert!(Memory::aligned(8, 24).is_err());
    assert!(domain.pool_in(Memory::new(vec![0; 7]), 8).is_err());
    assert!(domain.expose_memory(Memory::new(vec![0; 12]), Access::empty()).is_err());

    let exposed = domain.expose(20, Access::empty()).unwrap();
    assert_eq!([8, 4, 16].map(|offset| exposed.atomic(offset).is_ok()), [true, false, false]);
}

#[test]
fn a_buffer_holds_nothing_of_an_earlier_user_whoever_wrote_it() {
    let mut fixture = fixture(8);
    let pool = fixture.domain.pool(1, 16).unwrap();
    let assert_clear = || assert_eq!(*pool.take().unwrap(), [0; 16]);
    let writes: [fn(&mut Buffer); 4] = [
        |buffer| buffer.fill(7),
        |buffer| buffer[9] = 7,
        |buffer| buffer.fill_from(b"secret").unwrap(),
        |buffer| (buffer[..12].fill(7), buffer.fill_from(b"less").unwrap()).1,
    ];
    for write in writes {
        write(&mut pool.take().unwrap());
        assert_clear();
    }

    fixture.queue_pair.post_recv(pool.take().unwrap(), 0).unwrap();
    fixture.mock.state().deliver(b"from a peer", Default::default());
    assert_eq!(outcomes(&mut fixture.completions), [(0, DONE)]);
    assert_clear();

    let mut batch = fixture.queue_pair.batch();
    let lent = batch.lend(pool.take().unwrap(), Access::REMOTE_WRITE, 1).unwrap();
    batch.revoke(lent).and_then(|()| Ok(batch.submit()?)).unwrap();
    let written = std::ptr::with_exposed_provenance_mut::<u8>(lent.remote().address() as usize);
    // SAFETY: the buffer is lent, so this stands for the peer.
    unsafe { written.write_bytes(7, 16) };
    fixture.mock.state().finish_sends();
    assert_eq!(outcomes(&mut fixture.completions), [(1, DONE)]);
    assert_clear();
}

#[test]
fn own_memory_is_cleared_between_two_users_unless_that_is_turned_off() {
    let own = || domain().1.pool_in(Memory::new(vec![9; 4]), 4).unwrap();
    for (pool, second) in [(own(), [0, 0, 0, 0]), (own().without_clearing(), [1, 2, 9, 9])] {
        let mut first = pool.take().unwrap();
        assert_eq!(*first, [9; 4]);
        first[..2].copy_from_slice(&[1, 2]);
        drop(first);
        assert_eq!(*pool.take().unwrap(), second);
    }
}
