//! Ends the process when the program's last thread ends, after `main` has called `pthread_exit`.
//!
//! libc ends a process only when no thread at all is left, and the stack's threads never end. So
//! when the main thread exits, we start a thread that waits until only ours remain.

use std::ffi::c_void;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{ptr, thread};

/// The first and the longest pause between checks. Nothing tells us when another thread ends, so we
/// poll, and double the pause each time.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(100)];

static KEY: AtomicU32 = AtomicU32::new(0);

/// Watches the thread that loads the library. That is the main thread, unless another one calls
/// `dlopen`.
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

/// Runs when a watched thread ends. It does not run if `main` returns or calls `exit`.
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
