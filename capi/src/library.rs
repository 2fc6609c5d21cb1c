//! What the process has once: its stack, and its end.

use std::env;
use std::net::IpAddr;
use std::sync::{OnceLock, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use ibcm::{Devices, Stack};
use ibcm_sys::{Mutex, PerProcess, ThreadList};

use crate::error::{Error, Result, require};
use crate::socket_names::{self, Hold};
use crate::soft;
use crate::verbs::verbs;

/// How long an exit waits for the DREQs to be sent. A signal's handler may exit with one of our locks held.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// The soft device that a stack runs on.
#[derive(Clone, Copy)]
pub struct Soft {
    pub address: IpAddr,
    /// Whether it has picked that address itself, and so stands for the whole host.
    pub is_automatic: bool,
}

pub struct Library {
    pub stack: Stack,
    pub soft: Option<Soft>,
    /// It tells other processes that the listeners of this soft device have names too.
    _name: Option<Hold>,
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
        let (mut builder, mut soft, mut _name) = (Stack::builder(), None, None);
        if let Some(config) = soft::device::config() {
            if !verbs()?.is_ours {
                let cause =
                    "a soft device needs ibcm's libibverbs; start the program by `ibcmctl run`";
                return Err(Error::new(libc::ENODEV, cause));
            }
            let device = soft::device::open()?;
            soft =
                Some(Soft { address: device.address(), is_automatic: config.address().is_none() });
            if config.address().is_some() {
                _name = socket_names::hold(&device.address().to_string()).ok();
            }
            builder = builder.soft_device(device.clone());
        } else if let Ok(Ok(Devices::Ibsim(_))) = env::var("IBCM_DEVICE").map(|name| name.parse()) {
            return Err(Error::new(libc::ENODEV, "an ibsim device has no ibv_context"));
        }
        ibcm_datapath::verbs::leave_fork_init_to_program();
        let stack = builder.open()?;
        Ok(library.get_or_init(|| Self {
            stack,
            soft,
            _name,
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
    let (library, device) = (opening().library.get(), soft::device::if_open());
    if library.is_none() && device.is_none() {
        return;
    }
    crate::entry::enter("exit", || {
        library.map(|library| library.exiting.get_or_init(|| thread::current().id()));
        let (done, is_done) = mpsc::channel();
        let thread = ibcm_sys::spawn("ibcm-exit", move || {
            device.inspect(|device| device.flush());
            library.inspect(|library| library.stack.shut_down());
            done.send(()).ok()
        });
        thread.ok().and_then(|_| is_done.recv_timeout(EXIT_TIMEOUT).ok());
        Ok(())
    });
}
