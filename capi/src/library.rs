//! What the process has once: its stack, and its end.

use std::env;
use std::sync::{OnceLock, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use ibcm::{Devices, Stack};
use ibcm_sys::{Mutex, PerProcess, ThreadList};

use crate::error::{Error, Result, require};

/// How long an exit waits for the DREQs to be sent. A signal's handler may exit with one of our locks held.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Library {
    pub stack: Stack,
    pub threads: ThreadList,
    exiting: OnceLock<ThreadId>,
}

/// A child of `fork` starts anew.
#[derive(Default)]
struct Opening {
    library: OnceLock<Library>,
    one_at_a_time: Mutex<()>,
}

fn opening() -> &'static Opening {
    static OPENING: PerProcess<Opening> = PerProcess::new();
    OPENING.get_or_init(Opening::default)
}

impl Library {
    /// Opens it at its first use. A failure is not remembered.
    pub fn get() -> Result<&'static Self> {
        let Opening { library, one_at_a_time } = opening();
        let _opening = library.get().is_none().then(|| one_at_a_time.lock());
        if let Some(library) = library.get() {
            return Ok(library);
        }
        if let Ok(Ok(Devices::Soft(_) | Devices::Ibsim(_))) =
            env::var("IBCM_DEVICE").map(|name| name.parse())
        {
            let cause = "IBCM_DEVICE names a device in software, which has no ibv_context; use hardware or rxe";
            return Err(Error::new(libc::ENODEV, cause));
        }
        ibcm_datapath::verbs::leave_fork_init_to_program();
        let stack = Stack::open()?;
        Ok(library.get_or_init(|| Self {
            stack,
            threads: ThreadList::open(),
            exiting: OnceLock::new(),
        }))
    }

    /// Fails for one that this process has from its parent.
    pub fn require_own(&self) -> Result<()> {
        require(
            !self.stack.is_inherited(),
            "it was inherited through fork; make a new one in the child",
        )
    }

    pub fn is_exiting(&self) -> bool {
        self.exiting.get().is_some()
    }

    /// Whether another thread is ending the process. On Linux, nothing would wake this one.
    pub fn is_other_thread_exiting(&self) -> bool {
        !self.stack.is_inherited()
            && self.exiting.get().is_some_and(|&exiting| exiting != thread::current().id())
    }
}

/// It runs after the program's own handlers and destructors, which may still use their IDs.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = shut_down_at_exit;

extern "C" fn shut_down_at_exit() {
    let Some(library) = opening().library.get() else { return };
    crate::entry::enter("exit", || {
        library.exiting.get_or_init(|| thread::current().id());
        let (done, is_done) = mpsc::channel();
        let thread = ibcm_sys::spawn("ibcm-exit", move || {
            library.stack.shut_down();
            done.send(()).ok()
        });
        thread.ok().and_then(|_| is_done.recv_timeout(EXIT_TIMEOUT).ok());
        Ok(())
    });
}
