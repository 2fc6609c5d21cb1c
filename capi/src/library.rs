//! The process's one `Stack`. It is opened at first use, on the device that `IBCM_DEVICE` names. It
//! is shut down when the process exits, so that peers get their DREQs.

use std::env;
use std::net::IpAddr;
use std::sync::{OnceLock, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use ibcm::{Devices, Stack};
use ibcm_sys::{Mutex, PerProcess, ThreadList};

use crate::error::{Error, Result, require};
use crate::socket_names::{self, HeldName};
use crate::soft;
use crate::verbs::verbs;

/// How long an exit waits for the DREQs to be sent. The wait is limited because a signal handler
/// may call `exit` while its thread holds one of our locks.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// The soft device that a stack runs on.
#[derive(Clone, Copy)]
pub struct Soft {
    pub address: IpAddr,
    /// Whether the device picked its address itself. It then stands for the whole host.
    pub is_automatic: bool,
}

pub struct Library {
    pub stack: Stack,
    pub soft: Option<Soft>,
    /// The `DEVICE` name of `loopback`. It tells other processes that this device's listeners hold
    /// socket names too.
    _name: Option<HeldName>,
    pub threads: ThreadList,
    exiting: OnceLock<ThreadId>,
}

/// The library, once it is open. A child of `fork` opens its own.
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
    /// Returns the library, and opens it on the first call. After a failure, the next call tries
    /// again.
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

    /// Fails if this library was inherited from the parent process.
    pub fn require_own(&self) -> Result<()> {
        require(
            !self.stack.is_inherited(),
            "it was inherited through fork; make a new one in the child",
        )
    }

    pub fn is_exiting(&self) -> bool {
        self.exiting.get().is_some()
    }

    /// Whether another thread is ending the process. A thread that waits for an event must then go
    /// on waiting, as it would on Linux, and not see the stack stop.
    pub fn is_other_thread_exiting(&self) -> bool {
        !self.stack.is_inherited()
            && self.exiting.get().is_some_and(|&exiting| exiting != thread::current().id())
    }
}

/// Shuts the stack down at exit. `.fini_array` runs after the program's own handlers and
/// destructors, which may still use their IDs.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = shut_down_at_exit;

extern "C" fn shut_down_at_exit() {
    let (library, device) = (opening().library.get(), soft::device::if_open());
    if library.is_none() && device.is_none() {
        return;
    }
    crate::entry::enter("exit", || {
        if let Some(library) = library {
            library.exiting.get_or_init(|| thread::current().id());
        }
        let (done, is_done) = mpsc::channel();
        let thread = ibcm_sys::spawn("ibcm-exit", move || {
            if let Some(device) = device {
                device.flush();
            }
            if let Some(library) = library {
                library.stack.shut_down();
            }
            done.send(()).ok()
        });
        thread.ok().and_then(|_| is_done.recv_timeout(EXIT_TIMEOUT).ok());
        Ok(())
    });
}
