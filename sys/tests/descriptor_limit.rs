//! One test in a binary of its own, as it uses up the process's descriptors.

use std::fs::File;
use std::io::Write;
use std::iter::from_fn;

use ibcm_sys::Private;

#[test]
fn a_child_forked_at_the_limit_keeps_no_private_descriptor() {
    let open = || File::options().write(true).open("/dev/null");
    let mut private = [(); 3].map(|()| Private::open(open).unwrap());
    let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
    // SAFETY: it reads one struct.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    let _all_others: Vec<_> = from_fn(|| open().ok()).collect();

    let mut status = -1;
    // SAFETY: the child makes only system calls.
    unsafe {
        if libc::fork() == 0 {
            let kept = private.iter_mut().filter_map(|file| file.write(b"x").ok()).count();
            libc::_exit(kept as i32 + i32::from(open().is_ok()));
        }
        libc::wait(&mut status);
    }
    assert_eq!(status, 0);
    assert!(private.iter_mut().all(|file| file.write(b"x").is_ok()));
}
