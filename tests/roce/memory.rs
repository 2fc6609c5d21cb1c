//! The user's own memory, registered on a real device.

use ibcm::{Access, Memory};
use ibcm_tests::pattern;

use crate::harness::{BARE, Side, duet, is_entered};
use crate::link::{Link, contents};

/// Huge pages are set aside on the guest only.
fn kinds(side: &Side) -> [Memory; 3] {
    let large = if side.is_soft { Memory::zeroed } else { Memory::huge_pages };
    [
        Memory::new(vec![0; 20_000]),
        Memory::aligned(20_000, 1 << 16).unwrap(),
        large(3 << 20).unwrap(),
    ]
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_vector_and_huge_pages_carry_data() {
    const LENGTH: usize = 10_000;
    let set_aside = |pages| format!("echo {pages} >/proc/sys/vm/nr_hugepages");
    let _pages = (!is_entered()).then(|| BARE.change(set_aside(4), set_aside(0)));
    duet(
        |side| {
            let link = Link::accept(side);
            for memory in kinds(side) {
                let start = memory.len() - LENGTH;
                let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
                let exposed = link.connection.domain().expose_memory(memory, rights).unwrap();
                side.tell_remote(exposed.remote().slice(start as u64, LENGTH as u64).unwrap());
                side.meet();
                assert!(contents(&exposed) == [vec![0; start], pattern(LENGTH)].concat());
            }
        },
        |side| {
            let mut link = Link::connect(side);
            for memory in kinds(side) {
                link.pool = link.connection.domain().pool_in(memory, LENGTH).unwrap();
                let remote = side.hear_remote();
                link.write(remote, &pattern(LENGTH)).unwrap();
                assert!(link.read(remote).unwrap() == pattern(LENGTH));
                side.meet();
            }
        },
    );
}
