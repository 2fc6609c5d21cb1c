//! Ending the process with the program's last thread, after its `main` has called `pthread_exit`.
//!
//! The C library does that only when no thread at all is left, and ours never end.

use std::ffi::c_void;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{ptr, thread};

/// Nothing announces the end of somebody else's thread, so we look, with pauses that double.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(100)];

static KEY: AtomicU32 = AtomicU32::new(0);

/// The thread that loads us is the main one, unless another calls `dlopen`.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn watch_loading_thread() {
        // SAFETY: the key has room, and both functions stay loaded.
        unsafe {
            if libc::pthread_key_create(KEY.as_ptr(), Some(at_thread_exit)) == 0 {
                watch_this_thread();
                libc::pthread_atfork(None, None, Some(watch_this_thread));
            }
        }
    }
    watch_loading_thread
};

extern "C" fn watch_this_thread() {
    // SAFETY: the key exists, and nobody reads through the value.
    unsafe { libc::pthread_setspecific(KEY.load(Relaxed), ptr::dangling()) };
}

/// It does not run when `main` returns, or calls `exit`.
extern "C" fn at_thread_exit(_: *mut c_void) {
    let watch = || {
        let mut pause = PAUSES[0];
        loop {
            match ibcm_sys::has_only_our_threads() {
                // SAFETY: this is what the C library does after the last thread.
                Some(true) => unsafe { libc::exit(0) },
                Some(false) => thread::sleep(pause),
                None => return,
            }
            pause = PAUSES[1].min(2 * pause);
        }
    };
    ibcm_sys::spawn("ibcm-last", watch).ok();
}
